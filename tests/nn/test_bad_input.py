"""Bad arguments raise errors that name them."""

import pytest
import torch

from fastgat.graph import Graph
from fastgat.nn import GAT, GraphAttention, GraphAttentionV2, GraphTransformer

X = torch.ones(3, 5)
EDGES = torch.tensor([[1, 2], [0, 0]])

every_layer = pytest.mark.parametrize("kind", [GraphAttention, GraphAttentionV2, GraphTransformer])


@every_layer
@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("in_features", -1, ValueError),
        ("in_features", (1, 2, 3), ValueError),
        ("out_features", 2.0, TypeError),
        ("heads", 0, ValueError),
        ("heads", True, TypeError),
        ("edge_dim", 0, ValueError),
        ("dropout", 1.5, ValueError),
        ("dropout", "0.5", TypeError),
        ("value_dropout", -0.1, ValueError),
        ("negative_slope", float("nan"), ValueError),
    ],
)
def test_layer_settings(kind, name, value, error):
    with pytest.raises(error, match=name):
        kind(**{"in_features": 5, "out_features": 4, name: value})


@every_layer
@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("x", X.numpy(), TypeError, "x must be a tensor"),
        ("x", X[0], ValueError, r"x must have shape .* got \[5\]"),
        ("x", X[:, :4], ValueError, r"x must have shape \[..., rows, 5\]"),
        ("x", X.long(), TypeError, "x is torch.int64"),
        ("x", X.double(), TypeError, "x is torch.float64"),
        ("x", X.to("meta"), ValueError, "x is on meta"),
        ("x", X[None].to_sparse(), ValueError, "a sparse x"),
        ("x", X.to_sparse(1), ValueError, "a sparse x"),
        ("x", (X, X, X), ValueError, "pair"),
        ("x", (X, None), TypeError, "x_dst must be a tensor"),
        ("x", (X, X[None]), ValueError, "leading dimensions"),
        ("graph", "cora", TypeError, "graph"),
        ("graph", torch.ones(3, 4), ValueError, "graph"),
        ("graph", Graph.from_edge_index(EDGES, 4), ValueError, "graph"),
        ("edge_attr", torch.ones(5, 2), ValueError, r"edge_attr .* each edge.* \[..., 2, width\]"),
        ("edge_attr", torch.ones(2, 3), ValueError, "edge_attr must have shape"),
        ("edge_attr", torch.ones(2), ValueError, "edge_attr"),
        ("edge_attr", torch.ones(2, 2).double(), TypeError, "edge_attr is torch.float64"),
        ("edge_bias", torch.ones(1, 3), ValueError, "edge_bias .* each edge"),
        ("edge_bias", torch.ones(2, 2), ValueError, "edge_bias"),
        ("edge_bias", torch.ones(2, 3).bool(), TypeError, "edge_bias"),
        ("edge_bias", 1.0, TypeError, "edge_bias must be a tensor"),
    ],
)
def test_layer_inputs(kind, name, value, error, message):
    with pytest.raises(error, match=message):
        kind(5, 4, 3, edge_dim=2)(**{"x": X, "graph": EDGES, name: value})


@every_layer
def test_edge_features_need_edge_dim(kind):
    with pytest.raises(ValueError, match="without edge_dim"):
        kind(5, 4)(X, EDGES, edge_attr=torch.ones(2, 2))


@every_layer
def test_sides_of_different_width_need_a_pair(kind):
    with pytest.raises(ValueError, match="x must be a pair"):
        kind((5, 6), 4)(X, EDGES)


@pytest.mark.parametrize(
    "name", ["in_features", "hidden", "classes", "layers", "heads", "out_heads", "dropout"]
)
def test_model_settings(name):
    with pytest.raises(ValueError, match=f"^{name} "):
        GAT(**{"in_features": 5, "hidden": 4, "classes": 3, name: -1})


@pytest.mark.parametrize(
    ("sizes", "error", "message"),
    [
        ([(3, 3)], ValueError, "one block for each of the 2 layers"),
        ([(3, 3), None], TypeError, r"graph\[1\] must be a Graph"),
        ([(3, 2), (3, 1)], ValueError, r"graph\[1\] has 3 sources, but gets 2"),
        ([(3, 4), (4, 1)], ValueError, "first sources"),
    ],
)
def test_blocks_must_chain(sizes, error, message):
    blocks = [Graph.from_edge_index(EDGES, size) if size else EDGES for size in sizes]
    with pytest.raises(error, match=message):
        GAT(5, 4, 3)(X, blocks)
