"""What holds for every sampler: seeds, threads, processes, devices, and bad input."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from fastgat import Graph, NeighborLoader, k_hop, random_walks, sample_neighbors, walk_diffusion
from fastgat.sampling import checks, tables
from tests.sampling.exact import contents, random_graph

RANDOM = {
    "sample_neighbors": lambda graph, **options: sample_neighbors(graph, 4, **options),
    "NeighborLoader": lambda graph, **options: list(NeighborLoader(graph, [4, 3], shuffle=True, **options)),
    "random_walks": lambda graph, **options: random_walks(graph, 40, p=0.5, q=8, **options),
    "walk_diffusion": lambda graph, **options: walk_diffusion(graph, 3, 4, **options),
}
SAMPLERS = {**RANDOM, "k_hop": lambda graph: k_hop(graph, 2, max_neighbors=12)}


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def seeded(seed, name, graph, **options):
    torch.manual_seed(seed)
    return contents(SAMPLERS[name](graph, **options))


@pytest.mark.parametrize(
    ("name", "weighted"), [(name, name in RANDOM and w) for name in SAMPLERS for w in (0, 1)]
)
def test_a_seed_gives_one_result_at_any_thread_count(set_threads, name, weighted):
    edge_index, results = random_graph(1200, 9000).edge_index, []
    options = {"weight": torch.rand(9000)} if weighted else {}
    for threads in (1, 3):
        set_threads(threads)
        graph = Graph.from_edge_index(edge_index, 1200)
        results.append(seeded(1, name, graph, **options))
    assert results[0] == results[1] == seeded(1, name, graph, **options)
    assert (seeded(2, name, graph, **options) != results[0]) == (name in RANDOM)


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_samplers_run_in_a_worker_forked_after_threads_did(set_threads):
    def everything(_=None):
        set_threads(2)
        return [seeded(1, name, graph) for name in SAMPLERS]

    graph = random_graph(1200, 9000)
    expected = everything()
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 120}
    assert list(DataLoader([0], collate_fn=everything, **options)) == [expected]


def test_python_threads_share_a_graph():
    graph, weights = random_graph(300, 3000), torch.rand(2, 3000)

    def run(i):
        return contents(NeighborLoader(graph, [3, 3], weight=weights[i % 2], seed=0))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(8))) == [run(0), run(1)] * 4


@pytest.mark.parametrize("name", SAMPLERS)
def test_results_follow_the_graphs_device_and_not_the_default(monkeypatch, name):
    graph, moves, move = random_graph(30, 90), [], Graph.to
    expected = seeded(1, name, graph)
    with torch.device("meta"):
        assert seeded(1, name, Graph(*vars(graph).values())) == expected

    # A graph that claims another device, so that the way back runs without a GPU.
    monkeypatch.setattr(Graph, "device", torch.device("xpu"))
    monkeypatch.setattr(Graph, "to", lambda self, device, **_: moves.append(device) or move(self, "cpu"))
    monkeypatch.setattr(torch.Tensor, "to", lambda self, device, **_: moves.append(device) or self)
    SAMPLERS[name](graph)
    assert moves.count(graph.device) == {"sample_neighbors": 1, "NeighborLoader": 4, "random_walks": 1}.get(
        name, 2
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", SAMPLERS)
def test_a_graph_on_a_gpu_gives_the_same_result_there(name):
    graph = random_graph(30, 90)
    leaves = torch.utils._pytree.tree_leaves(SAMPLERS[name](graph.to("cuda")))
    assert all(leaf.is_cuda for leaf in leaves)
    assert seeded(1, name, graph.to("cuda")) == seeded(1, name, graph)


def test_preparation_is_kept_until_the_graph_goes():
    graph = random_graph(30, 90)
    table = tables.table_of(graph, incoming=False, merged=True)
    assert tables.table_of(graph, incoming=False, merged=True) is table
    neighbor = weakref.ref(table.neighbor)
    del graph, table
    gc.collect()
    assert neighbor() is None


@pytest.mark.parametrize("num_nodes", [0, 1, 3])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_graph_without_usable_edges_gives_none(weighted, num_nodes):
    num_edges = 2 if weighted and num_nodes else 0
    graph = Graph.from_edge_index(torch.zeros(2, num_edges).long(), num_nodes)
    options = {"weight": torch.zeros(num_edges)} if weighted else {}
    graphs = [k_hop(graph, 2)[0], sample_neighbors(graph, 2, replace=True, **options)]
    graphs += [
        walk_diffusion(graph, 2, 2, q=2, **options)[0],
        *NeighborLoader(graph, [2], **options).sample(None)[2],
    ]
    assert all((g.num_src, g.num_dst, g.num_edges) == (num_nodes, num_nodes, 0) for g in graphs)
    assert random_walks(graph, 1, q=2, **options).tolist() == [[node, -1] for node in range(num_nodes)]


@pytest.mark.parametrize("name", SAMPLERS)
def test_unsuitable_graphs_are_refused(monkeypatch, name):
    graph = random_graph(5, 9)
    with pytest.raises(TypeError, match="graph must be a Graph"):
        SAMPLERS[name](graph.edge_index)
    with pytest.raises(ValueError, match="meta device"):
        SAMPLERS[name](graph.to("meta"))
    if name != "sample_neighbors":
        with pytest.raises(ValueError, match=f"{name} .* bipartite.* 5 sources and 7 targets"):
            SAMPLERS[name](Graph.from_edge_index(graph.edge_index, (5, 7)))
    monkeypatch.setattr(checks, "cpu_module", None)
    with pytest.raises(RuntimeError, match="compiled CPU module"):
        SAMPLERS[name](graph)
    monkeypatch.setattr(Graph, "batch_shape", torch.Size([2]))
    with pytest.raises(ValueError, match=r"batch_shape \[2\]"):
        SAMPLERS[name](graph)


@pytest.mark.parametrize("name", RANDOM)
def test_bad_weights_are_refused(name):
    graph = random_graph(5, 9)
    for value in (-1e-9, torch.nan, torch.inf):
        with pytest.raises(ValueError, match="weight must be finite and not negative, but edge 6"):
            RANDOM[name](graph, weight=torch.ones(9).index_fill(0, torch.tensor(6), value))
    for weight in (torch.ones(8), torch.ones(9, 1), torch.ones(5, 5), 2.0):
        with pytest.raises(ValueError, match=r"weight .* shape \[9\]"):
            RANDOM[name](graph, weight=weight)
    for weight in ("weight", torch.ones(9).cfloat(), torch.ones(9).to_sparse(), torch.ones(9).to("meta")):
        with pytest.raises(TypeError, match="weight must be"):
            RANDOM[name](graph, weight=weight)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda g: sample_neighbors(g, -2), ValueError, "fanout must be at least -1"),
        (lambda g: sample_neighbors(g, 2.0), TypeError, "fanout must be an integer"),
        (lambda g: sample_neighbors(g, True), TypeError, "fanout must be an integer"),
        (lambda g: sample_neighbors(g, 10**30, replace=True), ValueError, "lower fanout"),
        (lambda g: k_hop(g, 0), ValueError, "k must be at least 1"),
        (lambda g: k_hop(g, 2, max_neighbors=0), ValueError, "max_neighbors must be at least 1"),
        (lambda g: random_walks(g, -1), ValueError, "length must be at least 0"),
        (lambda g: random_walks(g, 10**30), ValueError, "length must be at most"),
        (lambda g: random_walks(g, 10**9, [0] * 10**5), ValueError, "lower length, or pass fewer starts"),
        (lambda g: random_walks(g, 2, [0, 5]), IndexError, r"starts\[1\] is node id 5"),
        (lambda g: random_walks(g, 2, [-1]), IndexError, r"starts\[0\] is node id -1"),
        (lambda g: random_walks(g, 2, [2**32]), IndexError, r"starts\[0\]"),
        (lambda g: random_walks(g, 2, [0.5]), TypeError, "starts must hold integer ids"),
        (lambda g: random_walks(g, 2, [[0]]), ValueError, "starts must have one dimension"),
        (lambda g: random_walks(g, 2, p=0), ValueError, "p must be positive"),
        (lambda g: random_walks(g, 2, q=torch.nan), ValueError, "q must be finite"),
        (lambda g: random_walks(g, 2, q=1e-320), ValueError, "q must be positive, from"),
        (lambda g: walk_diffusion(g, 0, 1), ValueError, "length must be at least 1"),
        (lambda g: walk_diffusion(g, 1, 0), ValueError, "walks_per_node must be at least 1"),
        (lambda g: walk_diffusion(g, 1, 1, top_k=0), ValueError, "top_k must be at least 1"),
        (lambda g: NeighborLoader(g, 5), TypeError, "fanouts must be a list"),
        (lambda g: NeighborLoader(g, []), ValueError, "fanouts .* empty"),
        (lambda g: NeighborLoader(g, [2, -3]), ValueError, r"fanouts\[1\]"),
        (lambda g: NeighborLoader(g, [2], [True]), ValueError, "nodes is a mask of 1 entries"),
        (lambda g: NeighborLoader(g, [2]).sample([9]), IndexError, r"nodes\[0\]"),
        (lambda g: NeighborLoader(g, [2], batch_size=0), ValueError, "batch_size"),
        (lambda g: NeighborLoader(g, [2], num_workers=-1), ValueError, "num_workers"),
        (lambda g: NeighborLoader(g, [2], world_size=2), ValueError, "give rank"),
        (lambda g: NeighborLoader(g, [2], rank=2, world_size=2), ValueError, "rank must be below"),
        (lambda g: NeighborLoader(g, [2]).set_epoch(-1), ValueError, "epoch"),
        (lambda g: list(NeighborLoader(g, [2**31], replace=True)), ValueError, "lower fanouts or batch_size"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(random_graph(5, 9))
