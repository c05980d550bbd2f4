import numpy as np
import pytest
import torch

from fastgat import load_graph

EDGES = np.array([[1, 2, 0], [0, 0, 1]], np.int32)
X = np.array([[0, 2], [0, 0], [3, 4]], np.float32)
CSR = {"x_data": [2.0, 4.0, 3.0], "x_indices": [1, 1, 0], "x_indptr": [0, 1, 1, 3], "x_shape": [3, 2]}


@pytest.fixture
def save(tmp_path):
    def save(**arrays):
        arrays = {"edge_index": EDGES, "num_nodes": 3, **arrays}
        path = tmp_path / "toy.npz"
        np.savez_compressed(path, **{key: array for key, array in arrays.items() if array is not None})
        return path

    return save


def test_reads_every_field(save):
    data = load_graph(save(x=X, y=[1, 0, 1], train_mask=[1, 0, 0], edge_weight=[0.5, 1, 2]))
    assert data.name == "toy"
    assert data.graph.edge_index.tolist() == EDGES.tolist()
    assert data.x.tolist() == X.tolist()
    assert (data.y.tolist(), data.y.dtype) == ([1, 0, 1], torch.int64)
    assert (data.train_mask.tolist(), data.train_mask.dtype) == ([True, False, False], torch.bool)
    assert data.edge_weight.tolist() == [0.5, 1, 2]
    assert data.val_mask is None and data.node_ids is None


def test_sparse_features_stay_sparse_and_may_be_unsorted(save):
    x = load_graph(save(**CSR)).x
    assert x.layout == torch.sparse_csr
    assert x.to_dense().tolist() == X.tolist()


ADJ = {"adj_data": [1, 1, 1, 0], "adj_indices": [1, 0, 0, 2], "adj_indptr": [0, 1, 2, 4], "adj_shape": [3, 3]}


@pytest.mark.parametrize(
    "arrays",
    [
        {**ADJ, **{key.replace("x_", "attr_"): part for key, part in CSR.items()}, "labels": [1, 0, 1]},
        {
            **{k.replace("_", "_matrix."): part for k, part in ADJ.items()},
            "attr_matrix": X,
            "labels": [1, 0, 1],
        },
        {"edges": EDGES.T, "node_features": X, "node_labels": [1, 0, 1], "val_masks": [[1, 0, 0], [0, 0, 1]]},
        {"edges": EDGES.T, "features": X, "target": [1, 0, 1]},
    ],
)
def test_public_layouts(save, arrays):
    data = load_graph(save(edge_index=None, num_nodes=None, **arrays))
    assert sorted(data.graph.edge_index.T.tolist()) == sorted(EDGES.T.tolist())
    assert (data.x.to_dense().tolist(), data.y.tolist()) == (X.tolist(), [1, 0, 1])
    if "val_masks" in arrays:
        assert data.val_mask[:, 1].tolist() == [False, False, True]


def test_any_byte_order_width_and_memory_order_reads_alike(save):
    data = load_graph(save(edge_index=np.asfortranarray(EDGES.astype(">u2")), x=X.astype(">f8")))
    assert data.graph.edge_index.tolist() == EDGES.tolist()
    assert (data.x.tolist(), data.x.dtype) == (X.tolist(), torch.float32)


def test_undirected_appends_only_the_missing_reverses(save):
    data = load_graph(save(edge_weight=[0.5, 1, 2], edge_attr=[[5], [6], [7]]), undirected=True)
    assert data.graph.edge_index.tolist() == [[1, 2, 0, 0], [0, 0, 1, 2]]
    assert data.edge_weight.tolist() == [0.5, 1, 2, 1]
    assert data.edge_attr.tolist() == [[5], [6], [7], [6]]


def test_bipartite_sides_are_numbered_apart(save):
    path = save(num_nodes=5, num_src=3, num_dst=2)
    graph = load_graph(path).graph
    assert (graph.num_src, graph.num_dst) == (3, 2)
    with pytest.raises(ValueError, match="bipartite"):
        load_graph(path, undirected=True)


def test_labels_count_the_nodes_where_num_nodes_is_missing(save):
    assert load_graph(save(num_nodes=None, y=[0, 1, 0, 1, 0])).graph.num_dst == 5


