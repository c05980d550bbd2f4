import json

import pytest
import torch

from fastgat import load_graph
from fastgat.cli import main

pytest.importorskip("pandas")


@pytest.fixture
def load(tmp_path):
    def load(*tables, edges="5 9\n9 2\n", **options):
        (tmp_path / "edges.txt").write_text(edges)
        paths = [tmp_path / name for name in ("nodes.csv", "more.csv")[: len(tables)]]
        for path, table in zip(paths, tables, strict=True):
            path.write_text(table)
        return load_graph(tmp_path / "edges.txt", nodes=paths if len(paths) > 1 else paths[0], **options)

    return load


def test_nodes_take_the_tables_order_with_those_that_have_no_edge(load):
    data = load("age,Label,ID,size\n1,b,9,0.5\n2,,4,0\n3,a,2,0\n4,b,5,1\n")
    assert data.node_ids.tolist() == [9, 4, 2, 5]
    assert data.graph.edge_index.tolist() == [[3, 0], [0, 2]]
    assert data.x.tolist() == [[1, 0.5], [2, 0], [3, 0], [4, 1]]
    assert (data.y.tolist(), data.class_names) == ([1, -1, 0, 1], ("a", "b"))


def test_named_nodes_without_features_are_one_hot(load):
    data = load("name;class\nbo;x\nal;y\n", edges="al bo\n")
    assert (data.node_ids.tolist(), data.graph.edge_index.tolist()) == (["bo", "al"], [[1], [0]])
    assert torch.equal(data.x.to_dense(), torch.eye(2))


def labelled(labels):
    return "id,label\n" + "".join(f"{node},{label}\n" for node, label in enumerate(labels))


@pytest.mark.parametrize(
    "missing", ["", "-1.0", "-100", "NULL", "N/A", "#N/A", "None", "nan", "?", "unknown"]
)
def test_labels_that_are_numbers_count_and_sort_as_numbers(load, missing):
    data = load(labelled(["10.0", "2", missing, "10", "2.0"]), edges="0 1\n")
    assert (data.y.tolist(), data.class_names) == ([1, 0, -1, 1, 0], ("2", "10"))


def test_words_are_classes_unless_they_say_that_there_is_none(load):
    data = load(labelled(["none", "mild", "NULL", "-1"]), edges="0 1\n")
    assert (data.y.tolist(), data.class_names) == ([1, 0, -1, -1], ("mild", "none"))


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([0.5, 1, 1], "'0.5' is a fraction.*--task"),
        (range(100, 130), "30 different labels.*--task"),
        ([-2, -1, 0], "-1 and -2"),
        (["red", "blue", "Red."], "almost alike"),
    ],
)
def test_labels_that_cannot_be_classes_are_refused(load, labels, cause):
    with pytest.raises(ValueError, match=rf"nodes\.csv.*label.*{cause}"):
        load(labelled(labels), edges="0 1\n")


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("y", "label"),
        ("Label ID", "label"),
        ("class_code", "label"),
        ("groundtruth", "label"),
        ("train_mask", "split"),
        ("is_test", "split"),
        ("coarse_label", "label"),
        ("mask_val", "split"),
        ("classid", "label"),
        ("oldtrainmask", "split"),
    ],
)
def test_what_gives_the_answer_away_is_no_feature(load, name, option):
    table = f"id,size,label,split,{name}\n2,1,a,train,1\n5,2,b,Val,0\n9,3,a,,0\n"
    with pytest.raises(ValueError, match=f"'{name}'.*--{option}"):
        load(table)
    for options in {option: option}, {"features": ["s?ze"], "label": 2}:
        data = load(table, **options)
        assert (data.x.tolist(), data.feature_names) == ([[1], [2], [3]], ("size",))
        assert (data.train_mask.tolist(), data.val_mask.tolist()) == ([1, 0, 0], [0, 1, 0])


