"""The API page shows every public name with the signature that it has."""

import pytest

import fastgat
from tests.docs import signatures


def shown(module: str) -> str:
    return signatures.block_of(module, signatures.PAGE.read_text(encoding="utf-8"))[1]


@pytest.mark.parametrize("module", signatures.MODULES)
def test_the_page_has_the_signatures_of_the_code(module, need_library_of):
    need_library_of(module)
    assert shown(module) == signatures.listing(module), "run `python -m tests.docs.signatures`"


def test_a_new_public_name_is_listed_as_it_is_written(monkeypatch):
    def added(x, p=0.5, *, first=None, second="mean"): ...

    monkeypatch.setattr(fastgat, "added", added, raising=False)
    monkeypatch.setattr(fastgat, "__all__", ["added"])
    assert signatures.listing("fastgat") == "added(x, p=0.5, *, first=None, second='mean')\n"
