"""Run a copy of a model on meta tensors: at full size, but with no memory and no arithmetic."""

import contextlib
import copy
import io
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastgat._torch import pytree
from fastgat.compat.sizes import is_launch_bound
from fastgat.ops.tally import TALLY, TOO_SMALL


def rehearse(model: nn.Module, modules: Sequence[nn.Module], inputs: tuple[Any, ...]) -> dict[int, str]:
    """A note on each hand-written layer that the run reached, by id. The run ends where it needs a value."""
    if not all(
        isinstance(leaf, (Tensor, int, float, str, type(None))) for leaf in pytree.tree_leaves(inputs)
    ):
        return {}  # we cannot put the tensors inside other objects on the meta device
    copies: dict[int, Any] = {}
    for module in modules:
        state = vars(module)
        if any(isinstance(item, types.FunctionType) and item.__closure__ for item in state.values()):
            return {}  # a copy's lambda would go on using the original
        copies |= {id(table): type(table)() for key, table in state.items() if key.endswith("_hooks")}
        leaves = pytree.tree_leaves([*module.parameters(False), *module.buffers(False), *state.values()])
        copies |= {id(leaf): _on_meta(leaf) for leaf in leaves if isinstance(leaf, Tensor)}
    with (
        contextlib.suppress(Exception),  # the user's code, on tensors that it was not written for
        contextlib.redirect_stdout(io.StringIO()),
        torch.random.fork_rng(devices=[]),
        torch.no_grad(),
    ):
        copy.deepcopy(model, copies)(*pytree.tree_map_only(Tensor, _on_meta, inputs))
    # Meta tensors are held to the CPU's sizes.
    notes, is_on_gpu = {}, any(map(is_launch_bound, pytree.tree_leaves(inputs)))
    for module in modules:
        tally = vars(copies.get(id(module), module)).get(TALLY)
        if id(module) in copies and tally and not hasattr(module, "_drop_in"):
            if tally.unfused_calls and not (is_on_gpu and tally.reason is TOO_SMALL):
                notes[id(module)] = f"hand-written, and not fused on the example: {tally.reason}"
            elif tally.fused_calls or tally.unfused_calls:
                notes[id(module)] = "hand-written: its attention was found on the example"
    return notes


def _on_meta(tensor: Tensor) -> Tensor:
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return torch.empty(0, device="meta")
    meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(meta, False) if isinstance(tensor, nn.Parameter) else meta
