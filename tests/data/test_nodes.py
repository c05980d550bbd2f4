import json

import pytest
import torch

from fastgat import load_graph
from fastgat.cli import main

pytest.importorskip("pandas")


@pytest.fixture
def load(tmp_path):
    def load(nodes, edges="5 9\n9 2\n"):
        (tmp_path / "edges.txt").write_text(edges)
        (tmp_path / "nodes.csv").write_text(nodes)
        return load_graph(tmp_path / "edges.txt", nodes=tmp_path / "nodes.csv")

    return load


def test_nodes_take_the_tables_order_with_those_that_have_no_edge(load):
    data = load("age,Label,ID,size\n1,b,9,0.5\n2,,4,0\n3,a,2,0\n4,b,5,1\n")
    assert data.node_ids.tolist() == [9, 4, 2, 5]
    assert data.graph.edge_index.tolist() == [[3, 0], [0, 2]]
    assert data.x.tolist() == [[1, 0.5], [2, 0], [3, 0], [4, 1]]
    assert (data.y.tolist(), data.class_names) == ([1, -1, 0, 1], ("a", "b"))


def test_named_nodes_without_features_are_one_hot(load):
    data = load("name;class\nbo;x\nal;y\n", "al bo\n")
    assert (data.node_ids.tolist(), data.graph.edge_index.tolist()) == (["bo", "al"], [[1], [0]])
    assert torch.equal(data.x.to_dense(), torch.eye(2))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("2,a\n", "line 1: expected a header"),
        ("id,label\n2,a\n5,a\n", "node 9 has no row"),
        ("id,label\n2,a\n2,a\n", "line 3: the id '2' is there twice"),
        ("id,label\nx,a\n", "line 2: the id 'x' is no integer"),
        ("id,label,f\n2,a,1\n5,a,red\n9,a,1\n", "line 3: the feature 'red'"),
    ],
)
def test_a_malformed_table_is_named_with_the_cause(load, nodes, message):
    with pytest.raises(ValueError, match=rf"nodes\.csv.*{message}"):
        load(nodes)


def test_train_learns_from_an_edge_list_and_says_what_it_lacks(load, tmp_path, capsys):
    load(
        "id,label,even,odd\n" + "".join(f"n{i},{i % 2},{1 - i % 2},{i % 2}\n" for i in range(60)),
        "".join(f"n{i} n{(i + 2) % 60}\n" for i in range(60)),
    )
    command = ["train", str(tmp_path / "edges.txt"), "--epochs", "30", "--json"]
    assert main(command) == 2
    assert "--nodes" in capsys.readouterr().err
    assert main([*command, "--nodes", str(tmp_path / "nodes.csv")]) == 0
    assert json.loads(capsys.readouterr().out)["test_accuracy"] == [1]
