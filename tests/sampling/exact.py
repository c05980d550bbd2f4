"""Exact probabilities, worked out edge by edge, and a test of frequencies against them."""

import itertools
import math
from collections import Counter, defaultdict

import torch
from scipy import stats

from fastgat import Graph


def random_graph(num_nodes, num_edges):
    """With loops and parallel edges. The last node has no edge."""
    return Graph.from_edge_index(torch.randint(num_nodes - 1, (2, num_edges)), num_nodes)


def assert_frequencies(counts, probabilities):
    """Each outcome's count is within its binomial range, and together they pass a chi-squared test."""
    total = sum(counts.values())
    assert total > 0 and math.isclose(sum(probabilities.values()), 1)
    assert all(probabilities.get(outcome, 0) > 0 for outcome in counts), "an impossible outcome occurred"
    chance = torch.tensor(list(probabilities.values()), dtype=torch.float64).clamp(max=1).numpy()
    seen = torch.tensor([counts.get(outcome, 0) for outcome in probabilities]).numpy()
    assert stats.binom.cdf(seen, total, chance).min() > 1e-9
    assert stats.binom.sf(seen - 1, total, chance).min() > 1e-9
    common = total * chance >= 10
    if common.sum() > 1:
        deviation = ((seen - total * chance)[common] ** 2 / (total * chance[common])).sum()
        assert stats.chi2.sf(deviation, common.sum()) > 1e-5


def count_rows(tensor):
    return Counter(map(tuple, tensor.tolist()))


def sample_probabilities(weights, fanout, replace):
    """Of each sorted tuple of edges, when they are drawn one after another."""
    edges = [edge for edge, weight in enumerate(weights) if weight > 0]
    result = defaultdict(float)
    for order in (
        itertools.product(edges, repeat=fanout) if replace else itertools.permutations(edges, fanout)
    ):
        chance = 1.0
        for i, edge in enumerate(order):
            chance *= weights[edge] / sum(weights[e] for e in edges if replace or e not in order[:i])
        result[tuple(sorted(order))] += chance
    return result


def walk_probabilities(edge_index, weight, start, length, p, q):
    """Of each walk from `start`, padded with -1."""
    weights = [1.0] * edge_index.shape[1] if weight is None else weight.tolist()
    out = defaultdict(Counter)
    for (src, dst), w in zip(edge_index.t().tolist(), weights, strict=True):
        if w > 0:
            out[src][dst] += w
    walks = {(start,): 1.0}
    for _ in range(length):
        longer = {}
        for walk, chance in walks.items():
            options = dict(out[walk[-1]]) or {-1: 1.0}
            if len(walk) > 1:
                for node in options:
                    options[node] *= 1 / p if node == walk[-2] else 1 if node in out[walk[-2]] else 1 / q
            total = sum(options.values())
            longer.update({(*walk, node): chance * (w / total) for node, w in options.items()})
        walks = longer
    return walks


def assert_well_formed(graph):
    """The arrays that a sampler built are those that building from its edge list gives."""
    rebuilt = Graph.from_edge_index(graph.edge_index, (graph.num_src, graph.num_dst))
    for ours, theirs in zip(graph._structure.tensors()[:6], rebuilt._structure.tensors(), strict=True):
        assert ours.dtype == torch.int32 and ours.is_contiguous() and torch.equal(ours, theirs)
    assert graph.has_empty_rows == rebuilt.has_empty_rows and not graph.is_dense


def contents(result):
    """Any sampler's result as nested lists, for comparing."""
    if isinstance(result, Graph):
        sizes = [result.num_src, result.num_dst, result.num_given_edges, result.has_empty_rows]
        return sizes + contents([result.edge_ids, *result._structure.tensors()])
    return result.tolist() if isinstance(result, torch.Tensor) else [contents(item) for item in result]
