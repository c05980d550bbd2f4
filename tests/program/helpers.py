"""Comparing `propagate` with its definition: the message, called on tensors with a row for each edge."""

import torch

import fastgat
from fastgat import Graph
from fastgat.backends.reference import message as reference


def random_graph(num_src=11, num_dst=11, num_edges=47):
    """The last source and the last target have no edges."""
    ends = [torch.randint(count - 1, (num_edges,)) for count in (num_src, num_dst)]
    return Graph.from_edge_index(torch.stack(ends), (num_src, num_dst))


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def by_definition(message, graph, reduce="sum", **tensors):
    code = message.__code__
    names = [name for name in code.co_varnames[: code.co_argcount] if name not in tensors]
    given = {name: tensors[name.rpartition("_")[0]] for name in names}
    rows = {name: own[name.endswith("_i")] if isinstance(own, tuple) else own for name, own in given.items()}
    shared = {name: tensors[name] for name in code.co_varnames[: code.co_argcount] if name in tensors}
    return reference.propagate(message, *graph.edge_index, graph.num_dst, rows, shared, reduce)


def derivatives(out, leaves, order):
    """The outputs, and `order` rounds of gradients, each of a random projection of the round before."""
    found = latest = list(out) if isinstance(out, tuple) else [out]
    generator = torch.Generator().manual_seed(1)
    for k in range(order):
        weights = [torch.randn(t.shape, generator=generator).to(t) for t in latest]
        loss = sum((t * weight).sin().sum() for t, weight in zip(latest, weights, strict=True))
        latest = torch.autograd.grad(loss, leaves, create_graph=k + 1 < order, materialize_grads=True)
        found = [*found, *latest]
    return found


def assert_same(actual, expected, tolerance=1e-9):
    scale = max([1.0, *[float(t.detach().abs().max()) for t in expected if t.numel()]])
    torch.testing.assert_close(list(actual), list(expected), rtol=0, atol=tolerance * scale)


def check(message, graph, *, reduce="sum", order=2, learned=(), **tensors):
    flat = [t for own in tensors.values() for t in (own if isinstance(own, tuple) else [own])]
    leaves = [t for t in (*flat, *learned) if torch.is_tensor(t) and t.requires_grad]
    out = fastgat.propagate(message, graph, reduce=reduce, **tensors)
    expected = by_definition(message, graph, reduce, **tensors)
    assert_same(derivatives(out, leaves, order), derivatives(expected, leaves, order))
    return out
