"""Run a user's code on a copy, notice what else it changes, and leave the process as it was."""

import collections
import contextlib
import copy
import io
import operator
import random
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from fastgat.backends import use_backend
from fastgat.swap.reach import HOOKS, PLAIN, Reach, is_library, original_class, spell


def random_state() -> tuple[Any, ...]:
    _, words, *position = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), np.asarray(words).tobytes(), position


@contextlib.contextmanager
def isolated(dtype: torch.dtype) -> Iterator[io.StringIO]:
    """Plain eager PyTorch on the CPU, whatever surrounds the caller. Yields what the code inside prints."""
    default, python_state, numpy_state = torch.get_default_dtype(), random.getstate(), np.random.get_state()
    hooks = [(table, dict(table)) for table in (getattr(torch_module, f"_global{name}") for name in HOOKS)]
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    printed = io.StringIO()
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_default_dtype, default)
        stack.callback(random.setstate, python_state)
        stack.callback(np.random.set_state, numpy_state)
        for table, saved in hooks:
            stack.callback(table.update, saved)
            table.clear()
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(torch.random.fork_rng(devices=gpus))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        stack.enter_context(use_backend("reference"))
        stack.enter_context(contextlib.redirect_stdout(printed))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        torch.set_default_dtype(dtype)
        yield printed


def clone(module: nn.Module, replace: Callable[[Tensor], Tensor]) -> tuple[nn.Module, dict[int, Any]]:
    """A copy without hooks or swaps and with its tensors replaced, and the copies by their original's id."""
    reach = Reach(module)
    memo: dict[int, Any] = {id(tensor): replace(tensor) for tensor in reach.owned(Tensor).values()}
    modules = reach.owned(nn.Module).values()
    for part in modules:
        memo |= {id(v): type(v)() for k, v in vars(part).items() if "_hooks" in k and isinstance(v, dict)}
    # deepcopy shares functions, and a lambda that closes over `self` would go on reading the original.
    closures = [f for f in reach.owned(types.FunctionType).values() if f.__closure__]
    closures = [f for f in closures if not is_library(f.__globals__.get("__name__"))]
    for function in closures:
        cells = tuple(types.CellType() for _ in function.__closure__)
        twin = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
        twin.__kwdefaults__ = function.__kwdefaults__
        memo[id(function)] = twin
    result = copy.deepcopy(module, memo)
    for function in closures:
        for old, new in zip(function.__closure__, memo[id(function)].__closure__, strict=True):
            contents = old.cell_contents
            shared = isinstance(contents, types.ModuleType)
            new.cell_contents = contents if shared else copy.deepcopy(contents, memo)
    for part in modules:
        if id(part) in memo:
            memo[id(part)].__class__ = original_class(part)
    return result, memo


def _same(old: Any, new: Any) -> bool:
    return old is new or (isinstance(old, PLAIN) and type(old) is type(new) and old == new)


class Snapshot:
    """The contents of every container within a layer's reach, its own or the user's."""

    def __init__(self, layer: nn.Module) -> None:
        self._saved: dict[int, tuple[str, Any, Any]] = {}
        for path, thing, _ in Reach(layer).things:
            name = spell(path[-1:]).strip("[]'")
            if isinstance(thing, Tensor):
                if thing.numel() == 1 and not thing.is_meta:
                    self._saved[id(thing)] = name, thing, thing.detach().clone()
            elif isinstance(thing, list | dict | set | collections.deque):
                self._keep(name, thing)
            elif isinstance(thing, types.FunctionType):
                if not is_library(thing.__globals__.get("__name__")):
                    self._keep("", thing.__globals__)
            elif isinstance(thing, type):
                if not is_library(thing.__module__):
                    self._saved[id(thing)] = name, thing, dict(vars(thing))
            elif isinstance(thing, nn.Module):
                for table in (vars(thing), thing._parameters, thing._buffers, thing._modules):
                    self._keep("", table)
            elif not isinstance(thing, PLAIN) and isinstance(getattr(thing, "__dict__", None), dict):
                self._keep("", vars(thing))

    def _keep(self, name: str, container: Any) -> None:
        contents = dict(container) if isinstance(container, dict) else list(container)
        self._saved.setdefault(id(container), (name, container, contents))

    def refresh(self) -> None:
        """Accept the present entries of the tables, after a change made on purpose."""
        for _, thing, old in self._saved.values():
            if isinstance(thing, dict):
                old.update(thing)
            elif isinstance(thing, list):
                old[:] = thing

    def undo(self) -> list[str]:
        """Put back what has changed, and name it."""
        changed = []
        for name, thing, old in self._saved.values():
            if isinstance(thing, Tensor):
                if not torch.equal(thing, old) and bool(old == old):
                    changed.append(name)
                    thing.data.copy_(old)
            elif isinstance(old, dict):
                changed += [name or key for key in _undo_table(thing, old)]
            elif len(old) != len(thing) or not all(map(_same, old, thing)):
                changed.append(name)
                thing.clear()
                (thing.update if isinstance(thing, set) else thing.extend)(old)
        return changed


def _undo_table(thing: Any, old: dict[Any, Any]) -> list[str]:
    is_class = isinstance(thing, type)
    now = vars(thing) if is_class else thing
    put: Any = setattr if is_class else operator.setitem
    remove: Any = delattr if is_class else operator.delitem
    keys = [k for k in {**old, **now} if k not in old or k not in now or not _same(old[k], now[k])]
    # Python keeps notes of its own here: `__warningregistry__`, `__slotnames__`.
    keys = [key for key in keys if not str(key).startswith("__")]
    for key in keys:
        if key in old:
            put(thing, key, old[key])
        else:
            remove(thing, key)
    return [str(key) for key in keys]