def test_a_word_of_the_labels_name_alone_makes_no_giveaway(load):
    rows = "".join(f"{k},{k % 2},{k},{k % 3},{k // 20}\n" for k in range(40))
    data = load("id,class,class_size,test_score,first_class\n" + rows, edges="0 1\n")
    assert data.feature_names == ("class_size", "test_score", "first_class")
    assert load("#id,f1,f2\n2,0,0\n5,1,1\n9,0,0\n", node_id="#id", label="f2").feature_names == ("f1",)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["$1,200.50", "-$3", "0"], [1200.5, -3, 0]),
        (["12.5%", "−50 %", "0.25"], [0.125, -0.5, 0.25]),
        (["37,823", "1 000", "5"], [37823, 1000, 5]),
        (["2024-01-10", "2024-01-10T12:00Z", "2024-02-01"], [45301, 45301.5, 45323]),
        (["10/01/2024", "13/01/2024", "01/02/2024"], [45301, 45304, 45323]),
        (["1/10/24", "1/13/24", "2/1/24"], [45301, 45304, 45323]),
    ],
)
def test_amounts_and_dates_are_the_numbers_that_a_spreadsheet_saves(load, cells, values):
    rows = "".join(f'{node},"{cell}"\n' for node, cell in enumerate([*cells, "n/a"]))
    assert load("id,f\n" + rows, edges="0 1\n").x.nan_to_num(7).flatten().tolist() == [*values, 7]


def test_codes_that_are_often_numbers_are_free_text(load):
    rows = "".join(f"{k},{k},{'PC ' * (k % 4 == 0)}{k}\n" for k in range(40))
    assert load("id,f,ticket\n" + rows, edges="0 1\n").left_out == {"ticket": "free text"}


def test_the_spellings_of_no_label_are_counted_and_can_be_chosen(load):
    table = labelled(["-1", "None", "NA", "", "0", "-1.0"])
    data = load(table, edges="0 1\n")
    assert data.unlabelled == {"-1": 1, "None": 1, "NA": 1, "": 1, "-1.0": 1}
    data = load(table, edges="0 1\n", unlabelled=["NA", 0])
    assert (data.y.tolist(), data.class_names) == ([0, 1, -1, -1, -1, 0], ("-1", "None"))


def test_a_quantity_keeps_its_signs_and_digits(load):
    table = "id;label\n0;-2,5\n1;NA\n2;1700000000,25\n3;-999\n"
    y = load(table, edges="0 1\n", task="regression", unlabelled=["NA", -999]).y
    assert (y.nan_to_num(7).tolist(), y.dtype) == ([-2.5, 7, 1700000000.25, 7], torch.float64)
    assert load(labelled(["$5", '"$1,200"']), edges="0 1\n", task="regression").y.tolist() == [5, 1200]
    with pytest.raises(ValueError, match="'high' is not a finite number"):
        load(labelled([1, "high"]), edges="0 1\n", task="regression")


def test_text_becomes_categories_and_a_gap_becomes_nan(load):
    cities, rooms = ["Oslo", "NA", "", "OSLO", "Oslo"], ["1", "2", "3+"]
    rows = [
        f'{k},{k or "n/a"},{cities[k % 5]},{rooms[k % 3]},{k % 2 == 0 if k else ""},"note {k}\n#a, b",,x\n'
        for k in range(15)
    ]
    data = load("id,age,city,rooms,member,bio,spare,same\n" + "".join(rows), edges="0 1\n")
    assert data.feature_names == ("age", "city", "rooms", "member")
    assert data.categories == {"city": ("NA", "Oslo"), "rooms": ("1", "2", "3+")}
    assert data.x[:4].nan_to_num(-1).tolist() == [[-1, 1, 0, -1], [1, 0, 1, 0], [2, -1, 2, 1], [3, 1, 0, 0]]
    assert data.left_out == {"bio": "free text", "spare": "empty", "same": "the same for all nodes"}


@pytest.mark.parametrize(
    "top",
    ["sep=;\nid;f;label", "Node list\n\nid;f;label", "People;;\nid;f;label", "#id;f;label", "# id;f;label"],
)
def test_what_stands_above_or_before_the_header_changes_nothing(load, top):
    data = load(f"{top}\n2;0,5;a\n5;1.048;b\n9;3;a\n")
    assert (data.x.tolist(), data.y.tolist(), data.feature_names) == ([[0.5], [1048], [3]], [0, 1, 0], ("f",))


@pytest.mark.parametrize("options", [{}, {"node_id": 0, "label": 1}])
@pytest.mark.parametrize(
    ("table", "edges"), [("0 1\n1 2\n2 1\n", "1 2\n"), ("al\tx\nbo\ty\ncy\tx\n", "bo cy\n")]
)
def test_a_file_of_labels_needs_no_header_even_if_its_first_node_has_no_edge(load, table, edges, options):
    assert load(table, edges=edges, **options).y.tolist() == [0, 1, 0]


def test_pandas_numbered_columns_are_a_header(load):
    assert load("0,1\n0,a\n1,b\n", edges="0 1\n", node_id=0, label=1).class_names == ("a", "b")


