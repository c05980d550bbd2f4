"""The kernels that are generated for edge programs compile for NVIDIA's and AMD's GPUs. No GPU is needed."""

import contextlib
from unittest import mock

import pytest
import torch

import fastgat
from fastgat import Graph
from fastgat.backends import triton as backend
from fastgat.backends.triton.support import is_interpreted
from fastgat.bench.formulas import FORMULAS
from fastgat.graph import plan
from tests.contract.test_programs import everything
from tests.program.helpers import random_graph

pytest.importorskip("triton")
pytestmark = [
    pytest.mark.skipif(is_interpreted(), reason="the interpreter compiles nothing"),
    pytest.mark.parametrize("arch", [pytest.param(90, id="sm_90"), "gfx942", "gfx1100"]),
]


@contextlib.contextmanager
def compiled_and_not_run(arch):
    from fastgat.backends.triton import functions, program
    from tests.triton.offline import Launch, compile_launch

    kernels, kernel_of = [], program.kernel_of

    class Compiler:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            return lambda *args, **options: kernels.append(
                compile_launch(Launch(self.kernel, grid, args, options), arch)
            )

    with (
        mock.patch.object(program, "kernel_of", lambda text: Compiler(kernel_of(text))),
        mock.patch.object(functions, "merge_hubs", Compiler(functions.merge_hubs)),
        mock.patch.object(backend, "missing", lambda device_type: None),
        mock.patch.object(plan, "DEVICES", plan.DEVICES | {"cpu"}),
        fastgat.use_backend("triton"),
    ):
        yield kernels


def test_a_formula_with_a_matrix_on_a_graph_with_a_hub(arch):
    with compiled_and_not_run(arch) as kernels:
        edge_index = random_graph(num_edges=200).edge_index
        edge_index[1, :150] = 0
        inputs = FORMULAS["san"].inputs(11, 200, dtype=torch.bfloat16)
        inputs = {name: tensor.requires_grad_(name in "qw") for name, tensor in inputs.items()}
        fastgat.propagate(
            FORMULAS["san"].message, Graph.from_edge_index(edge_index, 11), **inputs
        ).sum().backward()
    assert {kernel.name for kernel in kernels} == {"sweep", "merge_hubs"}
    assert any("tt.dot" in kernel.asm["ttir"] for kernel in kernels)


def test_every_step_over_all_pairs(arch):
    with compiled_and_not_run(arch) as kernels:
        given = {
            "x": torch.randn(3, 6),
            "e": torch.randn(9, 5),
            "table": torch.randn(4, 6),
            "w": torch.randn(3, 5, requires_grad=True),
        }
        out = fastgat.propagate(
            everything, None, reduce=("sum", None, "max"), kind=torch.arange(9) % 4, **given
        )
        out[2].sum().backward()
    assert len(kernels) > 4
