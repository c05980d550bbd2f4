"""The layer operator against its formula, written out here on the edges."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fastgat
from fastgat import Graph
from fastgat.backends import plan
from fastgat.backends.layer import LayerInputs, LayerSpec
from fastgat.ops.layer import layer
from tests.probes import kernel_calls
from tests.problems import hub_graph, largest, random_edges

SCORES = ("additive", "gatv2", "dot")
every_score = pytest.mark.parametrize("score", SCORES)
# Which parts a layer has. "shared" queries are the values, and "applied" projections come as rows.
KINDS = {
    "bare": {"shared"},
    "full": {"loops", "edges", "biases", "skip", "bias"},
    "gated mean": {"averages", "edges", "skip", "gate", "bias"},
    "pair": {"pair", "loops", "edges", "skip", "gate"},
    "block": {"block", "shared", "loops", "skip", "averages"},
    "applied": {"applied", "skip", "gate", "edges", "loops", "bias"},
}


def make_layer(score, kind, heads, width, nodes=23, count=70, features=(5, 3), **constants):
    """The tensors by name, the edges, the spec and the number of targets."""
    parts, row, (columns, edge_columns) = KINDS[kind], heads * width, features
    num_dst, out = nodes - 6 if parts & {"pair", "block"} else nodes, width if "averages" in parts else row
    in_dst = columns + 2 if "pair" in parts else columns
    shapes = {} if "applied" in parts else {"x_src": (nodes, columns)}
    shapes |= {"x_dst": (num_dst, in_dst)} if "pair" in parts else {}
    projections = {"value": (nodes, row, columns)}
    if "shared" not in parts and not (score == "additive" and "applied" in parts):
        projections["query"] = num_dst, row, in_dst
        projections |= {"key": (nodes, row, columns)} if score == "dot" else {}
    projections |= {"skip": (num_dst, out, in_dst)} if "skip" in parts else {}
    for name, (rows, outputs, inputs) in projections.items():
        shapes |= (
            {f"{name}_rows": (rows, outputs)} if "applied" in parts else {f"{name}_weight": (outputs, inputs)}
        )
        if "biases" in parts and (score, name) != ("additive", "query"):
            shapes[f"{name}_bias"] = (outputs,)
    vectors = {
        "additive": ["att", "att_dst", "att_edge"][: 2 + ("edges" in parts)],
        "gatv2": ["att"],
        "dot": [],
    }
    shapes |= dict.fromkeys(vectors[score], (heads, width))
    if "edges" in parts:
        shapes |= {"edge_attr": (count, edge_columns), "edge_matrix": (row, edge_columns)}
    shapes |= {name: (size,) for name, size in (("gate", 3 * out), ("bias", out)) if name in parts}
    tensors = {name: torch.randn(shape) for name, shape in shapes.items()}
    for name, tensor in tensors.items():
        if not name.endswith(("_src", "x_dst", "_rows", "_attr", "bias")):
            tensor /= tensor.shape[-1] ** 0.5
    edges = random_edges(nodes, num_dst - 1, count)
    edges[:, :2] = 1
    spec = LayerSpec(score, heads, width, "loops" in parts, "averages" in parts, 0.1, scale=width**-0.5)
    return tensors, edges, spec._replace(**constants), num_dst


def by_formula(tensors, edges, spec, num_dst):
    t = {**dict.fromkeys(LayerInputs._fields), **tensors}
    x_dst = t["x_dst"] if t["x_dst"] is not None or t["x_src"] is None else t["x_src"][:num_dst]

    def projected(name, x, default=None):
        rows = (
            t[f"{name}_rows"]
            if t[f"{name}_weight"] is None
            else F.linear(x, t[f"{name}_weight"], t[f"{name}_bias"])
        )
        return default if rows is None else rows

    value = projected("value", t["x_src"])
    key, query = projected("key", t["x_src"], value), projected("query", x_dst, value)
    attr = value.new_zeros(edges.shape[1], 0) if t["edge_attr"] is None else t["edge_attr"]
    if spec.self_loops:
        is_kept, new = edges[0] != edges[1], torch.arange(num_dst)
        edges, attr = edges[:, is_kept], attr[is_kept]
        degree = edges[1].bincount(minlength=num_dst).clamp(min=1)[:, None]
        attr = torch.cat([attr, attr.new_zeros(num_dst, attr.shape[1]).index_add(0, edges[1], attr) / degree])
        edges = torch.cat([edges, new.expand(2, -1)], 1)
    (j, i), has_edges = edges, t["edge_attr"] is not None
    edge = F.linear(attr, t["edge_matrix"]) if has_edges else torch.zeros_like(value[j])
    value, key, query, edge = (
        rows.unflatten(1, (spec.heads, -1)) for rows in (value[j], key[j], query[i], edge)
    )
    if spec.score == "additive":
        z = value * t["att"] + query * t["att_dst"] + (edge * t["att_edge"] if has_edges else 0)
        scores = F.leaky_relu(z.sum(-1), spec.slope_below)
    elif spec.score == "gatv2":
        scores = (F.leaky_relu(key + query + edge, spec.slope_below) * t["att"]).sum(-1)
    else:
        scores, value = (query * (key + edge)).sum(-1) * spec.scale, value + edge
    mass = scores.exp()
    weights = mass / mass.new_zeros(num_dst, spec.heads).index_add(0, i, mass)[i]
    out = value.new_zeros(num_dst, *value.shape[1:]).index_add(0, i, weights[..., None] * value)
    out, skip = out.mean(1) if spec.averages else out.flatten(1), projected("skip", x_dst, 0)
    if t["gate"] is None:
        out = out + skip
    else:
        gate = (torch.cat([out, skip, out - skip], 1) @ t["gate"]).sigmoid()[:, None]
        out = gate * skip + (1 - gate) * out
    return out if t["bias"] is None else out + t["bias"]


def by_operator(tensors, graph, spec, num_dst):
    device = next(iter(tensors.values())).device
    return layer(LayerInputs(**{"x_src": None, "x_dst": None, **tensors}), graph.to(device), spec, num_dst)


def differentiate(function, problem, dtype, device="cpu", wanted=None):
    """The output and the gradients by name, in float64 on the CPU."""
    tensors, *rest = problem
    wanted = wanted or list(tensors)
    leaves = {
        name: t.to(device, dtype, copy=True).requires_grad_(name in wanted) for name, t in tensors.items()
    }
    torch.manual_seed(1)
    out = function(leaves, *rest)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).bfloat16().to(out)
    grads = torch.autograd.grad(out, [leaves[name] for name in wanted], upstream)
    return {name: t.detach().double().cpu() for name, t in zip(["out", *wanted], (out, *grads), strict=True)}


def assert_within_bound(problem, target, dtype=torch.float32):
    """Each error is at most three times plain PyTorch's, plus 4 ulps."""
    problem = {name: t.to(dtype) for name, t in problem[0].items()}, *problem[1:]
    ours = differentiate(by_operator, problem, dtype, target.device)
    plain, exact = (differentiate(by_formula, problem, precision) for precision in (dtype, torch.float64))
    for name, truth in exact.items():
        allowed = 3 * largest(plain[name] - truth) + 4 * torch.finfo(dtype).eps * max(largest(truth), 1)
        assert largest(ours[name] - truth) <= allowed, name