@pytest.mark.parametrize(("header", "count"), [("Id,Label", 3), ("id,label", 30)])
def test_a_label_that_is_a_display_name_is_no_class(load, header, count):
    data = load(f"{header},born\n" + "".join(f"{k},Person {k},{k}\n" for k in range(count)), edges="0 1\n")
    assert (data.y, data.feature_names, list(data.left_out.values())) == (None, ("born",), ["names"])
    rows = "".join(f"{k},Person {k},{k % 2}\n" for k in range(count))
    assert load(f"{header},class\n{rows}", edges="0 1\n").class_names == ("0", "1")


def test_a_row_of_totals_is_no_node(load):
    with pytest.raises(ValueError, match="'Total', has no edge"):
        load("id,f\nal,1\nbo,2\nTotal,3\n", edges="al bo\n")
    with pytest.raises(ValueError, match="'From a survey', has no edge"):
        load("id,f,g\nal,1,2\nbo,2,3\nFrom a survey\n", edges="al bo\n")
    assert len(load("id,f\nal,1\nsum,2\n", edges="al sum\n").x) == 2


def test_three_masks_are_the_split(load):
    data = load("id,f,y,train_mask,val_mask,test_mask\n2,1,a,True,0,0\n5,1,a,False,0,1\n9,1,b,False,1,0\n")
    assert torch.stack([data.train_mask, data.val_mask, data.test_mask]).int().argmax(0).tolist() == [0, 2, 1]
    assert data.feature_names == ("f",)


def test_tables_are_joined_by_id_and_labels_may_be_few(load):
    features, labels = "key,f,g\n9,1,2\n02,3,4\n5,5,6\n", "id;kind;part\n5.0;b;test\n9;a;train\n"
    data = load(features, labels, node_id="key", label="kind", split="part", features=["g", "f"])
    assert (data.node_ids.tolist(), data.x.tolist()) == (["9", "02", "5"], [[2, 1], [4, 3], [6, 5]])
    assert (data.y.tolist(), data.test_mask.tolist()) == ([0, -1, 1], [0, 0, 1])
    with pytest.raises(ValueError, match=r"more\.csv: the node '2' has no row"):
        load("id,label\n2,a\n5,b\n9,a\n", "id,f\n5,1\n9,1\n")


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("who,kind\n2,a\n", "line 1: expected a header"),
        ("id,label\n2,a\n5,a\n", "node 9 has no row"),
        ("id,label\n2,a\n2,a\n", "line 3: the id '2' is there twice"),
        ("id,node,label\n2,2,a\n", "line 1: .*--node-id"),
        ("id,label\n2,a\n#N/A,a\n", "line 3: the id is missing"),
        ("id,f,f\n2,1,1\n5,1,1\n9,1,1\n", "a name of its own, unlike 'f'"),
        ("id,split\n2,train\n5,tset\n9,val\n", "line 3: the split 'tset'"),
        ("id,label\nx,a\n", "line 2: the id 'x' is no integer"),
        ("id,label,f\n2,a,1\n5,a,red\n9,a,1\n", "line 3: the feature 'red'"),
        ("id,f\n2,$5\n5,£5\n9,$7\n", "line 3: the feature '.5'"),
        ("id,f\n2,01/02/2024\n5,03/03/2024\n9,\n", "'01/02/2024' in column f may start with its day"),
        ("id,f\n2,1\n5,1e60\n9,\n", "line 3: the feature '1e60'"),
        ("id,part\n2,train\n5,test\n9,val\n", "'part' may be a feature or hold a split.*--split"),
    ],
)
def test_a_malformed_table_is_named_with_the_cause(load, nodes, message):
    with pytest.raises(ValueError, match=rf"nodes\.csv.*{message}"):
        load(nodes)


def test_train_learns_from_an_edge_list_and_says_what_it_lacks(load, tmp_path, capsys):
    load(
        "id,label,even,odd\n" + "".join(f"n{i},{i % 2},{1 - i % 2},{i % 2}\n" for i in range(60)),
        edges="".join(f"n{i} n{(i + 2) % 60}\n" for i in range(60)),
    )
    command = ["train", str(tmp_path / "edges.txt"), "--epochs", "30", "--json"]
    assert main(command) == 2
    assert "--nodes" in capsys.readouterr().err
    assert main([*command, "--nodes", str(tmp_path / "nodes.csv")]) == 0
    assert json.loads(capsys.readouterr().out)["test_accuracy"] == [1]
