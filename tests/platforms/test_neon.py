"""What is particular to the build for ARM. `make emulate-arm` runs this on other machines."""

import pytest
import torch

from fastgat import Graph, aggregate
from tests.untested import IS_ARM

pytestmark = [pytest.mark.quick_on_arm, pytest.mark.skipif(not IS_ARM, reason="needs an ARM processor")]


@pytest.mark.parametrize(("dtype", "step"), [(torch.float32, 2.0**-13), (torch.float64, 2.0**-28)], ids=str)
def test_products_are_fused_with_their_sums(dtype, step):
    """(1 + step)(1 - step) rounds to 1, so -1 plus that product is 0 unless it is rounded only once."""
    graph = Graph.from_edge_index(torch.tensor([[0, 1], [0, 0]]), (2, 1))
    x = torch.tensor([[-1], [1 + step]], dtype=dtype).repeat(1, 16)
    out = aggregate(x, graph, "sum", edge_weight=torch.tensor([1, 1 - step], dtype=dtype))
    assert out.tolist() == [[-(step**2)] * 16]
