import pytest
from fastgat.swap.deferral.starts import Limits

from fastgat.swap import calls


@pytest.fixture(autouse=True)
def fused_when_small(request, monkeypatch):
    """The sizes from which a call gains are too large for quick tests."""
    if "real_limits" not in request.fixturenames:
        monkeypatch.setattr(calls, "LIMITS", Limits(elements=500, edges=30))


@pytest.fixture
def real_limits():
    pass
