import gzip

import numpy as np
import pytest

from fastgat import load_graph

sparse = pytest.importorskip("scipy.sparse")

MATRIX = np.array([[0, 2.5, 0], [0, 0, -1], [4, 3, 0]])
BANNER = "%%MatrixMarket matrix coordinate real general\n"
TEXT = BANNER + "% note\n3 3 6\n1 2 2.5\n2 3 -1\n3 1 4\n3 2 1\n3 2 2e0\n1 1 0\n"


def dense(data):
    matrix = np.zeros((data.graph.num_src, data.graph.num_dst))
    src, dst = data.graph.edge_index.numpy()
    np.add.at(matrix, (src, dst), 1 if data.edge_weight is None else data.edge_weight.numpy())
    return matrix.tolist()


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (tmp_path / "toy.mtx.gz").write_bytes(gzip.compress(text.encode()))
        return load_graph(tmp_path / "toy.mtx.gz", **options)

    return load


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        "\ufeff\n" + TEXT.replace("\n", " \r\n\r\n").rstrip(),
        "%%MatrixMarket matrix array real general\n3 3\n" + "".join(f"{v}\n" for v in MATRIX.T.flat),
        TEXT.replace("real", "Double")[1:],
    ],
    ids=["coordinate", "resaved", "array", "another banner"],
)
def test_matrix_market_runs_from_row_to_column(load, text):
    data = load(text)
    assert (dense(data), data.name) == (MATRIX.tolist(), "toy")


def test_the_banner_tells_a_matrix_whatever_its_name(tmp_path):
    (tmp_path / "toy.txt").write_text("% a note\n" + TEXT)
    assert dense(load_graph(tmp_path / "toy.txt")) == MATRIX.tolist()
    with pytest.raises(ValueError, match=r"header.* is for the columns of an edge list"):
        load_graph(tmp_path / "toy.txt", header=True)


def test_a_symmetric_pattern_has_both_directions_and_no_weights(load):
    data = load("%%MatrixMarket matrix coordinate pattern symmetric\n3 3 2\n2 1\n1 1\n")
    assert (dense(data), data.edge_weight) == ([[1, 1, 0], [1, 0, 0], [0, 0, 0]], None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2\n", "Matrix Market"),
        (BANNER + f"{10**12} {10**12} 1\n1 1 1\n", "at most 2,147,483,646 rows"),
        (BANNER + f"3 3 {10**12}\n1 1 1\n", "promises 1,000,000,000,000 entries"),
        (BANNER + f"3 3 1\n{10**12} 1 1\n", "too large|out of bounds"),
        (BANNER + "3 3 2\n1 1 1\n", "Truncated"),
        (TEXT.replace("2.5", "2,5"), "line 4: '1 2 2,5' is not an entry"),
        (TEXT.replace("2.5", "1e60"), "1e.60, which is too large for float32"),
        (TEXT.replace("2.5", "1e600"), "must be finite|range"),
        (TEXT.replace("real", "integer"), "line 4"),
        (TEXT.replace("real", "complex"), "must be real"),
        (BANNER + "2 3 1\n1 3 1\n", "bipartite"),
    ],
)
def test_a_malformed_matrix_is_named_with_the_cause(load, text, message):
    with pytest.raises(ValueError, match=rf"toy\.mtx\.gz.*({message})"):
        load(text, undirected=True)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
def test_scipys_archives(tmp_path, layout):
    sparse.save_npz(tmp_path / "toy.npz", sparse.coo_array(MATRIX[:2]).asformat(layout))
    assert dense(load_graph(tmp_path / "toy.npz")) == MATRIX[:2].tolist()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"indptr": [0, 9, 1]}, "cannot read its sparse matrix"),
        ({"data": np.array([{}])}, "allow_pickle"),
        ({"shape": [2, 10**12]}, "at most"),
    ],
)
def test_a_damaged_scipy_archive_is_refused(tmp_path, arrays, message):
    whole = {"format": b"csr", "shape": [2, 2], "data": [1.0], "indices": [0], "indptr": [0, 1, 1]}
    np.savez(tmp_path / "toy.npz", **whole | arrays)
    with pytest.raises(ValueError, match=message):
        load_graph(tmp_path / "toy.npz")


def test_a_published_matrix(data_dir):
    graph = load_graph(data_dir / "files" / "chesapeake.mtx").graph
    assert (graph.num_dst, graph.num_edges) == (39, 340)
