import pytest


@pytest.fixture
def fused_when_small(monkeypatch):
    monkeypatch.setattr("fastgat.compat.drop_in._HEEDS_SIZES", False)
