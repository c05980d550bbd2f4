"""Stand-ins for torch.cuda's streams, graphs and count of waits, with which GPU tests run on the host."""

import contextlib
import warnings
from unittest import mock

import torch

from fastgat.graph import cache
from tests.cuda import emulate

# What reads a GPU's tensor on the host.
_WAITS = [(torch.Tensor, name) for name in ("item", "tolist", "nonzero", "__bool__", "__int__", "__float__")]
_WAITS += [(torch, "equal"), (torch, "nonzero")]
_IDLE = "Stream", "CUDAGraph", "current_stream", "synchronize", "_sleep"


def install(monkeypatch):
    """Tensors also deny being on the CPU, so that none of our shortcuts for it runs."""
    emulate.install()
    cache.clear()
    modes = ["default"]

    def waiting(function):
        def call(*arguments, **keywords):
            if modes[-1] == "error":
                raise RuntimeError("called a synchronizing CUDA operation")
            if modes[-1] == "warn":
                warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
            return function(*arguments, **keywords)

        return call

    for owner, name in _WAITS:
        monkeypatch.setattr(owner, name, waiting(getattr(owner, name)))
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda tensor: False), raising=False)
    stand_ins = {
        **{name: lambda *arguments: mock.Mock() for name in _IDLE},
        **dict.fromkeys(("stream", "graph"), contextlib.nullcontext),
        "set_sync_debug_mode": modes.append,
        "mem_get_info": lambda: (2**40, 2**40),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)


def on_the_host():
    """A context in which tensors admit that they are on the CPU."""
    return mock.patch.object(torch.Tensor, "is_cpu", property(lambda tensor: True))