def test_ids_with_gaps_are_renumbered_where_nothing_counts_the_nodes(save):
    data = load_graph(save(num_nodes=None, edge_index=[[10**12, 7], [7, 3]]))
    assert data.node_ids.tolist() == [3, 7, 10**12]
    assert data.graph.edge_index.tolist() == [[2, 1], [1, 0]]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"edge_index": None}, "no array named edge_index; it has num_nodes"),
        ({"edge_index": None, "edges": EDGES}, r"edges must have shape \[E, 2\]"),
        ({"edge_index": None, **ADJ, "adj_indices": [1, 0, 0, 3]}, "adj_indices names column 3"),
        ({"edge_index": EDGES.T}, r"shape \[2, E\], got \[3, 2\]"),
        ({"edge_index": EDGES / 2}, "edge_index must hold integers"),
        ({"edge_index": [[0], [71]]}, "71"),
        ({"edge_index": [[-5], [0]]}, "-5"),
        ({"num_nodes": [3, 3]}, "num_nodes must be one number"),
        ({"num_nodes": -3}, "-3"),
        ({"num_nodes": 10**12}, "num_nodes"),
        ({"num_src": 3}, "num_dst is missing"),
        ({"x": X[:2]}, "x has 2 rows, but the graph has 3 nodes"),
        ({"x": X[:, 0]}, "x must have shape"),
        ({"x": X.astype(str)}, "x must hold real numbers"),
        ({"y": 1}, "y must be an array"),
        ({"y": ["a", "b", "c"]}, "y must hold integers"),
        ({"train_mask": [0, 1, 2]}, "train_mask must hold True or False"),
        ({"edge_weight": [1.0]}, "edge_weight has 1 rows, but the graph has 3 edges"),
        ({**CSR, "x_shape": None}, "also need x_shape"),
        ({**CSR, "x_shape": [3, -1]}, "x_shape must be"),
        ({**CSR, "x_indices": [1, 2, 0]}, "names column 2"),
        ({**CSR, "x_indices": [1]}, "same length"),
        ({**CSR, "x_indptr": [0, 2, 1, 3]}, "x_indptr must rise"),
    ],
)
def test_a_malformed_archive_is_named_with_the_cause(save, arrays, cause):
    with pytest.raises(ValueError, match=rf"toy\.npz: .*{cause}"):
        load_graph(save(**arrays))


def test_pickled_arrays_are_never_loaded(save):
    class Tripwire:
        def __reduce__(self):
            return pytest.fail, ("the archive was unpickled",)

    pickled = np.array([Tripwire()])
    with pytest.raises(ValueError, match="cannot read y"):
        load_graph(save(y=pickled))
    assert load_graph(save(notes=pickled)).graph.num_edges == 3


@pytest.mark.parametrize("length", [0, 10, 200])
def test_a_file_cut_short_is_refused(save, length):
    path = save()
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"toy\.npz: not an \.npz archive"):
        load_graph(path)


def test_a_damaged_byte_gives_a_message_or_the_same_graph(save):
    path = save()
    original = path.read_bytes()
    for position in range(len(original)):
        damaged = bytearray(original)
        damaged[position] ^= 0x55
        path.write_bytes(damaged)
        try:
            assert load_graph(path).graph.edge_index.tolist() == EDGES.tolist()
        except ValueError as error:
            assert "toy.npz" in str(error)


def test_a_missing_file_and_an_unknown_format_are_told_apart(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"graph\.pt: no such file"):
        load_graph(tmp_path / "graph.pt")
    (tmp_path / "graph.pt").touch()
    with pytest.raises(ValueError, match=r"graph\.pt: unknown format"):
        load_graph(tmp_path / "graph.pt")


def test_cora_has_its_public_split(data_dir):
    data = load_graph(data_dir / "cora.npz", undirected=True)
    assert (data.graph.num_edges, data.x.shape, int(data.x.values().sum())) == (10556, (2708, 1433), 49216)
    assert [int(mask.sum()) for mask in (data.train_mask, data.val_mask, data.test_mask)] == [140, 500, 1000]


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("youtube_groups", (77381, 30087, 260240)),
        ("mutag", (3371, 3371, 7442)),
        ("metr_la", (207, 207, 1722)),
        ("blogcatalog", (10312, 10312, 667966)),
    ],
)
def test_public_graphs_of_each_kind_load(data_dir, name, sizes):
    graph = load_graph(data_dir / f"{name}.npz").graph
    assert (graph.num_src, graph.num_dst, graph.num_edges) == sizes


def test_options_for_a_tables_labels_are_not_ignored(tmp_path):
    np.savez(tmp_path / "toy.npz", edge_index=[[0], [1]], y=[0, 9])
    with pytest.raises(ValueError, match=r"unlabelled.*is for a table's labels"):
        load_graph(tmp_path / "toy.npz", unlabelled=[9])
