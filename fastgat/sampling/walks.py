"""Random walks, with node2vec's bias (arXiv 1607.00653)."""

from typing import Any

import torch
from torch import Tensor

from fastgat._runtime import cpu_module
from fastgat.graph import Graph
from fastgat.graph.structure import MAX_COUNT
from fastgat.sampling import checks
from fastgat.sampling.tables import Table, draw_seed, table_of


@torch.inference_mode(False)
def random_walks(
    graph: Graph, length: int, starts: Any = None, *, weight: Any = None, p: float = 1.0, q: float = 1.0
) -> Tensor:
    """Walk `length` steps along the edges, from source to target.

    Having come from t, a walk takes an edge to x in proportion to its weight times 1/p if x is t,
    1 if there is an edge from t to x, and 1/q otherwise. Steps are drawn by rejection, with no table for
    pairs of edges. Once the rejections have cost as much as comparing the two nodes' neighbours, a step does
    that instead, so extreme p and q stay exact and its cost stays bounded by the degrees.

    Args:
        graph: not bipartite.
        length: steps in each walk.
        starts: node ids, which may repeat, or a boolean mask. None starts one walk at each node.
        weight: `[E]`, finite and not negative. An edge of weight 0 counts as absent.
        p: below 1, walks tend to step back.
        q: below 1, walks tend to move away (depth first); above 1, to stay near (breadth first).

    Returns:
        int64 `[len(starts), length + 1]`, the start first, and -1 after a node with no way out.
    """
    checks.check_graph(graph, "random_walks")
    length = checks.check_integer(length, "length", 0, MAX_COUNT)
    starts = checks.check_nodes(starts, "starts", graph.num_src)
    size = len(starts) * (length + 1)
    if checks.room(size, 8, most=None) < size:
        raise ValueError(
            f"{len(starts):,} walks of {length:,} steps need {8 * size / 1e9:,.1f} GB, which is more than "
            "the available memory: lower length, or pass fewer starts at a time"
        )
    table, rule = prepare_walks(graph, length, weight, p, q, incoming=False)
    walks = starts.new_empty((len(starts), length + 1), dtype=torch.int64)
    cpu_module.random_walks(table, rule, starts, walks, torch.get_num_threads())
    return walks.to(graph.device)


def prepare_walks(
    graph: Graph, length: int, weight: Any, p: Any, q: Any, *, incoming: bool
) -> tuple[Table, tuple[int, float, float, int]]:
    """The table and the rule that the walk kernels take. Only biased walks search among neighbours."""
    p, q = checks.check_bias(p, "p"), checks.check_bias(q, "q")
    table = table_of(graph, checks.check_weight(weight, graph), incoming=incoming, merged=p != 1 or q != 1)
    return table, (length, p, q, draw_seed())
