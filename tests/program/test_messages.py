"""What a message may be made of. Each must equal the definition in float64, to the second derivative."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastgat
from fastgat import Graph, edge_softmax, edge_sum
from fastgat.bench.formulas import FORMULAS, TUNED
from tests.program.helpers import by_definition, check, randn, random_graph


@pytest.mark.parametrize("name", FORMULAS)
def test_the_published_formulas(name):
    graph, formula = random_graph(), FORMULAS[name]
    check(formula.message, graph, **formula.inputs(11, graph.num_edges, dtype=torch.float64))


@pytest.mark.parametrize("name", TUNED)
def test_a_tuned_score_runs_on_its_kernels(name):
    graph, formula = random_graph(), TUNED[name]
    with torch.profiler.profile() as profile:
        check(formula.message, graph, order=1, **formula.inputs(11, graph.num_edges, dtype=torch.float64))
    names = {event.name for event in profile.events()}
    assert "FusedAttention" in names and "FusedProgram" not in names


def test_a_weighted_mean_runs_on_aggregate():
    with torch.profiler.profile() as profile:
        check(
            lambda x_j, w_ij: x_j * w_ij,
            random_graph(),
            reduce="mean",
            order=1,
            x=randn(11, 6),
            w=randn(47, 1),
        )
    names = {event.name for event in profile.events()}
    assert "FusedAggregate" in names and "FusedProgram" not in names


def pointwise(e_ij, f_ij):
    x, y, size, unit = e_ij, f_ij, e_ij.abs() + 0.25, e_ij.tanh() * 0.9
    return (
        *(x.exp(), x.expm1(), x.exp2(), size.log(), size.log1p(), size.log2(), size.log10(), size.sqrt()),
        *(
            size.rsqrt(),
            size.reciprocal(),
            x**2,
            x**3,
            size**-2,
            size**1.7,
            size**y,
            2**x,
            x.square(),
            -x,
            1 - x,
        ),
        *(x.sin(), x.cos(), unit.tan(), x.atan(), unit.asin(), unit.acos(), x.sinh(), x.cosh(), unit.atanh()),
        *(x.asinh(), torch.xlogy(x, size), torch.xlogy(2, size), torch.xlogy(x, 3)),
        *(
            torch.atan2(x, y),
            torch.hypot(x, y),
            x.erf(),
            x.erfc(),
            x.sinc(),
            torch.logaddexp(x, y),
            x.sigmoid(),
        ),
        *(
            x.relu(),
            F.relu6(4 * x),
            F.leaky_relu(x, 0.3),
            F.elu(x, 0.7),
            F.selu(x),
            F.celu(x, 0.5),
            F.gelu(x),
        ),
        *(
            F.gelu(x, approximate="tanh"),
            F.silu(x),
            F.mish(x),
            F.softplus(x, 2, 3),
            F.logsigmoid(x),
            F.softsign(x),
        ),
        *(F.hardtanh(x), F.hardswish(3 * x), F.softshrink(x), F.hardshrink(x), F.threshold(x, 0.1, 2.0)),
        *(
            x.clamp(-0.5, 0.5),
            x.clamp(max=0.2),
            x.clamp(min=y),
            torch.maximum(x, y),
            torch.min(x, y),
            x.sign() * y,
        ),
        *(x.floor() * y, x.ceil() * y, x.round() * y, x.trunc() * y, x % 0.75, x.fmod(0.75), x.lerp(y, 0.3)),
        *(
            torch.addcmul(x, x, y, value=2),
            torch.sub(x, y, alpha=3),
            x.detach() * x,
            x.nan_to_num(),
            unit.abs().logit(0.1),
        ),
        *(
            torch.where((x > 0) & (y <= 0) | ~(x < 1), x, y),
            x.masked_fill(y >= 0.5, 2),
            (x != y) * y,
            x.long() * y,
        ),
    )


def test_pointwise_functions():
    check(pointwise, random_graph(), reduce=None, e=randn(47, 3), f=randn(47, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_asinh_and_xlogy_hold_at_the_ends_of_their_ranges(dtype):
    def message(x_ij, y_ij):
        return x_ij.asinh(), torch.xlogy(x_ij, y_ij)

    points = torch.tensor([0, 1e-30, 1e-4, 2, 1e9, 1e30, torch.inf, torch.nan], dtype=dtype)
    x, y = torch.cartesian_prod(*[torch.cat([points, -points])] * 2).T.contiguous()
    graph = Graph.from_edge_index(torch.zeros(2, len(x), dtype=torch.long), 1)
    found = fastgat.propagate(message, graph, reduce=None, x=x.requires_grad_(), y=y)
    torch.testing.assert_close(found, message(x, y), rtol=1e-6, atol=0, equal_nan=True)
    (slope,), is_finite = torch.autograd.grad(found[0].sum(), x), x.isfinite()
    torch.testing.assert_close(slope[is_finite], 1 / x[is_finite].hypot(x.new_ones(())), rtol=1e-6, atol=0)


def elementary(e_ij):
    x = e_ij
    return (
        x.exp(),
        x.expm1(),
        x.log(),
        x.log1p(),
        x.sqrt(),
        x.sigmoid(),
        x.tanh(),
        x.erf(),
        x.sin(),
        x.cos(),
        x.relu(),
        x.round(),
        x.floor(),
    )


def test_float32_functions_keep_a_few_units_in_the_last_place_over_their_range():
    sizes = torch.cat(
        [
            torch.logspace(-30, 30, 999),
            torch.linspace(0, 12, 2001),
            torch.tensor([88.5, 89, torch.inf, torch.nan]),
        ]
    )
    x = torch.cat([sizes, -sizes]).view(-1, 8)
    graph = Graph.from_edge_index(torch.zeros(2, len(x), dtype=torch.long), 1)
    results = fastgat.propagate(elementary, graph, reduce=None, e=x)
    for k, (actual, exact) in enumerate(zip(results, elementary(x.double()), strict=True)):
        # An exponential's error grows with its argument, as that of the argument's own rounding does.
        units = 4 + x.abs().nan_to_num(0, 0) * (k in (0, 1, 5)) / 4
        limit = units * 2**-23 * exact.abs() + (1e-9 if k in (8, 9) else 1e-37)
        is_same = (actual == exact.float()) | (actual.isnan() & exact.isnan())
        assert (is_same | ((actual - exact).abs() <= limit)).all(), k


def moves(x_i, x_j, e_ij):
    joined, heads = torch.cat([x_i, x_j * e_ij, e_ij[:, :4]], 1), (x_i * e_ij).view(-1, 3, 4)
    first, second = (x_j - e_ij).chunk(2, -1)
    edited = x_j * e_ij
    edited[edited < 0] = 0.5
    return (
        *(
            joined,
            joined[:, 5:20],
            joined.view(-1, 7, 4).sum(1),
            first * second,
            e_ij[:, 2],
            heads[:, 1:, ::2],
        ),
        *(
            heads.transpose(1, 2),
            heads.reshape(-1, 4, 3).sum(-1),
            heads.flip(2),
            heads.roll(1, 1),
            F.pad(heads, (1, 2)),
        ),
        *(
            torch.stack([x_i, e_ij], -1),
            e_ij.repeat(1, 2),
            x_j[:, :8].reshape(-1, 2, 4) * heads[:, :1],
            F.glu(heads),
        ),
        *(
            heads.unsqueeze(-1) * heads.unsqueeze(-2),
            heads @ heads.transpose(1, 2),
            e_ij[:, :1].expand(-1, 5),
        ),
        *(torch.linalg.cross(x_i[:, :3], e_ij[:, 3:6]), edited, heads[:, :2, [3, 0, 0]]),
    )


def reductions(x_i, x_j, e_ij):
    x = (x_i - x_j * e_ij).view(-1, 3, 4)
    return (
        *(
            x.sum((1, 2)),
            x.mean(1, keepdim=True),
            x.amax(-1),
            x.min(1)[0],
            x.logsumexp(-1),
            x.var(-1),
            x.std(1),
        ),
        *(
            x.norm(dim=-1),
            x.norm(p=1, dim=1),
            x.norm(p=3, dim=1),
            F.normalize(x, dim=-1),
            x.softmax(-1),
            x.log_softmax(1),
        ),
        *(
            F.cosine_similarity(x_i, x_j + e_ij),
            F.layer_norm(x, (4,)),
            F.pairwise_distance(x_i, e_ij),
            (x > 0).sum(-1) * x[..., 0],
            x_j.softmax(-1) * e_ij,
        ),
    )


@pytest.mark.parametrize("message", [moves, reductions])
def test_work_on_the_trailing_axes(message):
    check(message, random_graph(), x=randn(11, 12), e=randn(47, 12))


def test_products_with_shared_matrices():
    def message(x_i, x_j, w, heads, v):
        x = (x_i * x_j).view(-1, 2, 5)
        return (
            x @ w,
            torch.einsum("ehd,hdf->ehf", x, heads.tanh()),
            x @ v,
            w.t() @ x.transpose(1, 2),
            (x_i - x_j)[:, :3] @ w[:3],
        )

    check(message, random_graph(), x=randn(11, 10), w=randn(5, 19), heads=randn(2, 5, 3), v=randn(5))


def test_modules_get_gradients():
    norm = nn.BatchNorm1d(7).eval()
    norm.running_var.uniform_(1, 2)
    net = nn.Sequential(
        nn.Linear(13, 7), norm, nn.ReLU(inplace=True), nn.LayerNorm(7), nn.PReLU(), nn.Linear(7, 1)
    ).double()
    kinds = nn.Embedding(4, 5, padding_idx=1).double()

    def message(x_i, x_j, e_ij, kind_ij, table):
        return edge_softmax(net(torch.cat([x_i, x_j, e_ij], -1))) * (x_j + table(kind_ij))

    learned = [*net.parameters(), kinds.weight]
    tensors = {"x": randn(11, 5), "e": randn(47, 3), "table": kinds}
    check(message, random_graph(), learned=learned, kind=torch.randint(4, (47,)), **tensors)
    with pytest.raises(IndexError, match="index 4 is outside a table of 4 rows"):
        fastgat.propagate(message, random_graph(), kind=torch.full((47,), 4), **tensors)


def test_a_distance_of_zero_has_a_gradient_of_zero():
    graph = Graph.from_edge_index(random_graph().edge_index, 11, self_loops=True)

    def message(p_i, p_j):
        return (
            -((p_i - p_j).norm(dim=-1, keepdim=True) - torch.linspace(0, 2, 5, dtype=p_i.dtype)).square()
        ).exp()

    check(message, graph, order=1, p=randn(11, 3))


def test_each_reduction_on_a_bipartite_graph_to_the_third_derivative():
    def message(x_i, x_j, e_ij):
        own = (x_i * x_j + e_ij).tanh()
        centred = own - edge_sum(own) / edge_sum(torch.ones_like(own))
        return centred * x_j, own, own, x_j, edge_softmax(own * edge_softmax(own)), x_i.square().log(), x_j

    reduce = "sum", "mean", "max", "min", None, "sum", None
    check(message, random_graph(7, 13), reduce=reduce, order=3, x=(randn(7, 5), randn(13, 5)), e=randn(47, 1))


def test_integers_are_compared_exactly():
    def message(id_i, id_j, x_j, on_ij):
        return torch.where((id_i == id_j)[:, None] | on_ij, x_j, -x_j.sin())

    ids, on = 2**40 + torch.randint(2, (11,)), torch.rand(47, 4) < 0.2
    graph, x = random_graph(), torch.randn(11, 4)
    torch.testing.assert_close(
        fastgat.propagate(message, graph, id=ids, x=x, on=on),
        by_definition(message, graph, id=ids, x=x, on=on),
    )


def test_dropout_draws_once_for_all_its_uses_and_for_backward():
    def message(e_ij):
        dropped = F.dropout(e_ij, 0.25)
        return dropped, dropped[:, 3:5], F.dropout(e_ij, 0.25), dropped

    graph, e = random_graph(num_edges=500), randn(500, 9)
    rows, part, other, sums = fastgat.propagate(message, graph, reduce=(None, None, None, "sum"), e=e)
    is_kept = rows != 0
    assert 0.72 < is_kept.double().mean() < 0.78 and 0.58 < (is_kept == (other != 0)).double().mean() < 0.67
    torch.testing.assert_close(rows, e * is_kept / 0.75)
    torch.testing.assert_close(part, rows[:, 3:5])
    torch.testing.assert_close(torch.autograd.grad(sums.sum(), e)[0], is_kept.double() / 0.75)


_UNARY = (
    "{}.tanh()",
    "{}.sigmoid()",
    "F.gelu({})",
    "F.leaky_relu({}, 0.2)",
    "{}.sin()",
    "edge_softmax({})",
    "edge_sum({}) * 0.3",
    "{}.sum(-1, keepdim=True)",
    "{}.mean(1, keepdim=True)",
    "{}.flip(-1)",
    "({} + zero) @ w",
    "{}.softmax(1)",
    "{}[:, :1]",
    "{}.clamp(-1, 1)",
)
_BINARY = (
    "{} + {}",
    "{} - {}",
    "{} * {}",
    "{} * {}",
    "{} / (1 + {}.square())",
    "torch.where({0} > 0.01, {0}, {1})",
    "torch.cat([({} + zero)[..., :1], ({} + zero)[..., 1:]], -1)",
)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed):
    draw, names, lines = random.Random(seed), ["x_i", "x_j", "y_j", "e_ij", "s_i"], []
    for k in range(10):
        form = draw.choice(draw.choice([_UNARY, _BINARY]))
        lines.append(f"v{k} = {form.format(draw.choice(names[-3:]), draw.choice(names))}")
        names.append(f"v{k}")
    scope = {"torch": torch, "F": F, "edge_softmax": edge_softmax, "edge_sum": edge_sum, "__name__": __name__}
    source = "\n    ".join(
        ["def message(x_i, x_j, y_j, e_ij, s_i, w, zero):", *lines, "return v9 * v8, v7 + v6"]
    )
    exec(source, scope)
    heads, width = draw.choice([(2, 3), (3, 4), (2, 8)])
    shapes = {
        "x": (11, heads, width),
        "y": (11, 1, width),
        "e": (47, heads, width),
        "s": (11, heads, 1),
        "w": (width, width),
    }
    reduce = draw.choice(["sum", "mean"]), draw.choice(["sum", None])
    print(source)
    tensors = {name: randn(*shape) for name, shape in shapes.items()}
    check(scope["message"], random_graph(), reduce=reduce, zero=torch.zeros(heads, width).double(), **tensors)
