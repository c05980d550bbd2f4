"""The immutable graph that the operators take."""

import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fastgat._runtime import describe
from fastgat._torch import is_eager, is_exporting, is_known_equal, pytree
from fastgat.graph import cache, seal
from fastgat.graph.adjacency import check_adjacency, sparse_edges
from fastgat.graph.batch import check_batch, pairs_within_graphs
from fastgat.graph.build import build
from fastgat.graph.edge_order import Lookalike
from fastgat.graph.mask import Mask
from fastgat.graph.onnx import BoolMask, is_exporting_onnx
from fastgat.graph.packing import pack
from fastgat.graph.structure import MAX_COUNT, Structure

FORMAT_VERSION = 2


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Directed edges from sources to targets, prepared once for any number of calls.

    Make one with `from_edge_index`, `from_adjacency` or `from_batch`. It owns its data: editing the input
    changes nothing. Sizes are read from the shapes of tensors, so compiled code can treat them as dynamic.

    It takes 16 bytes an edge, or 20 with `self_loops`, and 8 a node; a dense one takes a bit for each pair.
    A pickle holds the edges or bits, the sizes and a format version, and loading sorts the edges again.
    A newer format is refused. `tree_map` may move a graph, but casting its tensors raises.

    Attributes:
        is_dense: whether it was made from a dense adjacency.
        targets_are_sources: whether target i is known to be source i. That holds with one node count, and in
            a loader's blocks and in shards. A matrix that is merely square does not count.
    """

    _structure: Structure | Mask  # a Mask exactly if `is_dense`
    _given: Tensor  # [edges of the input, 0], a shape that holds their count; empty on a dense graph
    _looped: bool  # whether loops were replaced, so that replacing them again would change nothing
    is_dense: bool
    targets_are_sources: bool
    _has_repeats: bool = False  # whether edges are sums of a matrix's entries
    _lookalike: Lookalike | None = None  # how to recognise a matrix's values in the wrong order
    _seal: Tensor | None = None  # None until a graph is handed to a user

    def __post_init__(self) -> None:
        """Utilities that map over tensors rebuild a graph, also with leaves that are no tensors."""
        if isinstance(self._seal, Tensor):
            tensors = [self._given, *self._structure.tensors()]
            seal.check(self._seal, [tensor for tensor in tensors if isinstance(tensor, Tensor)])

    @staticmethod
    def from_edge_index(
        edge_index: Tensor, num_nodes: int | tuple[int, int], *, self_loops: bool = False
    ) -> "Graph":
        """A graph from int32 or int64 ids [2, E], sources in row 0, in any order.

        `num_nodes` is one count, or (num_src, num_dst) for a bipartite graph. `self_loops` drops the
        existing loops, then appends min(num_src, num_dst) new ones.
        """
        graph = edge_graph(edge_index, num_nodes, self_loops=self_loops, cached=False)
        return finished(graph, not isinstance(num_nodes, (tuple, list)))

    @staticmethod
    def from_adjacency(adj: Any, *, self_loops: bool = False) -> "Graph":
        """A graph in which i attends to j where adj[..., i, j] != 0.

        `adj` is torch.sparse, SciPy, or a dense tensor, whose leading dimensions give each sample a mask.
        In an additive mask, of 0 and -inf or a value like it, i attends to j where the entry is 0.
        One that also holds biases is refused, or on a GPU gives only its pattern. A dense float `adj` of
        zeros alone could be either kind, and is refused.

        A dense adjacency's edges go row by row. A sparse one's go as they are stored, so its own values serve
        as per-edge inputs, unless it stores zeros or repeats entries, or `self_loops` is set.
        """
        check_adjacency(adj, "adj")
        graph = matrix_graph(adj, self_loops=self_loops, positive=False, additive=True, cached=False)
        return finished(graph, False)  # a matrix may be square by chance

    @staticmethod
    def from_batch(batch: Tensor) -> "Graph":
        """A graph in which each node attends to all nodes of its own graph, itself included.

        `batch` [N] gives each node's graph, as in PyG. The ids may come in any order, and have gaps. Nothing
        is padded: graphs of n nodes have the sum of n² edges, which go by target and then by source.
        """
        check_batch(batch)
        return Graph.from_edge_index(pairs_within_graphs(batch), batch.shape[0])

    @property
    def num_src(self) -> int:
        return self._structure.num_src

    @property
    def num_dst(self) -> int:
        return self._structure.num_dst

    @property
    def num_edges(self) -> int:
        """The number of edges, over all samples of a batched mask."""
        return self._structure.num_edges

    @property
    def num_given_edges(self) -> int:
        """How many edges the input had: the range of `edge_ids`."""
        return (
            self.batch_shape.numel() * self.num_dst * self.num_src if self.is_dense else self._given.shape[0]
        )

    @property
    def batch_shape(self) -> torch.Size:
        """The leading dimensions of a dense adjacency that has a mask for each sample."""
        return self._structure.batch_shape

    @property
    def device(self) -> torch.device:
        return self._given.device

    @property
    def in_degree(self) -> Tensor:
        """The number of edges into each target, [*batch_shape, N_dst]."""
        return self._structure.in_degree()

    @property
    def has_empty_rows(self) -> bool:
        """False only if every target is known to have a source. It never waits for a device."""
        # An exported program runs on other graphs than its example, and has no guards.
        return is_exporting() or self._structure.has_empty_rows

    @property
    def edge_index(self) -> Tensor:
        """A new int64 tensor [2, E]: the edges in the caller's order, with added loops last.

        A dense graph lists them row by row, and numbers each sample's nodes after those of the one before.
        """
        edge_index = self._structure.edge_index().long()
        if is_eager(edge_index):
            cache.stands_for(edge_index, self._structure.tensors()[0])
        return edge_index

    @property
    def edge_ids(self) -> Tensor:
        """Each edge's position in the input, or -1 for an added loop.

        In an adjacency, that is its position in `adj.flatten()` or, if sparse, among its values as stored.
        """
        if self._has_repeats:
            raise ValueError(
                "the sparse matrix of this graph repeats entries, so an edge has no single position in it: "
                "call coalesce(), or sum_duplicates() in SciPy, before making the Graph"
            )
        if isinstance(self._structure, Mask):
            src, dst = self.edge_index
            positions = dst * self.num_src + src % self.num_src
            return positions.masked_fill((src % self.num_src == dst % self.num_dst) & self._looped, -1)
        origin = self._structure.origin
        return torch.arange(self.num_edges, device=self.device) if origin is None else origin.long()

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "Graph":
        """This graph on another device."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"device must be a torch.device or its name, got {describe(device)}")
        given = self._given.to(device)
        if given is self._given:
            return self
        structure = self._structure.to(given.device, non_blocking)
        flags = (self._looped, self.is_dense, self.targets_are_sources)
        moved = Graph(structure, given, *flags, _has_repeats=self._has_repeats, _lookalike=self._lookalike)
        return finished(moved, self.targets_are_sources)

    def _rows(self) -> Structure:
        """`edge_index` as compressed rows, however the graph is stored."""
        return self._structure.structure() if isinstance(self._structure, Mask) else self._structure

    def __repr__(self) -> str:
        # Counting a mask's edges would wait for its device.
        edges = f"batch_shape={list(self.batch_shape)}" if self.is_dense else f"num_edges={self.num_edges}"
        sizes = f"num_src={self.num_src}, num_dst={self.num_dst}, {edges}"
        return f"Graph({sizes}, is_dense={self.is_dense}, device='{self.device}')"

    def __getstate__(self) -> dict[str, Any]:
        """Only edges and sizes are stored, so stored graphs outlive changes to the arrays above."""
        state = {
            "version": FORMAT_VERSION,
            "num_nodes": (self.num_src, self.num_dst),
            "self_loops": self._looped,
            "targets_are_sources": self.targets_are_sources,
        }
        if isinstance(self._structure, Mask):
            return state | {"bits": self._structure.bits.clone()}
        origin = self._structure.origin  # whose storage may be longer, and hold stale memory there
        edges = {
            "edge_index": self.edge_index.int(),
            "edge_ids": origin if origin is None else origin.clone(),
        }
        entries = {"has_repeats": self._has_repeats, "lookalike": self._lookalike and tuple(self._lookalike)}
        return state | edges | entries | {"num_given_edges": self.num_given_edges}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > FORMAT_VERSION:
            raise ValueError(f"this Graph has format version {state['version']}: it needs a newer fastgat")
        if state["version"] == 1:
            state = _from_version_1(state)
        if "bits" in state:
            graph = mask_graph(Mask.from_stored(state["bits"], *node_counts(state["num_nodes"])))
        else:
            edges = Graph.from_edge_index(state["edge_index"], state["num_nodes"])
            graph = _with_origin(edges, state["edge_ids"], state["num_given_edges"])
            lookalike = state["lookalike"] and Lookalike(*state["lookalike"])
            graph = replace(graph, _has_repeats=state["has_repeats"], _lookalike=lookalike)
        self.__dict__.update(vars(finished(graph, state["targets_are_sources"])), _looped=state["self_loops"])


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """Format 1 lacks `targets_are_sources`. It is set for every graph that may have been a loader's block."""
    num_src, num_dst = state["num_nodes"]
    may_be_block = state.get("edge_ids") is not None and num_src > num_dst
    targets_are_sources = num_src == num_dst or state["self_loops"] or may_be_block
    return state | {"targets_are_sources": targets_are_sources, "has_repeats": False, "lookalike": None}


