"""What a test can observe of a call beside its result: which kernels ran, and what was made or kept."""

import contextlib
import weakref
from collections import Counter
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastgat.backends import reference
from fastgat.backends.reference import aggregation
from fastgat.graph import cache
from fastgat.ops.aggregate import AGGREGATE
from fastgat.ops.attention_call import ATTENTION
from fastgat.ops.differentiable import Operation


class Calls(Counter):
    """By the name of the operation."""

    @property
    def sums(self):
        """The layers that ran fused. One that returns its weights may call all three of these, once each."""
        return max(self["attention"], self["layer"]) or self["aggregate"]


@contextlib.contextmanager
def kernel_calls():
    """Counts the forward passes that run on fused kernels. The reference and stock code count nothing."""
    calls = Calls()

    def counting(operation):
        # A recorded operation only passes the call on to the one that it stands for.
        calls[operation.name] += not operation.is_recorded
        return vars(operation)["forward"]

    forward = property(counting, lambda operation, function: vars(operation).update(forward=function))
    with mock.patch.object(Operation, "forward", forward, create=True):
        yield calls


def forbid_the_reference(monkeypatch):
    """Its right answers would hide a lost fast path."""

    def fail(call):
        pytest.fail("the reference ran")

    for owner, name in (
        (ATTENTION, "reference"),
        (AGGREGATE, "reference"),
        (reference, "attention"),
        (aggregation, "aggregate"),
    ):
        monkeypatch.setattr(owner, name, fail)


def built_graphs(monkeypatch):
    """Empties the graph cache. The list gets a weak reference to each graph that the cache then builds."""
    built, lookup = [], cache.lookup

    def recording(contents, options, build, *rest, **named):
        def record(*tensors):
            built.append(weakref.ref(structure := build(*tensors)))
            return structure

        return lookup(contents, options, record, *rest, **named)

    cache.clear()
    monkeypatch.setattr(cache, "lookup", recording)
    return built


def trained_epochs(monkeypatch):
    """The list gets the number of each epoch that `fastgat train` runs."""
    from fastgat.cli.feeds import MiniBatches, WholeGraph

    def recording(train):
        return lambda feed, model, epoch: epochs.append(epoch) or train(feed, model, epoch)

    epochs = []
    for kind in (WholeGraph, MiniBatches):
        monkeypatch.setattr(kind, "train", recording(kind.train))
    return epochs


class LargestFloat(TorchDispatchMode):
    """Records in `numel` the largest floating-point tensor that an operation allocates."""

    numel = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in () if func.is_view else tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and not tensor.is_meta:
                self.numel = max(self.numel, tensor.numel())
        return result
