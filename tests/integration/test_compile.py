"""torch.compile: Inductor for a few rich cases, and aot_eager, which traces the same graphs, for the rest."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastgat
from tests.integration.subjects import assert_same_as_eager, differentiate, make_inputs, make_subject, seeded
from tests.nn.helpers import EXACT, leaf, random_edges
from tests.problems import make_problem, random_graph

pytestmark = pytest.mark.usefixtures("fresh_compiler")

# No size equals a feature width or another size: the compiler would assume that it always does.
SIZES = (11, 17, 26)


def assert_one_compilation_serves_every_size(name, form, backend):
    subject = make_subject(name)
    compiled = torch.compile(subject, fullgraph=True, dynamic=True, backend=backend)
    for nodes in (*SIZES, SIZES[0]):
        inputs = make_inputs(form, nodes)
        for _ in range(2):  # the second call finds its graph in the cache
            assert_same_as_eager(compiled, subject, inputs)


@pytest.mark.parametrize(
    ("name", "form"),
    [("GraphAttention", "edge_index"), ("gatv2_attention", "adj")],
)
def test_inductor_compiles_once_for_every_size(name, form, fused_only):
    with torch._inductor.config.patch(fallback_random=True):  # draw the seeds as eager does
        assert_one_compilation_serves_every_size(name, form, "inductor")


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("gat_attention", "none"),
        ("GraphAttention", "dense_graph"),
        ("GraphAttentionV2", "graph"),
        ("GAT", "looped_graph"),
        ("pygat.GAT", "adj"),
        ("pygat.SpGAT", "graph"),
    ],
)
@pytest.mark.quick_on_oldest(where=lambda name: name in ("GraphAttentionV2", "pygat.GAT"))
def test_tracing_compiles_once_for_every_size(name, form, fused_only):
    assert_one_compilation_serves_every_size(name, form, "aot_eager")


def test_blocks_compile_once_for_every_size(fused_only):
    subject = make_subject("GAT")
    compiled = torch.compile(subject, fullgraph=True, dynamic=True, backend="aot_eager")
    for a, b, c in ((31, 17, 11), (44, 23, 13)):
        blocks = [fastgat.Graph.from_edge_index(random_edges(*n, 3 * n[0]), n) for n in ((a, b), (b, c))]
        assert_same_as_eager(compiled, subject, (leaf(a, 5), blocks, None))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_inductors_own_seeds_differ_between_calls_and_match_in_backward(checkpointed):
    graph = random_graph(count=200)
    src, dst = graph.edge_index

    def attend(value):
        return fastgat.gat_attention(value, None, None, graph, dropout=0.5, return_attention=True)

    @torch.compile(fullgraph=True)
    def twice(value):
        return [
            checkpoint(attend, value, use_reentrant=False) if checkpointed else attend(value) for _ in "ab"
        ]

    value, seen = leaf(11, 2, 3), []
    for _ in range(2):
        results = twice(value)
        plain = [
            torch.zeros_like(out).index_add(0, dst, a.detach()[..., None] * value[src]) for out, a in results
        ]
        outs, upstream = [out for out, _ in results], [torch.randn_like(out) for out in plain]
        assert_close(outs, plain, **EXACT)
        assert_close(*(torch.autograd.grad(o, value, upstream) for o in (outs, plain)), **EXACT)
        seen += [str((a == 0).tolist()) for _, a in results]
    assert len(set(seen)) == 4


def test_compiled_code_sees_an_edge_index_edited_in_place():
    subject, (x, edges, edge) = make_subject("GAT", 0.0), make_inputs("edge_index")
    compiled = torch.compile(subject, fullgraph=True, backend="aot_eager")
    with torch.inference_mode():
        before = compiled(x, edges, edge)
        edges.numpy()[:, 2:9] = 4
        assert not torch.allclose(compiled(x, edges, edge)[0], before[0])
        assert_close(compiled(x, edges, edge), subject(x, edges, edge), **EXACT)
        edges[0, 3] = 9
        with pytest.raises(IndexError, match="node id 9"):
            compiled(x, edges, edge)


def test_a_graph_held_by_the_module():
    subject, (x, graph, edge) = make_subject("gat_attention"), make_inputs("graph")
    subject.graph = graph
    compiled = torch.compile(
        lambda x, _, e: subject(x, subject.graph, e), fullgraph=True, backend="aot_eager"
    )
    assert_same_as_eager(compiled, subject, (x, graph, edge))
    subject.graph = other = make_inputs("graph")[1]
    assert_same_as_eager(compiled, subject, (x, other, edge))


@torch._dynamo.config.patch(error_on_recompile=False)
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_sparse_inputs_work_with_graph_breaks(layout):
    subject, (x, adj, _) = make_subject("GAT"), make_inputs("adj")
    compiled = torch.compile(subject, backend="eager")
    assert_same_as_eager(compiled, subject, (x, adj.to_sparse(layout=layout), None))
    assert_same_as_eager(compiled, subject, (x.detach().to_sparse(layout=layout), adj, None))


def test_a_graph_may_leave_compiled_code():
    build = torch.compile(fastgat.Graph.from_edge_index, fullgraph=True, backend="aot_eager")
    edges = make_inputs("edge_index")[1]
    ours, eager = (f(edges, 9, self_loops=True) for f in (build, fastgat.Graph.from_edge_index))
    assert_close((ours.edge_index, ours.edge_ids), (eager.edge_index, eager.edge_ids))
    assert_close(copy.deepcopy(ours).edge_ids, eager.edge_ids)


def test_autocast_inside_compiled_code(fused_only):
    subject, (x, graph, edge) = make_subject("GraphAttentionV2").float(), make_inputs("looped_graph")
    inputs = (x.detach().float().requires_grad_(), graph, edge.detach().float().requires_grad_())

    def run(*inputs):
        # With its cache of casts, eager code would add two gradients of x in bfloat16.
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            return subject(*inputs)

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    assert_close(differentiate(compiled, subject, inputs), differentiate(run, subject, inputs))


@torch._dynamo.config.patch(error_on_recompile=False)
@pytest.mark.quick_on_oldest
def test_compiled_code_follows_use_backend():
    problem, calls = make_problem(random_graph()), []

    def backend(module, _):
        calls.append("fastgat.attention" in module.code)
        return module

    compiled = torch.compile(lambda: problem()[0], fullgraph=True, backend=backend)
    fused = compiled()
    with fastgat.use_backend("reference"):
        assert_close(compiled(), fused)
    assert torch.equal(compiled(), fused) and calls == [True, False]


@pytest.mark.parametrize("transform", ["grad", "jvp", "vmap"])
@pytest.mark.quick_on_oldest(where=lambda transform: transform == "grad")
def test_transforms_inside_compiled_code(transform):
    subject, (x, graph, edge) = make_subject("gat_attention"), make_inputs("edge_index")

    def loss(x):
        return subject(x, graph, edge)[0].square().sum()

    run = {
        "grad": lambda x: torch.func.grad(loss)(x),
        "jvp": lambda x: torch.func.jvp(loss, (x,), (x.cos(),)),
        "vmap": lambda x: torch.func.vmap(loss, randomness="same")(torch.stack([x, 2 * x])),
    }[transform]
    with torch.no_grad():
        compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
        assert_close(seeded(compiled, x.detach()), seeded(run, x.detach()), **EXACT)