def finished(graph: Graph, targets_are_sources: bool) -> Graph:
    """Completes a graph that nobody else holds yet: it gets its seal, and tensors that backward may save."""
    if torch.compiler.is_compiling():
        return replace(graph, targets_are_sources=targets_are_sources)
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return finished(graph, targets_are_sources)
    fields, structure = vars(graph), graph._structure
    if graph._given.is_inference():
        fields["_given"] = graph._given.clone()
    if any(tensor.is_inference() for tensor in structure.tensors()):
        tensors = [tensor.clone() if tensor.is_inference() else tensor for tensor in structure.tensors()]
        fields["_structure"] = structure_of(tensors, structure.has_empty_rows)
    fields.update(targets_are_sources=targets_are_sources, _seal=seal.new_seal(graph._given))
    return graph


def _with_origin(graph: Graph, origin: Tensor | None, num_given: int) -> Graph:
    """The graph whose `edge_ids` are `origin`, as positions among `num_given` entries."""
    structure = graph._rows()._replace(origin=origin)
    return replace(graph, _structure=structure, _given=graph._given.new_empty((num_given, 0)))


def structure_of(tensors: list[Tensor], has_empty_rows: bool = True) -> Structure | Mask:
    """The inverse of either kind's `tensors`."""
    return Mask.of(tensors, has_empty_rows) if len(tensors) <= 3 else Structure.of(tensors, has_empty_rows)


