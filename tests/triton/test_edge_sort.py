"""The kernels that build a graph compile for every kind of GPU. The contract suite checks their results."""

from unittest import mock

import pytest
import torch

from fastgat.backends.edge_sort import EdgeSort
from fastgat.backends.triton.support import is_interpreted
from fastgat.graph.structure import Rows

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(is_interpreted(), reason="the interpreter compiles nothing")

from fastgat.backends.triton import graph  # noqa: E402
from tests.triton import offline  # noqa: E402


@pytest.mark.parametrize("arch", [80, 90, "gfx942", "gfx1100"], ids=["sm_80", "sm_90", "gfx942", "gfx1100"])
@pytest.mark.parametrize("self_loops", [False, True])
def test_they_compile_and_spill_nothing(arch, self_loops):
    ints, longs = torch.zeros(8, dtype=torch.int32), torch.zeros(8, dtype=torch.int64)
    kept, ids = (ints, longs) if self_loops else (None, ints)
    work = EdgeSort(1, 1, 1, 2, 64, 1 << 19, ids, ints, kept, ints, ints, longs, kept, ints, ints, longs)
    kernels = []

    def compile_only(kernel, count, work, *arguments):
        kernels.append(kernel.run(*arguments, grid=(1,), warmup=True))

    with offline.pretended_gpu(arch), mock.patch.object(graph, "_launch", compile_only):
        graph.make_keys(work)
        graph.fill_rows(work, Rows(ints, ints, ints), 0)
        graph.fill_plan(work, Rows(ints, ints, ints, ints), 1)
    assert [offline.costs(kernel).spilled for kernel in kernels] == [0, 0, 0]
