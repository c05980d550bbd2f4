import sys

import numpy as np
import pytest
import torch

from fastgat.bench import machine
from fastgat.bench.case import Case
from fastgat.bench.cell import Contest
from fastgat.bench.contenders import CONTENDERS
from fastgat.bench.contenders.base import Layer, Skipped
from fastgat.bench.scores import SCORES
from fastgat.bench.workloads import make_workload
from fastgat.graph import cache
from tests.probes import kernel_calls

PACKAGES = {"pyg": "torch_geometric", "pyg-compiled": "torch_geometric", "dgl": "dgl"}


def enter(name, **parameters):
    try:
        return Contest(Case(heads=3, dim=5, **parameters)).enter(name)
    except Skipped as reason:
        if str(reason) == f"{PACKAGES.get(name)} is not installed":
            pytest.skip(str(reason))
        raise


def once(name, **parameters):
    return make_workload(Case(heads=3, dim=5, **parameters)).step(CONTENDERS[name]).once()


@pytest.mark.parametrize("edge_terms", [False, True])
@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("workload", ["operator", "forward", "layer", "cold"])
@pytest.mark.parametrize("name", ["pyg", "dgl"])
def test_peers_compute_what_fastgat_does(graph_file, name, workload, score, edge_terms):
    parameters = {"path": graph_file, "workload": workload, "score": score, "edge_terms": edge_terms}
    if name == "dgl" and edge_terms and workload in ("layer", "cold"):
        with pytest.raises(Skipped, match="no edge features"):
            enter(name, **parameters)
    else:
        assert enter(name, dtype="float64", **parameters)[1] < 1e-12


def test_pyg_agrees_from_projected_features(graph_file):
    assert enter("pyg", path=graph_file, workload="projected", dtype="float64")[1] < 1e-12


@pytest.mark.parametrize("score", ["gat", "gatv2"])
@pytest.mark.parametrize(
    ("name", "workload", "edge_terms"),
    [
        *(("pyg", workload, terms) for workload in ("layer", "cold", "batches") for terms in (False, True)),
        *(("dgl", workload, False) for workload in ("layer", "cold")),
    ],
)
def test_drop_ins_are_measured_against_the_stock_layers(collection_file, name, workload, edge_terms, score):
    parameters = {"workload": workload, "score": score, "edge_terms": edge_terms, "dtype": "float64"}
    called = set()
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda m, _: called.add(type(m).__module__)
    ):
        step, _ = enter("fastgat", path=collection_file, drop_in=name, **parameters)
    assert any(module.startswith(f"fastgat.compat.{name}") for module in called)
    with kernel_calls() as calls:
        step.once()
    assert calls.sums == 1
    stock, error = enter(name, path=collection_file, drop_in=name, **parameters)
    with kernel_calls() as calls:
        stock.once()
    assert error < 1e-12 and calls.sums == 0


def test_the_transformer_layers_agree_on_batches(collection_file):
    parameters = {"workload": "batches", "score": "dot", "edge_terms": True, "dtype": "float64"}
    assert enter("pyg", path=collection_file, **parameters)[1] < 1e-12


def test_each_batch_is_new_and_has_32_graphs(collection_file, monkeypatch):
    seen = []
    spy = Layer(
        lambda x, edge_index, _: seen.append((len(x), edge_index)) or x[:, :1] * 1, [], lambda *edges: edges
    )
    monkeypatch.setattr(CONTENDERS["fastgat"], "layer", lambda case, weights: spy)
    step = make_workload(Case(path=collection_file, workload="batches", heads=1, dim=1)).step(
        CONTENDERS["fastgat"]
    )
    for _ in range(10):
        step.once()
    assert {nodes - edges.shape[1] for nodes, edges in seen} == {32}  # a path has one node more than edges
    assert len({str(edges.tolist()) for _, edges in seen}) == 10


@pytest.mark.parametrize("workload", ["layer", "cold", "train"])
@pytest.mark.parametrize("name", ["dense", "dense-pairwise"])
def test_plain_layers_compute_what_fastgat_does(graph_file, name, workload):
    assert enter(name, path=graph_file, workload=workload, dtype="float64")[1] < 1e-12


@pytest.mark.parametrize("edge_terms", [False, True])
@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("workload", ["operator", "cold"])
def test_pyg_compiles_into_one_graph(graph_file, monkeypatch, workload, score, edge_terms):
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, **options: compile(f, backend=backend, **options))
    step, error = enter(
        "pyg-compiled", path=graph_file, workload=workload, score=score, edge_terms=edge_terms
    )
    step.once()
    assert error < 1e-5
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("name", "workload"),
    [
        *((name, workload) for name in ("fastgat", "pyg", "dgl") for workload in ("operator", "layer")),
        ("dense", "layer"),
    ],
)
@pytest.mark.parametrize(("score", "edge_terms"), [("gat", False), ("gat", True), ("dot", True)])
def test_dropout_reaches_the_timed_step(graph_file, name, workload, score, edge_terms):
    score = "gat" if name == "dense" else score
    edge_terms = edge_terms and workload == "operator"
    step, _ = enter(name, path=graph_file, workload=workload, score=score, dropout=0.5, edge_terms=edge_terms)
    assert not torch.equal(step.once()["output"], step.once()["output"])


