"""Importing this lets the tests run on a torch that has no TorchScript, as from 2.16 on."""

import contextlib
import importlib

import pytest
import torch


def skip(*arguments, **options):
    pytest.skip("this torch has no TorchScript")


if not hasattr(torch.jit, "script"):
    # PyG 2.8 scripts two classes when it is imported. They work as they are.
    torch.jit.script = lambda subject: subject
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("torch_geometric")
    torch.jit.script = torch.jit.trace = skip
