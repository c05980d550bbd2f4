"""cuDNN's graph attention through ctypes, after cudnn_gnn_ops.h of cuDNN 9.29.

The calls need no handle, and their library loads without the rest of cuDNN, so it can be newer than torch's.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastgat.bench.case import Case
from fastgat.bench.contenders.base import Skipped
from fastgat.bench.scores import NEGATIVE_SLOPE

LIBRARY = "libcudnn_ext.so.9"
VARIABLE = "FASTGAT_CUDNN"
DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 9}  # cudnnDataType_t
_INT32 = 4
_LINEAR, _LEAKY_RELU = 0, 6  # cudnnGnnActivationOp_t


class CscGraph(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("cscOffsets", "cscIndices", "mapCscToCoo", "mapRevToCoo")),
        *((name, ctypes.c_int64) for name in ("nSrcNodes", "nDstNodes", "nIndices")),
        ("idxType", ctypes.c_int),
        ("cscRevOffsets", ctypes.c_void_p),
    )


class MhaParams(ctypes.Structure):
    _fields_ = (
        ("activation", ctypes.c_int),
        ("activationAlpha", ctypes.c_float),
        ("numHeads", ctypes.c_int),
        ("concatHeads", ctypes.c_int),
    )


class Score(NamedTuple):
    """A pair of calls. `forward` and `backward` name their arguments after the stream and the graph.

    `d_x` is the gradient of `x`. `null` stands for what the benchmarks leave out: most edge terms, the
    attention's gradient, and the workspaces of the deterministic backward pass, which is not the default.
    """

    symbol: str
    activation: int
    # The differentiable tensors, in the order of fastgat's operator. `edge` may be missing.
    inputs: tuple[str, ...]
    messages: tuple[str, ...]  # the E×H×D tensors that forward saves
    forward: str
    backward: str


SCORES = {
    # One tensor holds the features of sources and targets, and cuDNN adds both gradients into one.
    "gat": Score(
        symbol="cudnnGnnMhaGat",
        activation=_LEAKY_RELU,
        inputs=("src", "att"),
        messages=(),
        forward="src src null att keep out scores width zero params dtype",
        backward="d_out src src null att scores keep null d_src d_src null d_att d_scores null null "
        "width zero params dtype dtype dtype",
    ),
    "gatv2": Score(
        symbol="cudnnGnnMhaGatV2",
        activation=_LEAKY_RELU,
        inputs=("src", "dst", "att"),
        messages=("activated",),
        forward="src dst null att keep out scores activated width params dtype",
        backward="d_out src dst null att scores activated keep null d_src d_dst null d_att d_scores "
        "null null width params dtype dtype",
    ),
    # The argument `one` is the flag that scales the scores by D ** -0.5.
    "dot": Score(
        symbol="cudnnGnnMhaSimple",
        activation=_LINEAR,
        inputs=("query", "key", "value", "edge"),
        messages=(),
        forward="key query value edge null null keep out scores width one params dtype",
        backward="d_out key query value edge null scores keep null d_key d_query d_value d_edge null "
        "d_scores null null width one params dtype dtype",
    ),
}


def find_library() -> Path | None:
    """The file or folder that the variable names, or else the library of an nvidia-cudnn package."""
    if named := os.environ.get(VARIABLE):
        candidates = [Path(named), Path(named, LIBRARY)]
    else:
        candidates = [Path(folder, "nvidia", "cudnn", "lib", LIBRARY) for folder in sys.path]
    return next((path.resolve() for path in candidates if path.is_file()), None)


@functools.cache
def load_library() -> Any:
    return ctypes.CDLL(str(find_library()))


class Attention:
    """One score on one graph, whose edges are sorted by target. A call is differentiable once."""

    def __init__(self, case: Case, edge_index: Tensor) -> None:
        self.case, self.score, self.edges = case, SCORES[case.score], edge_index.shape[1]
        if not hasattr(load_library(), f"{self.score.symbol}Forward"):
            raise Skipped(f"this cuDNN lacks {self.score.symbol}Forward: name that of 9.29 in {VARIABLE}")
        nodes = case.num_nodes
        bounds = torch.arange(nodes + 1, device=edge_index.device)
        # The descriptor holds addresses only, so these keep the memory.
        self._offsets = torch.searchsorted(edge_index[1].contiguous(), bounds, out_int32=True)
        self._sources = edge_index[0].to(torch.int32).contiguous()
        self._graph = CscGraph(
            self._offsets.data_ptr(), self._sources.data_ptr(), None, None, nodes, nodes, self.edges, _INT32
        )
        self._constants = {
            "null": None,
            "edge": None,
            "d_edge": None,
            "zero": 0,
            "one": 1,
            "width": case.heads * case.dim,
            "params": ctypes.pointer(MhaParams(self.score.activation, NEGATIVE_SLOPE, case.heads, True)),
            "dtype": DATA_TYPES[case.dtype],
        }

    def __call__(self, *inputs: Tensor, **terms: Tensor) -> Tensor:
        if terms:  # cuDNN takes edge features once they are as wide as the keys.
            inputs += (F.linear(terms["edge_attr"], terms["edge_matrix"]),)
        return _Function.apply(self, *(tensor.contiguous() for tensor in inputs))

    def launch(self, direction: str, names: str, tensors: Mapping[str, Tensor | None]) -> None:
        values = self._constants | {
            name: None if tensor is None else ctypes.c_void_p(tensor.data_ptr())
            for name, tensor in tensors.items()
        }
        symbol = self.score.symbol + direction
        status = getattr(load_library(), symbol)(
            ctypes.c_void_p(current_stream(self._offsets.device)),
            ctypes.pointer(self._graph),
            *(values[name] for name in names.split()),
        )
        if status:
            raise RuntimeError(f"{symbol} returned cudnnStatus_t {status}")


def current_stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attention: Attention, *inputs: Tensor) -> Tensor:
        case, score, edges, first = attention.case, attention.score, attention.edges, inputs[0]
        ctx.inputs = score.inputs[: len(inputs)]
        saved: dict[str, Tensor | None] = dict(zip(ctx.inputs, inputs, strict=True))
        saved |= {name: first.new_empty(edges, case.heads * case.dim) for name in score.messages}
        saved["scores"] = first.new_empty((2, case.heads, edges), dtype=torch.float32)
        saved["keep"] = None
        if case.dropout:
            # cuDNN leaves the drawing of the dropout's factors to its caller.
            keep = first.new_empty((case.heads, edges), dtype=torch.float32)
            saved["keep"] = keep.bernoulli_(1 - case.dropout).div_(1 - case.dropout)
        out = first.new_empty(case.num_nodes, case.heads, case.dim)
        attention.launch("Forward", score.forward, saved | {"out": out})
        ctx.attention, ctx.names = attention, tuple(saved)
        ctx.save_for_backward(*saved.values())
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        score = ctx.attention.score
        tensors = dict(zip(ctx.names, ctx.saved_tensors, strict=True), d_out=d_out.contiguous())
        tensors |= {f"d_{name}": torch.empty_like(tensors[name]) for name in (*ctx.inputs, "scores")}
        ctx.attention.launch("Backward", score.backward, tensors)
        return None, *(tensors[f"d_{name}"] for name in ctx.inputs)
