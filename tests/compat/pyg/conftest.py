import pytest


@pytest.fixture
def fused_when_small(monkeypatch):
    monkeypatch.setattr("fastgat.compat.pyg.softmax._MIN_POOLED_ELEMENTS", 0)
    monkeypatch.setattr("fastgat.compat.pyg.transformer._gains", lambda *_: True)