@every_score
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_layer(target, score, kind):
    if target.is_emulated and kind != "pair":
        pytest.skip("the other kinds run the same GPU kernels")
    problem = make_layer(score, kind, 3, 5)
    exact = differentiate(by_formula, problem, torch.float64)
    assert_close(
        differentiate(by_operator, problem, torch.float64, target.device), exact, rtol=1e-10, atol=1e-10
    )
    assert_within_bound(problem, target)
    leaves = {name: t.to(target.device).requires_grad_() for name, t in problem[0].items()}
    with kernel_calls() as calls:
        out = by_operator(leaves, *problem[1:])
    assert calls["layer"] == 1
    with torch.no_grad():
        assert torch.equal(by_operator(leaves, *problem[1:]), out)


@pytest.mark.native
@every_score
@pytest.mark.parametrize(
    ("kind", "heads", "width", "nodes", "features"),
    [
        *(("full", 1, 1, 40, (1, 1)), ("full", 4, 16, 1100, (17, 16)), ("gated mean", 11, 31, 131, (37, 9))),
        *(("pair", 8, 32, 31, (300, 8)), ("block", 2, 160, 50, (20, 1)), ("applied", 8, 8, 301, (1, 37))),
    ],
)
def test_sizes_that_fill_no_tile(target, score, kind, heads, width, nodes, features):
    assert_within_bound(make_layer(score, kind, heads, width, nodes, 3 * nodes, features), target)


