"""Find which recipe a layer follows, from its outputs and gradients alone. `proof` then tests the answer."""

import itertools
from collections.abc import Iterator

import torch

from fastgat.swap.plan import Kind
from fastgat.swap.reach import Path
from fastgat.swap.recipe import ACTIVATIONS, Ending, Projection, Recipe, Scoring
from fastgat.swap.spy import Refusal, Spy
from fastgat.swap.subject import Subject, agree

Paths = tuple[Path, ...]


def identify(subject: Subject, kind: Kind) -> Recipe:
    weights, biases, scorers = _roles(subject, kind)
    subject.randomise()
    with torch.no_grad():
        # Where each node attends to itself alone, the scores cancel.
        x, adj = subject.inputs(kind, "loops")
        out, spy = subject.run(x, adj)
        outlines = [
            (projection, ending)
            for projection, rest in _projections(subject, weights, biases, out.shape[-1])
            for value in [projection(subject.layer, x)]
            for ending in _endings(subject, projection, rest, out.shape[-1], spy)
            if agree(out, ending(subject.layer, value))
        ]
        if not outlines:
            raise Refusal("its output is not a weighted sum of projected features, with a bias or activation")
        x, adj = subject.inputs(kind, "binary", which=1)
        out, spy = subject.run(x, adj)
        edges = kind.square(adj) != 0
        for projection, ending in outlines:
            value = projection(subject.layer, x)
            for scoring in _scorings(subject, projection, scorers, spy):
                recipe = Recipe(projection, scoring, ending)
                attention = recipe.weights(subject.layer, value, edges, False)
                if agree(out, recipe.mix(subject.layer, attention, value)):
                    return recipe
    raise Refusal("its weights are not a softmax over each node's sources of LeakyReLU(a · [Wx_i, Wx_j])")


def _roles(subject: Subject, kind: Kind) -> tuple[Paths, Paths, Paths]:
    """Biases matter with no input, weights with loops alone, and what scores only among several sources."""
    subject.randomise(positive=True)  # so that no ReLU hides a gradient
    roles: list[Paths] = []
    for graph, scale in (("loops", 0.0), ("loops", 0.01), ("binary", 0.01)):
        x, adj = subject.inputs(kind, graph, scale)
        out = subject.run(x.abs(), adj).out
        gradients = zip(subject.weights, subject.gradients(out, subject.normal(*out.shape)), strict=True)
        # With every score above zero the target's cancels, so in the last round any gradient counts.
        found = [p for p, g in gradients if g is not None and (graph == "binary" or g.abs().max() > 1e-11)]
        roles.append(tuple(path for path in found if not any(path in role for role in roles)))
    biases, weights, scorers = roles
    if not (weights and scorers):
        raise Refusal("has no attention vector" if weights else "does not project its features")
    return weights, biases, scorers


def _count(subject: Subject, paths: Paths) -> int:
    return sum(subject.weights[path].numel() for path in paths)


def _projections(
    subject: Subject, weights: Paths, biases: Paths, outputs: int
) -> Iterator[tuple[Projection, Paths]]:
    """Each way to read the weights, with the biases left for the output."""
    shapes = {subject.weights[path].shape for path in weights}
    columns = _count(subject, weights) // subject.features
    if len(shapes) > 1 or columns % outputs:
        return
    (shape,) = shapes
    divisors = [heads for heads in range(1, columns + 1) if columns % heads == 0]
    head_counts = divisors if columns == outputs else [columns // outputs]
    # Likely counts first: one for each weight, then the sizes that the tensors have.
    head_counts.sort(key=lambda heads: (heads != len(weights), heads not in subject.dimensions))
    splits = [(), biases, *((path,) for path in biases), biases[::2], biases[1::2]]
    axes = [axis for axis, size in enumerate(shape) if size == subject.features]
    for heads, axis, late in itertools.product(head_counts, axes, dict.fromkeys(splits)):
        early = tuple(path for path in biases if path not in late)
        if _count(subject, early) in (0, columns) and _count(subject, late) in (0, columns, outputs):
            for last in (False, True) if 1 < heads < columns else (False,):
                yield Projection(weights, axis, subject.features, heads, columns // heads, last, early), late


def _endings(
    subject: Subject, projection: Projection, biases: Paths, outputs: int, spy: Spy
) -> Iterator[Ending]:
    columns = projection.heads * projection.width
    merges = ["mean", "sum"] if outputs < columns else ["concat", "interleave"][: 1 + projection.heads_last]
    activations = [
        (name, number)
        for name in ACTIVATIONS
        if name == "none" or name in spy.calls
        for number in (dict.fromkeys(spy.slopes) if name in ("elu", "leaky_relu") else [0.0])
    ]
    for steps in itertools.permutations(
        ("merge", "bias", "activation") if biases else ("merge", "activation")
    ):
        is_early = bool(biases) and steps.index("bias") < steps.index("merge")
        if biases and _count(subject, biases) != (columns if is_early else outputs):
            continue
        # Concatenation commutes with the other steps.
        for merge, activation in itertools.product(merges, activations):
            if steps[0] == "merge" or (outputs < columns and (is_early or activation[0] != "none")):
                yield Ending(merge, biases, activation, steps)


def _scorings(subject: Subject, projection: Projection, scorers: Paths, spy: Spy) -> Iterator[Scoring]:
    # A LeakyReLU that is written out shows only as a number given to some other call.
    written = [] if "leaky_relu" in spy.calls else [*(n for n in spy.numbers if 0 < abs(n) < 1), 0.0]
    slopes = [(sign, sign * slope) for slope in dict.fromkeys(spy.slopes + written) for sign in (1.0, -1.0)]
    shapes = list(dict.fromkeys(subject.weights[path].shape for path in scorers))
    for chosen in (c for size in (1, 2) for c in itertools.combinations(shapes, size)):
        vectors = tuple(path for path in scorers if subject.weights[path].shape in chosen)
        biases = tuple(path for path in scorers if path not in vectors)
        heads, rest = divmod(_count(subject, vectors), 2 * projection.width)
        if rest or heads not in (1, projection.heads):
            continue
        layouts = _layouts((2, heads, projection.width))
        bias_shapes = _bias_shapes(_count(subject, biases), projection.heads)
        for (shape, order), bias_shape, pair in itertools.product(layouts, bias_shapes, slopes):
            for source_first in (False, True):
                yield Scoring(vectors, shape, order, source_first, biases, bias_shape, pair)


def _layouts(sizes: tuple[int, int, int]) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The distinct orders in which a tensor of these sizes can be stored, each with the way back."""
    layouts = {}
    for stored in itertools.permutations(range(3)):
        back = tuple(stored.index(axis) for axis in range(3))
        layouts[tuple(axis for axis in stored if sizes[axis] > 1)] = tuple(sizes[a] for a in stored), back
    return list(layouts.values())


def _bias_shapes(count: int, heads: int) -> list[tuple[int, ...]]:
    shapes = [(count, 1, 1)] if count <= 2 else []
    if count in (heads, 2 * heads):
        shapes += [(count // heads, heads, 1), (1, heads, count // heads)]
    return list(dict.fromkeys(shapes))