def test_the_dropout_yardstick_is_the_same_case_without_dropout(graph_file):
    without = once("no-dropout", path=graph_file, dropout=0.6)
    torch.testing.assert_close(without, once("fastgat", path=graph_file), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_are_timed_in_their_dtype_and_checked_against_single_precision(graph_file, dtype):
    step, error = enter("fastgat", path=graph_file, dtype=dtype)
    assert {result.dtype for result in step.once().values()} == {getattr(torch, dtype)}
    assert error > 0


def test_the_operator_returns_every_gradient(graph_file):
    names = ["value", "score_src", "score_dst", "edge_bias", "edge_weight"]
    results = once("fastgat", path=graph_file, edge_terms=True)
    assert list(results) == ["output", *(f"gradient of {name}" for name in names)]
    assert all(result.abs().sum() > 0 for result in results.values())


def test_forward_alone_records_no_graph(graph_file):
    (output,) = once("fastgat", path=graph_file, workload="forward").values()
    assert not output.requires_grad


def test_the_floor_sums_each_targets_sources_and_itself(graph_file):
    workload = make_workload(Case(path=graph_file, workload="forward", heads=3, dim=5))
    src, dst = np.load(graph_file)["edge_index"]
    adj = torch.eye(41)
    adj[dst, src] = 1
    output = workload.step(CONTENDERS["floor"]).once()["output"]
    torch.testing.assert_close(output, adj @ workload.tensors["value"].flatten(1))


@pytest.mark.parametrize(("workload", "builds"), [("layer", 0), ("cold", 100)])
def test_only_the_cold_layer_misses_the_graph_cache(tmp_path, monkeypatch, workload, builds):
    monkeypatch.setattr("fastgat.backends.plan.MAX_UNSORTED_EDGES", 0)
    # Fewer nodes than the cache has entries, so renumbering alone would come round to a cached graph.
    np.savez(tmp_path / "path.npz", edge_index=np.array([[0, 1, 2], [1, 2, 3]]), num_nodes=4)
    step, _ = enter("fastgat", path=str(tmp_path / "path.npz"), workload=workload)
    built, entry = [], cache._Entry
    monkeypatch.setattr(cache, "_Entry", lambda *fields: built.append(fields) or entry(*fields))
    for _ in range(100):
        step.once()
    assert len(built) == builds


def test_the_training_step_updates_the_model(graph_file):
    step, _ = enter("fastgat", path=graph_file, workload="train")
    assert not torch.equal(step.once()["output"], step.once()["output"])


def test_a_layer_that_would_not_fit_is_skipped(graph_file, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda device: 300_000)
    enter("dense", path=graph_file, workload="layer")
    with pytest.raises(Skipped, match="would need about"):
        enter("dense-pairwise", path=graph_file, workload="layer")


def test_the_plain_layer_is_skipped_on_parallel_edges(tmp_path):
    np.savez(tmp_path / "twice.npz", edge_index=np.array([[1, 1, 2], [0, 0, 0]]), num_nodes=3)
    with pytest.raises(Skipped, match="parallel edges"):
        enter("dense", path=str(tmp_path / "twice.npz"), workload="layer")


def test_the_graphbolt_stub_does_not_outlive_the_import(graph_file):
    before = sys.modules.get("dgl.graphbolt")
    enter("dgl", path=graph_file)
    assert sys.modules.get("dgl.graphbolt") is before


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"workload": "backward"}, "workload must be one of"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"heads": 0}, "heads must be at least 1"),
        ({"dropout": float("nan")}, "dropout must be"),
        ({"device": "gpu"}, "device must be"),
        ({"device": "cuda:99"}, "not available"),
        ({"workload": "train", "score": "gatv2"}, "only GAT's score"),
        ({"workload": "layer", "score": "dot", "drop_in": "dgl"}, "with the scores gat and gatv2"),
        ({"workload": "projected", "score": "gatv2"}, "is for GAT"),
        ({"workload": "batches"}, "needs a collection of graphs"),
        ({"workload": "layer", "drop_in": "jraph"}, "drop_in must be one of"),
        ({"workload": "operator", "drop_in": "pyg"}, "no operator workload"),
        ({"workload": "batches", "drop_in": "dgl"}, "without batches"),
        ({"heads": 10**9, "dim": 10**9}, "heads × dim .* would need"),
    ],
)
def test_a_bad_case_names_its_cause(graph_file, parameters, message):
    with pytest.raises(ValueError, match=message):
        make_workload(Case(path=graph_file, **parameters))
