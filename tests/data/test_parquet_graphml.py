import gzip

import pytest

from fastgat import load_graph

pandas, networkx = pytest.importorskip("pandas"), pytest.importorskip("networkx")


def test_parquet_reads_as_its_csv_does(tmp_path):
    pytest.importorskip("pyarrow")
    edges = pandas.DataFrame({"dst": [9, 2], "src": [5, 9], "weight": [0.5, 2]}).astype({"src": "int32"})
    columns = {
        "age": pandas.array([30, None, 50], "Int64"),
        "city": pandas.Categorical(["Oslo", None, "Rome"]),
        "member": [True, False, None],
        "label": [1.0, None, 0.0],
    }
    nodes = pandas.DataFrame(columns, pandas.Index([9, 5, 2], name="id"))
    edges.to_parquet(tmp_path / "e.parquet"), nodes.to_parquet(tmp_path / "n.parquet")
    edges.to_csv(tmp_path / "e.csv"), nodes.to_csv(tmp_path / "n.csv")
    for ending in ".parquet", ".csv":
        data = load_graph(tmp_path / f"e{ending}", nodes=tmp_path / f"n{ending}")
        assert (data.graph.edge_index.tolist(), data.edge_weight.tolist()) == ([[1, 0], [0, 2]], [0.5, 2])
        assert data.x.nan_to_num(-1).tolist() == [[30, 0, 1], [-1, -1, 0], [50, 1, -1]]
        assert (data.y.tolist(), data.categories) == ([1, -1, 0], {"city": ("Oslo", "Rome")})
    edges.assign(dst=[9, None]).to_parquet(tmp_path / "e.parquet")
    with pytest.raises(ValueError, match=r"e\.parquet, row 2: an id is missing"):
        load_graph(tmp_path / "e.parquet")


@pytest.mark.parametrize("kind", ["Graph", "DiGraph", "MultiDiGraph"])
def test_graphml_has_its_directions_weights_and_attributes(tmp_path, kind):
    graph = getattr(networkx, kind)()
    graph.add_node("b", age=30, club="x", x=0.5, y=1.5)
    graph.add_node("a", club="y", x=2.5, y=0.5)
    graph.add_node("alone", age=50, x=1.5, y=2.5)
    graph.add_edges_from([("b", "a", {"weight": 2.5}), ("a", "a")])
    networkx.write_graphml(graph, tmp_path / "toy.graphml.gz")
    data = load_graph(tmp_path / "toy.graphml.gz", label="club")
    edges = {
        (*ends, w)
        for ends, w in zip(data.graph.edge_index.T.tolist(), data.edge_weight.tolist(), strict=True)
    }
    assert edges == {(0, 1, 2.5), (1, 1, 1)} | ({(1, 0, 2.5)} if kind == "Graph" else set())
    assert (data.name, data.node_ids.tolist(), data.y.tolist()) == ("toy", ["b", "a", "alone"], [0, 1, -1])
    assert data.x.nan_to_num(-1).tolist() == [[30], [-1], [50]]


def test_graphml_without_attributes_takes_a_table(tmp_path):
    networkx.write_graphml(networkx.path_graph([5, 9], networkx.DiGraph), path := tmp_path / "toy.graphml")
    assert (load_graph(path).x, load_graph(path).node_ids.tolist()) == (None, [5, 9])
    (tmp_path / "n.csv").write_text("id,f\n9,1\n5,2\n")
    assert load_graph(path, nodes=tmp_path / "n.csv").graph.edge_index.tolist() == [[1], [0]]


@pytest.mark.parametrize(("name", "cause"), [("toy.graphml", "GraphML"), ("toy.parquet", "Parquet|pyarrow")])
def test_a_damaged_file_is_named(tmp_path, name, cause):
    (tmp_path / name).write_bytes(gzip.compress(b"1 2"))
    with pytest.raises(ValueError, match=f"{name}: .*({cause})"):
        load_graph(tmp_path / name)
