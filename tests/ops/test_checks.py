"""Bad arguments raise a clear error before any kernel runs."""

import pytest
import torch

from fastgat.backends import fused
from tests.problems import make_problem, random_graph


@pytest.fixture(autouse=True)
def no_kernel_runs(monkeypatch):
    monkeypatch.setattr(fused, "route", lambda *_: pytest.fail("a kernel was reached"))


def zeros(*shape, **options):
    return torch.zeros(shape, **options)


# The graph has 11 sources, 7 targets and 37 edges; there are 2 samples and 3 heads of 5.
GAT = [
    ("value", None, TypeError, "value must be a float32, .* got None"),
    ("value", zeros(2, 11, 3, 5).long(), TypeError, "value must be a float32"),
    ("value", zeros(2, 11, 3, 5).to_sparse(), TypeError, "value must be a dense tensor"),
    ("value", zeros(11, 15), ValueError, r"value must have shape \[..., N_src, H, D\]"),
    ("value", zeros(2, 12, 3, 5), ValueError, "has 12 sources .* but graph has 11"),
    ("score_src", zeros(11, 3), ValueError, r"score_src must have shape .* = \[2, 11, 3\], got \[11, 3\]"),
    ("score_src", zeros(2, 11, 3).double(), TypeError, "score_src is torch.float64, but value is"),
    ("score_src", zeros(2, 11, 3, device="meta"), ValueError, "score_src is on meta, but value is on cpu"),
    ("score_dst", zeros(2, 11, 3), ValueError, r"score_dst must have shape .* = \[2, 7, 3\]"),
    ("score_dst", 1.0, TypeError, "score_dst must be a torch.float32 tensor"),
    ("edge_score", zeros(37), ValueError, r"edge_score must have shape \[E, H\] = \[37, 3\]"),
    ("edge_bias", zeros(36, 3), ValueError, "edge_bias must have shape"),
    ("edge_bias", zeros(37, 2), ValueError, "edge_bias must have shape"),
    ("edge_bias", zeros(3, 37, 3), ValueError, r"edge_bias .* leading dimensions \[2\]"),
    ("edge_bias", zeros(1, 2, 37, 3), ValueError, "edge_bias must have shape"),
    ("edge_weight", zeros(37, 3).bool(), TypeError, "edge_weight must be a torch.float32 tensor"),
]
DOT = [
    ("query", None, TypeError, "query must be a float32"),
    (
        "query",
        torch.ones(2, 7, 3, 4),
        ValueError,
        r"query must have shape \[..., N_dst, H, C\] = \[2, 7, 3, 5\]",
    ),
    ("key", torch.ones(2, 11, 3, 5).double(), TypeError, "key is torch.float64"),
    ("edge_attr", torch.ones(37, 4), ValueError, "neither edge_key nor edge_value"),
    ("edge_value", torch.ones(3, 5, 4), ValueError, "edge_value was given without edge_attr"),
    ("scale", float("nan"), ValueError, "scale must be finite"),
]
GATV2 = [
    ("x_src", None, TypeError, "x_src must be a float32"),
    ("x_dst", zeros(2, 7, 3, 4), ValueError, r"x_dst must have shape .* = \[2, 7, 3, 5\]"),
    ("x_dst", zeros(2, 7, 3, 5).half(), TypeError, "x_dst is torch.float16, but x_src is"),
    ("att", None, TypeError, "att must be a tensor"),
    ("att", zeros(1, 3, 5), ValueError, r"att must have shape \[H, C\] = \[3, 5\]"),
    ("value", zeros(2, 11, 4, 5), ValueError, "x_src must have shape"),
    ("edge_feat", zeros(37, 3), ValueError, r"edge_feat must have shape \[E, H, C\]"),
    ("edge_feat", zeros(37, 3, 1), ValueError, "edge_feat must have shape"),
]
BOTH = [
    ("dropout", -0.1, ValueError, "dropout must be between 0 and 1"),
    ("dropout", 1.5, ValueError, "dropout must be between 0 and 1"),
    ("dropout", float("nan"), ValueError, "dropout must be finite"),
    ("dropout", "0.5", TypeError, "dropout must be a number"),
    ("negative_slope", float("inf"), ValueError, "negative_slope must be finite"),
    ("negative_slope", torch.tensor(0.2), TypeError, "negative_slope must be a number"),
]


@pytest.mark.parametrize(
    ("score", "name", "bad", "error", "message"),
    [
        (score, *case)
        for score, own in {"gat": GAT, "gatv2": GATV2, "dot": DOT}.items()
        for case in own + BOTH
        if (score, case[0]) != ("dot", "negative_slope")
    ],
)
def test_a_bad_argument_is_named(score, name, bad, error, message):
    with pytest.raises(error, match=message):
        make_problem(random_graph(), score=score, batch=(2,))(**{name: bad})


@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [
        ("edge_attr", torch.ones(36, 3), r"edge_attr must have shape \[E, F\] = \[37, 3\]"),
        ("edge_attr", torch.ones(37), r"edge_attr must have shape \[..., E, F\]"),
        ("edge_key", torch.ones(3, 4, 3), r"edge_key must have shape \[H, C, F\] = \[3, 5, 3\]"),
        ("edge_value", torch.ones(15, 3), r"edge_value must have shape \[H, D, F\]"),
    ],
)
def test_bad_edge_features_are_named(name, bad, message):
    with pytest.raises(ValueError, match=message):
        make_problem(random_graph(), score="dot", terms=["edge_term"])(**{name: bad})


def test_a_bad_graph_is_named():
    problem = make_problem(random_graph())
    good, problem.graph = problem.graph, problem.graph.edge_index
    with pytest.raises(TypeError, match=r"graph must be a Graph or None.*from_edge_index"):
        problem()
    problem.graph = good.to("meta")
    with pytest.raises(ValueError, match="graph is on meta, but value is on cpu"):
        problem()


@pytest.mark.parametrize("offset", [0, 3])
def test_freed_storage_is_refused(monkeypatch, offset):
    monkeypatch.undo()
    problem = make_problem(random_graph(), 8, 8)
    problem.tensors["value"] = torch.randn(11 + offset, 8, 8)[offset:]
    problem.tensors["value"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage was freed"):
        problem()