@every_score
def test_bfloat16(target, score):
    assert_within_bound(make_layer(score, "full", 2, 8), target, torch.bfloat16)


@pytest.mark.native
@every_score
@pytest.mark.parametrize("promotes", [False, True])
def test_autocast_changes_the_dtype_and_not_the_path(target, score, promotes):
    promotes = promotes and score != "dot"
    tensors, *rest = make_layer(score, "full", 2, 8, promotes=promotes)
    leaves = {name: t.to(target.device).requires_grad_() for name, t in tensors.items()}
    with torch.autocast(target.device, torch.bfloat16), kernel_calls() as calls:
        out = by_operator(leaves, *rest)
    assert out.dtype == (torch.float32 if promotes else torch.bfloat16)
    assert calls["layer"] == 1
    assert_close(out.float().cpu(), by_formula(tensors, *rest), rtol=2**-5, atol=2**-4)


@pytest.mark.native
@every_score
@pytest.mark.parametrize("form", ["list", "graph", "mask"])
def test_dropout_is_that_of_the_reference_also_in_second_derivatives(target, score, form):
    kind = "block" if form == "mask" else "full"
    tensors, edges, spec, num_dst = make_layer(
        score, kind, 2, 9, count=30, features=(5, 3 if form == "list" else 30), dropout=0.3, value_dropout=0.4
    )
    if target.device != "cpu":
        pytest.skip("a GPU draws other seeds than the reference on the CPU")
    mask = torch.zeros(num_dst, 23, dtype=torch.bool).index_put_(tuple(edges.flip(0)), torch.tensor(True))
    graph = {"list": edges, "graph": Graph.from_edge_index(edges, (23, num_dst)), "mask": mask}[form]

    def slope(leaves, *rest):
        out = by_operator(leaves, *rest)
        return out + torch.autograd.grad(out.square().sum(), leaves["x_src"], create_graph=True)[0].sum()

    for function in (by_operator, slope):
        ours = differentiate(function, (tensors, graph, spec, num_dst), torch.float64)
        with fastgat.use_backend("reference"):
            assert_close(ours, differentiate(function, (tensors, graph, spec, num_dst), torch.float64))


@pytest.mark.native
@every_score
def test_one_gradient_alone_and_any_form_of_the_graph_give_the_same_bits(target, score):
    tensors, edges, spec, num_dst = problem = make_layer(score, "pair", 2, 5)
    every = differentiate(by_operator, problem, torch.float32, target.device)
    for name in tensors:
        alone = differentiate(by_operator, problem, torch.float32, target.device, [name])
        assert torch.equal(alone[name], every[name]), name
    for graph in (edges.int(), edges.t().contiguous().t(), Graph.from_edge_index(edges, (23, num_dst))):
        again = differentiate(by_operator, (tensors, graph, spec, num_dst), torch.float32, target.device)
        assert_close(again, every, rtol=0, atol=0)


@pytest.mark.native
@every_score
def test_the_same_bits_at_any_thread_count(target, score):
    if target.backend != "cpu":
        pytest.skip("the steps' products are torch's")
    edges = hub_graph([2100], 1100).edge_index
    tensors, _, spec, num_dst = make_layer(score, "gated mean", 4, 16, 1100, edges.shape[1], (48, 5))
    threads, results = torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append(differentiate(by_operator, (tensors, edges, spec, num_dst), torch.float32))
    torch.set_num_threads(threads)
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.native
@every_score
def test_products_that_are_left_to_torchs_library(target, score, monkeypatch):
    monkeypatch.setattr(plan, "OWNS_LARGE_PRODUCTS", False)
    monkeypatch.setattr(plan, "_MIN_LIBRARY_PRODUCT", 1)
    monkeypatch.setattr(plan, "_decided", plan._decide)
    assert_within_bound(make_layer(score, "pair", 4, 9), target)


@pytest.mark.parametrize(("kind", "width"), [("pair", 4), ("gated mean", 11)])
def test_wide_edge_features_get_a_key_and_a_value_for_each_edge(target, kind, width):
    if target.is_emulated and kind != "pair":
        pytest.skip("the other kind runs the same GPU kernels")
    problem = make_layer("dot", kind, 2, width, count=30, features=(5, 40))
    assert plan.projects_on_edges(problem[2], 40, problem[3], 30 + 17)
    assert_within_bound(problem, target)
