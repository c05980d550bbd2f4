import bz2
import gzip
import lzma
import sys

import pytest

from fastgat import load_graph

pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("error")

EDGES = [(30, 7), (7, 10**12), (30, 7), (7, 7)]
WEIGHTS = [0.5, 2, -1, 1000]


def rows(form):
    return "".join(form.format(s=s, t=t, w=w) + "\n" for (s, t), w in zip(EDGES, WEIGHTS, strict=True))


@pytest.fixture
def load(tmp_path):
    def load(content, name="toy.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_graph(tmp_path / name, **options)

    return load


def named_edges(data):
    return [tuple(pair) for pair in data.node_ids[data.graph.edge_index.T.numpy()].tolist()]


PLAIN = {
    "SNAP": "# Nodes: 3\n# FromNodeId\tToNodeId\n" + rows("{s}\t{t}"),
    "names in a comment": "# ToNodeId FromNodeId\n" + rows("{t}\t{s}"),
    "aligned": rows("  {s:<8}\t {t}"),
    "comments between": rows("{s} {t}\n% more"),
    "unknown header": "paper,reference\n" + rows("{s},{t}"),
    "one known name": "Target,user\n" + rows("{t},{s}"),
    "an index": ",left,right\n" + rows("{w},{s},{t}"),
    "other columns": "when,dst,src\n" + rows("2020-01-01,{t},{s}"),
    "floats": rows("{s:.18e} {t:.18e}"),
    "quoted": '"source","target"\n' + rows('"{s}","{t}"'),
    "a separator at the end": rows("{s};{t};"),
}
WEIGHTED = {
    "spaces": rows("{s} {t} {w}"),
    "bars": rows("{s}|{t}|{w}"),
    "padded": "source , target , weight\n" + rows("{s} , {t} , {w}"),
    "reordered": "Weight;Target Node;Type;Source Node\n" + rows("{w};{t};Directed;{s}"),
    "empty rows": ",,\nu,v,w\n" + rows("{s},{t},{w}\n,,\n"),
}


@pytest.mark.parametrize("name", [*PLAIN, *WEIGHTED])
def test_every_way_to_save_the_edges_gives_one_graph(load, name):
    text = (PLAIN | WEIGHTED)[name]
    for saved in (text, "\ufeff" + text.replace("\n", "\r\n"), "\n" + text.replace("\n", "\r").rstrip()):
        data = load(saved)
        assert named_edges(data) == EDGES
        assert (data.name, data.graph.num_dst, data.node_ids.tolist()) == ("toy", 3, [7, 30, 10**12])
        assert data.edge_weight is None if name in PLAIN else data.edge_weight.tolist() == WEIGHTS


@pytest.mark.parametrize(("module", "suffix"), [(gzip, "gz"), (bz2, "bz2"), (lzma, "xz")])
def test_compressed_files(load, module, suffix):
    content = module.compress(rows("{s} {t}").encode())
    data = load(content, f"toy.txt.{suffix}")
    assert (named_edges(data), data.name) == (EDGES, "toy")
    for damaged in (content[:-9], b"1 2\n" * 9):
        with pytest.raises(ValueError, match=r"toy\.txt\..*damaged"):
            load(damaged, f"toy.txt.{suffix}")


def test_ids_from_zero_are_kept_and_reverse_edges_take_the_weight(load):
    data = load("2 0 5\n0 1 6\n1 0 7\n", undirected=True)
    assert data.node_ids is None
    assert data.graph.edge_index.tolist() == [[2, 0, 1, 0], [0, 1, 0, 2]]
    assert data.edge_weight.tolist() == [5, 6, 7, 5]


@pytest.mark.parametrize(
    "edges",
    [
        [("NA", "C#"), ("New York", "NA"), ("Zoë", "007"), ("7", "True")],
        [("node1", "node2"), ("node2", "node3")],
        [("18446744073709551615", "18446744073709551614")],
        [(2**62, 2**62 + 1)],
    ],
)
@pytest.mark.parametrize("header", ["", "from,to\n"])
def test_names_and_long_ids_stay_as_written(load, edges, header):
    assert named_edges(load(header + "".join(f"{s},{t}\n" for s, t in edges))) == edges


@pytest.mark.parametrize("first", ["actor,film", "node1,node2"])
def test_a_first_row_that_may_be_a_header_is_reported(load, first):
    with pytest.warns(UserWarning, match="line 1.*read as an edge"):
        assert load(f"{first}\nAl,Heat\nBob,Heat\n").graph.num_edges == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# nothing\n\n", "no rows"),
        ("source,target\n", "no edges"),
        ("1:2\n", "line 1: expected two ids"),
        ("Roads,,\nfrom,to,w\n1,2,3\n", "line 1: .*a title"),
        ("My roads\nfrom,to\n1,2\n", "line 1 .*a title"),
        ("1 2 1 99\n", "line 1: cannot tell which of 4 columns"),
        ("user,item,rating\n1,2,3\n", "line 1: cannot tell which of the columns"),
        ("src,from,to\n1,2,3\n", "'src' and 'from' mean the same"),
        ("source,target\n1,2,3\n", "header has 2 field"),
        ("# c\n1 2\n\n3\n", "line 4: an id is missing"),
        ("# c\n1 2\n\n3 4 5\n", "Expected 2 fields in line 4, saw 3"),
        ("1,2\nNA,3\n", "line 2: the id 'NA' is not a number"),
        ("1,2\n" * 20 + "Total,20\n", "line 21: the id 'Total'"),
        ("0.5 1 2\n", "line 1: the id '0.5' is a fraction"),
        ("1;2;1\n2;3;0,5\n", "line 2: the weight '0,5'"),
        ("1 2 0,5\n", "line 1: the id '1 2 0' is several numbers"),
        ("1 2 1\n2 3\n", "line 2: the weight ''"),
        ("1 2 1e39\n", "line 1: the weight"),
        ("ann,#cats\n#cats,bob\n", "'#cats,bob' may be a comment or an edge"),
        ("1 2\n".encode("utf-16"), "not UTF-8"),
        ("1 2\n".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_malformed_file_is_named_with_the_cause(load, content, message):
    with pytest.raises(ValueError, match=rf"toy\.csv.*{message}"):
        load(content)


def test_a_missing_package_is_named(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ValueError, match="pip install pandas"):
        load("1 2\n")


def test_a_published_snap_file(data_dir):
    data = load_graph(data_dir / "files" / "ca-GrQc.txt", undirected=True)
    assert (data.graph.num_dst, data.graph.num_edges) == (5242, 28980)
    assert named_edges(data)[:2] == [(3466, 937), (3466, 5233)]
