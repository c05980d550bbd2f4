"""What a whole attention layer is made of. For each head, target i and source j:

    value_j = project(x_j)    key_j = project(x_j)    query_i = project(x_i)
    edge_ij = edge_matrix @ edge_attr_ij

    additive   e_ij = LeakyReLU(att · value_j + att_dst · query_i + att_edge · edge_ij)
    gatv2      e_ij = att · LeakyReLU(key_j + query_i + edge_ij)
    dot        e_ij = scale * query_i · (key_j + edge_ij), and edge_ij is also added to value_j

    joined_i = the heads' sums over j of dropout(softmax over j of e_ij) * dropout(value_j), or their mean
    out_i    = joined_i + skip_i + bias, where skip_i = project(x_i)

With a gate, joined + skip becomes g * skip + (1 - g) * joined, where
g = sigmoid(gate · [joined, skip, joined - skip]).
"""

from typing import Any, NamedTuple

from torch import Tensor


class LayerInputs(NamedTuple):
    """The differentiable arguments.

    Each projection has three places: a weight [H * D, F] and perhaps a bias, or else its `rows`
    [..., N, H * D], for one that has been applied already. Without any, keys and queries are the values.
    """

    x_src: Tensor | None  # [..., N_src, F]. None only if no weight reads it
    x_dst: Tensor | None  # [..., N_dst, F]. None if the targets are the first sources
    value_weight: Tensor | None = None
    value_bias: Tensor | None = None
    value_rows: Tensor | None = None
    key_weight: Tensor | None = None
    key_bias: Tensor | None = None
    key_rows: Tensor | None = None
    query_weight: Tensor | None = None
    query_bias: Tensor | None = None
    query_rows: Tensor | None = None
    skip_weight: Tensor | None = None  # the skip is as wide as the output
    skip_bias: Tensor | None = None
    skip_rows: Tensor | None = None
    att: Tensor | None = None  # these three hold H * D numbers in any shape
    att_dst: Tensor | None = None  # None for targets without a score
    att_edge: Tensor | None = None
    edge_attr: Tensor | None = None  # [..., E, F] for the edges as given. A new loop gets its node's mean
    edge_matrix: Tensor | None = None  # [H * D, F]
    gate: Tensor | None = None  # three times the output's width, in any shape
    bias: Tensor | None = None  # the output's width, in any shape


# The three places of a projection that the layer lacks.
ABSENT = (None, None, None)


class LayerSpec(NamedTuple):
    """The constants of a layer."""

    score: str  # a name in scores.py
    heads: int
    width: int  # D
    self_loops: bool = False  # replace the graph's loops with one on every node
    averages: bool = False  # take the mean of the heads, and do not concatenate them
    slope_below: float = 0.2  # as in `interface.Options`
    dropout: float = 0.0
    value_dropout: float = 0.0
    promotes: bool = False  # under autocast, the output has att's dtype and not that of the projections
    scale: float = 1.0
    slope_above: float = 1.0


class LayerOptions(NamedTuple):
    """A spec with what `plan.py` has found out. csrc/cpu/layer/bindings.cpp reads it by position."""

    dtype: int  # of the sums, numbered as in native.py
    score: int  # likewise
    heads: int
    width: int
    in_src: int  # the widths of x_src, x_dst and edge_attr
    in_dst: int
    features: int
    averages: bool
    slope_above: float
    slope_below: float
    scale: float
    on_edges: bool  # see `plan.projects_on_edges`
    self_loops: bool  # whether this call has replaced the loops, or is to
    dropout: float
    value_dropout: float
    out_dtype: int
    backend: str


class UnsortedEdges(NamedTuple):
    """A small graph that a backend's own layer sorts on its way. The ids are not yet checked."""

    edge_index: Tensor
    num_src: int
    num_dst: int


class LayerCall(NamedTuple):
    """One call of a backend's own layer. Its tensors are dense and have no batch axis."""

    inputs: LayerInputs
    structure: Any  # a Structure, a Mask without a batch axis, or UnsortedEdges
    options: LayerOptions
    seed: Tensor | None  # an int64 for the values' dropout if there is any, then one for the weights'