def mask_graph(mask: Mask, has_loops: bool = False) -> Graph:
    is_square = _is_square(mask.num_src, mask.num_dst)
    return Graph(mask, mask.sources.new_empty(0), has_loops, is_dense=True, targets_are_sources=is_square)


def edge_graph(
    edge_index: Tensor,
    num_nodes: Any,
    *,
    self_loops: bool,
    cached: bool,
    name: str = "edge_index",
    source: Tensor | None = None,
) -> Graph:
    """The graph of an edge list, not yet `finished`. If cached, it is kept as `build` says."""
    if not isinstance(edge_index, Tensor) or edge_index.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be an int32 or int64 tensor [2, E], got {describe(edge_index)}")
    if edge_index.layout != torch.strided or edge_index.dim() != 2 or edge_index.shape[0] != 2:
        raise ValueError(f"{name} must be a dense tensor of shape [2, E], got {describe(edge_index)}")
    if type(edge_index).__name__ == "EdgeIndex":  # PyG's subclass
        edge_index = edge_index.as_tensor()  # type: ignore[attr-defined]
    self_loops = bool(self_loops)
    counts = node_counts(num_nodes)
    structure = build(edge_index, *counts, self_loops=self_loops, cached=cached, source=source)
    given = edge_index.new_empty((edge_index.shape[1], 0), dtype=torch.int32)
    return Graph(structure, given, self_loops, is_dense=False, targets_are_sources=_is_square(*counts))


