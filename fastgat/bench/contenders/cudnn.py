"""cuDNN's `mha_gat`, `mha_gat_v2` and `mha_simple` as a contender.

The binding to that library is in the source's benchmarks/ folder, so this peer needs a checkout.
"""

import importlib
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastgat.bench.case import Case
from fastgat.bench.contenders.base import Contender, Layer, edge_bytes
from fastgat.bench.edges import add_loops, sort_by_target


class _Use(NamedTuple):
    """Where a score's call fits: the workloads that have its inputs, and a layer's weights that make them."""

    workloads: tuple[str, ...]
    projections: tuple[str, ...]
    vectors: tuple[str, ...]


_USES = {
    "gat": _Use(("projected", "layer"), ("src",), ("att_src", "att_dst")),
    "gatv2": _Use(("operator", "forward", "layer"), ("src", "dst"), ("att",)),
    "dot": _Use(("operator", "forward", "layer"), ("dst", "key", "src"), ()),
}


def _binding() -> Any:
    """The module, or None without a checkout."""
    root = Path(__file__).resolve().parents[3]
    if (root / "benchmarks").is_dir() and str(root) not in sys.path:
        sys.path.append(str(root))
    try:
        return importlib.import_module("benchmarks.harness.cudnn_binding")
    except ModuleNotFoundError:
        return None


class CuDNN(Contender):
    name = "cudnn"
    role = "peer"
    workloads = ("operator", "forward", "projected", "layer")

    def refusal(self, case: Case) -> str | None:
        if case.workload not in _USES[case.score].workloads:
            return "it makes the scores itself, so it is compared from projected features"
        if (binding := _binding()) is None:
            return "its binding is not installed: run `python -m fastgat bench` in a checkout of the source"
        if case.edge_terms and ("edge" not in binding.SCORES[case.score].inputs or case.workload == "layer"):
            return "it is measured with edge terms only as the dot product's operator"
        if case.dtype not in binding.DATA_TYPES:
            return f"it has no {case.dtype}"
        if torch.device(case.device).type != "cuda":
            return "cuDNN runs only on a GPU"
        if binding.find_library() is None:
            advice = f"install nvidia-cudnn-cu13 9.29, or name the file in {binding.VARIABLE}"
            return f"{binding.LIBRARY} was not found: {advice}"
        return None

    def footprint(self, case: Case) -> int:
        messages = len(_binding().SCORES[case.score].messages) + 2 * case.edge_terms
        return edge_bytes(case, messages=messages, scores=10)

    def operator(self, case: Case, edge_index: Tensor) -> Callable[..., Tensor]:
        return _binding().Attention(case, edge_index)

    projected_operator = operator

    def layer(self, case: Case, weights: Mapping[str, Tensor]) -> Layer:
        use = _USES[case.score]
        matrices = [nn.Parameter(weights[name].clone()) for name in use.projections]
        att = [nn.Parameter(torch.stack([weights[name] for name in use.vectors]))] if use.vectors else []
        bias = nn.Parameter(matrices[0].new_zeros(case.heads * case.dim))

        def prepare(edge_index: Tensor, edge_attr: Tensor | None) -> tuple[Any]:
            edge_index = sort_by_target(add_loops(edge_index, case.num_nodes), case.num_nodes)
            return (self.operator(case, edge_index),)

        return Layer(
            lambda x, attend: attend(*(F.linear(x, matrix) for matrix in matrices), *att).flatten(1) + bias,
            [*matrices, *att, bias],
            prepare,
        )
