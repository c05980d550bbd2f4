"""A stock layer beside its drop-in, and the comparison of the two."""

import inspect
import itertools

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_structure

from tests.nn.helpers import EXACT, randomised
from tests.probes import kernel_calls


def product(**choices):
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def arguments(layer):
    return [(p.name, p.default, p.kind) for p in inspect.signature(layer.forward).parameters.values()]


def twins(stock_class, our_class, *args, **options):
    """Both layers with equal random float64 weights, which have passed through checkpoints both ways."""
    layers = []
    for kind in (stock_class, our_class):
        with torch.random.fork_rng(devices=[]):
            layers.append(kind(*args, **options))
    stock, ours = layers
    for name, weight in stock.named_parameters():
        # PyG leaves RGATConv's l2 as it was allocated.
        assert name == "l2" or torch.equal(weight, ours.get_parameter(name)), "one seed gave other weights"
    assert vars(ours).keys() == vars(stock).keys()
    stock.double().load_state_dict(randomised(ours).state_dict(), strict=True)
    ours.load_state_dict(randomised(stock).state_dict(), strict=True)
    return stock, ours


def assert_same_call(stock, ours, *args, fused=True, **kwargs):
    """Equal results and gradients, and from the fused kernels or not as `fused` says."""
    expected = stock(*args, **kwargs)
    with kernel_calls() as calls:
        result = ours(*args, **kwargs)
    assert bool(calls.sums) == fused
    assert_same_results(stock, ours, expected, result, (args, kwargs))


def assert_same_results(stock, ours, expected, result, inputs):
    assert tree_structure(result) == tree_structure(expected)
    expected, result = ([t for t in tree_leaves(tree) if t is not None] for tree in (expected, result))
    assert [(type(t), t.layout) for t in result] == [(type(t), t.layout) for t in expected]
    assert_close(result, expected, **EXACT)
    leaves = [t for t in tree_leaves(inputs) if isinstance(t, torch.Tensor) and t.requires_grad]
    kept = [i for i, t in enumerate(expected) if t.requires_grad and t.layout == torch.strided]
    upstream = [torch.randn_like(expected[i]) for i in kept]

    def gradients(layer, results):
        wanted = [*leaves, *(p for p in layer.parameters() if p.requires_grad)]
        found = torch.autograd.grad([results[i] for i in kept], wanted, upstream, materialize_grads=True)
        return torch.cat([gradient.to_dense().flatten() for gradient in found])

    assert_close(gradients(ours, result), gradients(stock, expected), **EXACT)
