from tests.contract.conftest import target  # noqa: F401