def matrix_graph(adj: Any, *, self_loops: bool, positive: bool, additive: bool, cached: bool) -> Graph:
    """The graph of a checked adjacency, not yet `finished`. `pack` explains `positive` and `additive`."""
    num_src, num_dst = node_counts((adj.shape[-1], adj.shape[-2]))
    self_loops = bool(self_loops)
    if isinstance(adj, Tensor) and adj.layout == torch.strided:
        if is_exporting_onnx():
            return mask_graph(BoolMask.of_adjacency(adj, positive, additive, self_loops), self_loops)
        mask = Mask.from_bits(pack(adj.detach(), positive, additive, self_loops), num_src)
        return mask_graph(mask.knowing_its_loops() if self_loops else mask, self_loops)
    edges = sparse_edges(adj, positive, additive, loops_last=self_loops and not cached)
    graph = edge_graph(edges.edge_index, (num_src, num_dst), self_loops=self_loops, cached=cached)
    # A layer's per-edge inputs have a row for each edge, so its ids skip stored zeros and repeats.
    if not cached and edges.has_repeats:
        graph = replace(_with_origin(graph, None, edges.num_stored), _has_repeats=True)
    elif not cached and edges.entry is not None:
        origin = torch.cat([edges.entry, edges.entry.new_tensor([-1])])[graph.edge_ids].int()
        graph = _with_origin(graph, origin, edges.num_stored)
    return replace(graph, _lookalike=edges.lookalike)


def _is_square(num_src: int, num_dst: int) -> bool:
    """Symbolic sizes count as equal only if that is known: a comparison would become a guard."""
    return is_known_equal(num_src, num_dst) if torch.compiler.is_compiling() else bool(num_src == num_dst)


def _is_integer(n: object) -> bool:
    return not isinstance(n, bool) and (isinstance(n, (int, torch.SymInt)) or hasattr(n, "__index__"))


def node_counts(num_nodes: Any) -> tuple[int, int]:
    counts = num_nodes if isinstance(num_nodes, (tuple, list)) else (num_nodes, num_nodes)
    if len(counts) != 2 or not all(_is_integer(n) for n in counts):
        raise TypeError(f"num_nodes must be an integer or a pair (num_src, num_dst), got {num_nodes!r}")
    if torch.jit.is_tracing() and any(isinstance(n, Tensor) for n in counts):
        return counts[0], counts[1]  # a trace follows sizes as tensors
    num_src, num_dst = (n if isinstance(n, (int, torch.SymInt)) else operator.index(n) for n in counts)
    # A symbolic size is checked when the operator runs: a bound here would become a guard.
    if not torch.compiler.is_compiling() and not (0 <= num_src <= MAX_COUNT and 0 <= num_dst <= MAX_COUNT):
        raise ValueError(f"num_nodes must be between 0 and {MAX_COUNT:,}, got {num_nodes}")
    return num_src, num_dst  # type: ignore[return-value]


def _flatten(graph: Graph) -> tuple[list[Tensor], list[bool]]:
    own_seal = seal.new_seal(graph._given) if graph._seal is None else graph._seal
    flags = [graph._looped, graph.is_dense, graph.targets_are_sources, graph._has_repeats]
    return [graph._given, *graph._structure.tensors(), own_seal], flags


def _flatten_with_keys(graph: Graph) -> tuple[list[tuple[Any, Tensor]], list[bool]]:
    tensors, flags = _flatten(graph)
    return [(pytree.SequenceKey(i), tensor) for i, tensor in enumerate(tensors)], flags


def _unflatten(leaves: Any, flags: list[bool]) -> Graph:
    given, *tensors, own_seal = leaves
    looped, is_dense, targets_are_sources, repeats = flags
    return Graph(structure_of(tensors), given, looped, is_dense, targets_are_sources, repeats, _seal=own_seal)


pytree.register_pytree_node(
    Graph, _flatten, _unflatten, serialized_type_name="fastgat.Graph", flatten_with_keys_fn=_flatten_with_keys
)
Graph.__module__ = "fastgat"  # pickles name the public path, wherever the class lives
torch.serialization.add_safe_globals([Graph])
