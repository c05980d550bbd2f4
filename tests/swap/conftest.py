import pytest

from fastgat.swap import rewrite


@pytest.fixture(autouse=True)
def fused_when_small(request, monkeypatch):
    """The sizes from which a call gains are too large for quick tests."""
    if "real_limits" not in request.fixturenames:
        monkeypatch.setattr(rewrite, "LEAST_ELEMENTS", {"pairs": 1500, "edges": 100})


@pytest.fixture
def real_limits():
    pass
