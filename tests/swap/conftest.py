import pytest

from fastgat.swap import gain


@pytest.fixture(autouse=True)
def fused_when_small(request, monkeypatch):
    """The sizes from which a call gains are too large for quick tests."""
    if "real_limits" not in request.fixturenames:
        for kind, least in {"pairs": 800, "weights of pairs": 800, "edges": 100}.items():
            monkeypatch.setitem(gain.LEAST_ELEMENTS, kind, least)


@pytest.fixture
def real_limits():
    pass
