import importlib.util

from tests.contract.conftest import target  # noqa: F401

collect_ignore = [] if importlib.util.find_spec("triton") else ["test_compiled.py", "test_kernels.py"]
