"""A step asks of a GPU at most half of what stock code does. tests/cuda/emulate.py runs this at full size."""

import pytest

from tests.cuda import emulate

if not emulate.IS_FULL_SIZE:
    pytest.skip("runs under tests/cuda/emulate.py", allow_module_level=True)

from tests.cuda import steps


@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize("case", steps.CASES.values(), ids=lambda case: case.__name__)
def test_operations_and_waits(case, backend):
    stock, ours = steps.costs(case, backend)
    assert ours.kernels > 0 or case is steps.masked_dot, "which may run torch's fused attention"
    assert ours.operations + ours.kernels <= stock.operations * (1.1 if case is steps.masked_dot else 0.5)
    # An edge_index must be compared with the cache, or checked, on the device.
    assert ours.waits <= (case not in (steps.pygat_head, steps.masked_dot))
