"""Neighbour sampling: for a whole graph, or layer by layer around a batch of nodes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastgat._runtime import cpu_module
from fastgat.graph import Graph
from fastgat.sampling import checks
from fastgat.sampling.tables import Table, draw_seed, new_graph, new_ids, table_of


class Batch(NamedTuple):
    """What a model needs to compute `output_nodes`: call it as `model(x[input_nodes], blocks)`.

    Every block numbers its nodes by their place in `input_nodes`, so its sources are
    `input_nodes[: block.num_src]` and its targets `input_nodes[: block.num_dst]`.
    """

    input_nodes: Tensor
    output_nodes: Tensor
    blocks: list[Graph]  # first layer first

    @torch.inference_mode(False)
    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "Batch":
        """This batch on another device."""
        return Batch(
            self.input_nodes.to(device, non_blocking=non_blocking),
            self.output_nodes.to(device, non_blocking=non_blocking),
            [block.to(device, non_blocking=non_blocking) for block in self.blocks],
        )


@torch.inference_mode(False)
def sample_neighbors(graph: Graph, fanout: int | None, *, replace: bool = False, weight: Any = None) -> Graph:
    """Keep `fanout` random incoming edges of each target. Nodes keep their numbers.

    Args:
        graph: may be bipartite.
        fanout: edges for each target; -1 or None takes each edge once.
        replace: draw independently, so that a target with any edge gets exactly `fanout`. Otherwise each
            draw is among the edges left, and a target with fewer keeps them all.
        weight: `[E]`, finite and not negative. Draws are in proportion to it, and never take a 0.

    Returns:
        A graph whose `edge_ids` are positions in `graph.edge_index`.
    """
    checks.check_graph(graph, "sample_neighbors", bipartite=True)
    fanout = checks.check_fanout(fanout, "fanout")
    table = table_of(graph, checks.check_weight(weight, graph), incoming=True)
    targets = checks.check_nodes(None, "nodes", graph.num_dst)
    ptr, source, origin = _draw(table, targets, fanout, bool(replace), draw_seed(), "lower fanout")
    sample = new_graph(ptr, source, graph.num_src, origin, graph.num_edges, graph.targets_are_sources)
    return sample.to(graph.device)


class BlockSampler(NamedTuple):
    """Makes batches on the host. It has no state, so any process gives the same batch for the same seed."""

    table: Table
    fanouts: tuple[int, ...]
    replace: bool
    num_edges: int  # of the parent graph

    @torch.inference_mode(False)
    def sample(self, nodes: Tensor, seed: int) -> Batch:
        """`nodes` are checked int32 ids. Layers are sampled from the last to the first."""
        num_nodes = len(self.table.ptr) - 1
        output_nodes, blocks = nodes.long(), []
        for layer, fanout in enumerate(reversed(self.fanouts)):
            ptr, source, origin = _draw(
                self.table, nodes, fanout, self.replace, seed + layer, "lower fanouts or batch_size"
            )
            found = new_ids(len(nodes) + min(len(source), num_nodes) + 1)
            nodes = found[: cpu_module.relabel(nodes, ptr, source, num_nodes, found)]
            blocks.append(new_graph(ptr, source, len(nodes), origin, self.num_edges))
        return Batch(nodes.long(), output_nodes, blocks[::-1])


def _draw(
    table: Table, targets: Tensor, fanout: int, replace: bool, seed: int, remedy: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The sample's row pointers, and each edge's source and position in the parent."""
    request, ptr = (targets, fanout, replace), new_ids(len(targets) + 1)
    count = cpu_module.count_sample(table, request, ptr)
    if (limit := checks.room(count, checks.EDGE_BYTES)) < count:
        raise checks.too_many_edges(limit, remedy)
    source, origin = new_ids(count), new_ids(count)
    cpu_module.draw_sample(table, request, seed, ptr, source, origin, torch.get_num_threads())
    return ptr, source, origin
