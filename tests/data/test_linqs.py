import zipfile

import pytest
import torch

from fastgat import load_graph

CONTENT = "35\t0\t1\t0.5\tTheory\n7\t1\t0\t0\tGenetic\n1033\t0\t0\t0\tTheory\n"
CITES = "35\t7\n35\t1033\n7\t35\n"


@pytest.fixture
def save(tmp_path):
    def save(content=CONTENT, cites=CITES, encoding="utf-8"):
        (tmp_path / "toy.content").write_bytes(content.encode(encoding))
        (tmp_path / "toy.cites").write_bytes(cites.encode(encoding))
        return tmp_path

    return save


@pytest.mark.parametrize(
    "resave",
    [
        pytest.param(lambda text: text, id="as published"),
        pytest.param(lambda text: text.replace("\n", "\r\n"), id="CRLF"),
        pytest.param(lambda text: text.replace("\n", "\r"), id="CR"),
        pytest.param(lambda text: "\ufeff" + text, id="BOM"),
        pytest.param(lambda text: "\n" + text.replace("\n", "\n\t\t\n"), id="blank rows"),
        pytest.param(lambda text: text.replace("\t", "  ").replace("\n", " \n"), id="spaces"),
        pytest.param(lambda text: text.replace("\n", "\t\n"), id="a tab at the end"),
        pytest.param(str.rstrip, id="no final newline"),
    ],
)
def test_files_read_alike_however_they_were_saved(save, resave):
    data = load_graph(save(resave(CONTENT), resave(CITES)))
    assert data.name == "toy"
    assert data.node_ids.tolist() == [35, 7, 1033]
    assert data.graph.edge_index.tolist() == [[1, 2, 0], [0, 0, 1]]  # From the citing paper to the cited.
    assert data.x.layout == torch.sparse_csr
    assert data.x.to_dense().tolist() == [[0, 1, 0.5], [1, 0, 0], [0, 0, 0]]
    assert [data.class_names[label] for label in data.y] == ["Theory", "Genetic", "Theory"]


def test_a_label_after_a_tab_may_contain_spaces(save):
    data = load_graph(save(CONTENT.replace("Genetic", "Genetic Algorithms")))
    assert data.class_names == ("Genetic Algorithms", "Theory")


@pytest.mark.parametrize("label", ["Theory", "Genetic"])
def test_an_empty_label_is_no_class_and_takes_no_feature(save, label):
    data = load_graph(save(CONTENT.replace(label, "")))
    assert data.x.to_dense().tolist() == [[0, 1, 0.5], [1, 0, 0], [0, 0, 0]]
    assert data.y.tolist() == ([-1, 0, -1] if label == "Theory" else [0, -1, 0])


def test_a_zip_is_read_as_its_folder(save, tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("inner/toy.content", CONTENT)
    with pytest.raises(ValueError, match=r"all\.zip/toy\.cites: no such file"):
        load_graph(tmp_path / "all.zip")
    with zipfile.ZipFile(tmp_path / "all.zip", "a") as archive:
        archive.writestr("inner/toy.cites", CITES)
    assert load_graph(tmp_path / "all.zip").graph.edge_index.tolist() == [[1, 2, 0], [0, 0, 1]]


def test_ids_that_are_not_plain_integers_stay_text(save):
    data = load_graph(save("007 1 a\n7 1 b\nmüller99 1 a\n", "007 müller99\n"))
    assert data.node_ids.tolist() == ["007", "7", "müller99"]
    assert data.graph.edge_index.tolist() == [[2], [0]]


def test_ids_from_zero_are_kept_in_any_order(save):
    data = load_graph(save("2 5 10\n0 6 9\n1 7 10\n", "0 2\n"))
    assert data.node_ids is None
    assert data.graph.edge_index.tolist() == [[2], [0]]
    assert data.x.to_dense().tolist() == [[6], [7], [5]]
    assert (data.y.tolist(), data.class_names) == ([0, 1, 1], ("9", "10"))


def test_no_citations_is_a_graph_without_edges(save):
    graph = load_graph(save(cites=""), undirected=True).graph
    assert (graph.num_dst, graph.num_edges) == (3, 0)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"content": "\n"}, r"toy\.content: the file is empty"),
        ({"content": CONTENT.replace("\t", ",")}, r"toy\.content, line 1: .*tabs or spaces"),
        ({"content": CONTENT + "\n9 1 Theory"}, r"toy\.content, line 5: 3 fields, but line 1 has 5"),
        ({"content": CONTENT + "7 1 1 1 Theory"}, r"toy\.content, line 4: node '7' is already on line 2"),
        ({"content": CONTENT.replace("0.5", "0,5")}, r"toy\.content, line 1: a feature is not a number.*0,5"),
        ({"content": "35\t0\t1\t\n7\t1\t0\t\n"}, r"toy\.content: the label column is empty"),
        ({"cites": "35 7 1\n"}, r"toy\.cites, line 1: expected two ids"),
        ({"cites": CITES + "35 8\n"}, r"toy\.cites, line 4: node '8' is not in toy\.content"),
        ({"encoding": "utf-16"}, r"toy\.content: not UTF-8"),
    ],
)
def test_a_malformed_file_is_named_with_the_line_and_the_cause(save, files, message):
    with pytest.raises(ValueError, match=message):
        load_graph(save(**files))


def test_a_missing_half_of_the_pair_is_named(save, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no NAME\.content"):
        load_graph(tmp_path)
    (save() / "toy.cites").unlink()
    with pytest.raises(FileNotFoundError, match=r"toy\.cites"):
        load_graph(tmp_path)


def test_one_of_several_graphs_is_chosen_by_its_file(save):
    folder = save()
    (folder / "._toy.content").touch()
    assert load_graph(folder).name == "toy"
    (folder / "other.content").touch()
    with pytest.raises(ValueError, match="several graphs"):
        load_graph(folder)
    assert load_graph(folder / "toy.cites").graph.num_edges == 3


def test_published_cora_is_the_planetoid_graph_in_another_order(data_dir, tmp_path):
    with zipfile.ZipFile(data_dir / "files" / "cora.zip") as archive:
        archive.extractall(tmp_path)

    def fingerprint(data):
        degree = data.graph.edge_index[1].bincount()
        words = data.x.to_dense().sum(dim=1)
        class_size = data.y.bincount()[data.y]
        return sorted(zip(degree.tolist(), words.tolist(), class_size.tolist(), strict=True))

    text_form = load_graph(tmp_path / "cora", undirected=True)
    assert fingerprint(text_form) == fingerprint(load_graph(data_dir / "cora.npz"))
