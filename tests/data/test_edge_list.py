import bz2
import gzip
import lzma
import sys
import tracemalloc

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
    "comments between": rows("{s} {t}\n% more\n#5 6\n# 7"),
    "unknown header": "paper,reference\n" + rows("{s},{t}"),
    "one known name": "Target,user\n" + rows("{t},{s}"),
    "an index": ",left,right\n" + rows("{w},{s},{t}"),
    "other columns": "when,dst,src\n" + rows("2020-01-01,{t},{s}"),
    "times beside the ends": "source,target,start,end\n" + rows("{s},{t},1,2"),
    "names beside the ends": "source_name,source,target\n" + rows("x,{s},{t}"),
    "one kind of node": "protein1 protein2\n" + rows("{s} {t}"),
    "NetworkX": rows("{s} {t} {{}}"),
    "NetworkX's attributes": rows("{s} {t} {{'kind': 'a, b', 'my_weight': 3}}"),
    "the target first": "to_user,from_user\n" + rows("{t},{s}"),
    "floats": rows("{s:.18e} {t:.18e}"),
    "quoted": '"source","target"\n' + rows('"{s}","{t}"'),
    "a separator at the end": rows("{s};{t};"),
    "a title": "Roads,,\nfrom,to,kind\n" + rows("{s},{t},x"),
    "a title as wide as the rows": "My roads\nfrom to\n" + rows("{s} {t}"),
    "titles with commas": "Transfers, March 2026\nExported;today\n\nsource;target\n" + rows("{s};{t}"),
    "Excel's separator": "sep=;\n" + rows("{s};{t}"),
    "a marked header": "#target,source\n" + rows("{t},{s}"),
    "row numbers": "#\ttarget\tsource\n" + rows("1\t{t}\t{s}"),
    "short names under a title": "My network\nu v\n" + rows("{s} {t}"),
    "unknown names after a mark": "#to_user,from_user\n" + rows("{t},{s}"),
    "roles": "manager,employee\n" + rows("{s},{t}"),
    "a role in a name": "user,following_id\n" + rows("{s},{t}"),
    "twin names": "caller,callee\n" + rows("{s},{t}"),
}
WEIGHTED = {
    "spaces": rows("{s} {t} {w}"),
    "NetworkX's weights": rows("{s} {t} {{'kind': 'a b', 'weight': np.float64({w})}}"),
    "KONECT": "% asym multisigned\n% 4 3 3\n" + rows("{s} {t}\t{w} 1400000000"),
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


@pytest.mark.parametrize("first", ["actor,film", "node1,node2", "0,1"])
def test_a_first_row_that_may_be_a_header_needs_the_option(load, first):
    text = f"{first}\nAl,Heat\nBob,Heat\n"
    with pytest.raises(ValueError, match=r"line 1: .* may be a header or an edge.*--no-header"):
        load(text)
    assert [load(text, header=header).graph.num_edges for header in (True, False)] == [2, 3]


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("", (1, 0, 2)),
        ("dst,src,score,target\n", ("SRC", "dst", 2)),
        ("to,from,w,source\n", ("from", "to", "w")),
        ("callee,caller,start,end\n", ("caller", "callee", "start")),
        ("boss,employee,from,to\n", (1, 0, 2)),
        ("nbr,src,w,target\n", (1, 0, 2)),
    ],
)
def test_columns_that_are_not_certain_need_the_option(load, header, columns):
    text = header + rows("{t},{s},{w},1400000000")
    with pytest.raises(ValueError, match=r"line 1: .*--columns"):
        load(text)
    data = load(text, "toy.links", columns=columns)
    assert (named_edges(data), data.edge_weight.tolist()) == (EDGES, WEIGHTS)


@pytest.mark.parametrize(
    ("top", "options"),
    [("user_id,item_id", {"columns": (0, 1)}), ("student,club", {}), ("author,paper", {"columns": (0, 1)})],
)
def test_ids_that_may_be_of_two_kinds_need_the_option(load, top, options):
    text = top + "\n1,1\n2,1\n3,9\n"
    with pytest.raises(ValueError, match="--bipartite or --no-bipartite"):
        load(text, **options)
    assert load(text, bipartite=False).node_ids.tolist() == [1, 2, 3, 9]
    for data in load(text, bipartite=True), load("% bip unweighted\n1 1\n2 1\n3 9\n", "out.toy"):
        assert (data.node_ids.tolist(), data.dst_ids.tolist(), data.name) == ([1, 2, 3], [1, 9], "toy")
        assert data.bipartite and data.graph.edge_index.tolist() == [[0, 1, 2], [0, 0, 1]]


def test_edges_above_one_that_reads_like_a_header_are_no_title(load):
    edges = [("idle", "start"), ("start", "end"), ("end", "idle")]
    for gap in "\n", "\n\n":
        assert named_edges(load("".join(f"{s},{t}{gap}" for s, t in edges))) == edges
    assert named_edges(load("who,whom\na,b\nc,d\n", header=True)) == [("a", "b"), ("c", "d")]
    assert named_edges(load("Roads, 2026\nfrom,to\nal,bo\n")) == [("al", "bo")]


def test_a_marked_first_line_is_the_header_on_request(load):
    assert named_edges(load("#who,whom\nal,bo\nbo,cy\n", header=True)) == [("al", "bo"), ("bo", "cy")]


def test_a_name_may_be_two_numbers(load):
    assert ("Bo", "1984 12") in named_edges(load("Source,Target\nAl,Atlas\nBo,1984 12\nBo,Atlas\n"))


@pytest.mark.parametrize(
    ("cells", "weights"),
    [
        ("0,5 -1,25 3", [0.5, -1.25, 3]),
        ("1,125 2,250", [1.125, 2.25]),
        ("1.048 2.000,5 1,5E+2", [1048, 2000.5, 150]),
        ("1.234,5€ 7€", [1234.5, 7]),
        ("1.125 0.5 3", [1.125, 0.5, 3]),
    ],
)
def test_between_semicolons_the_numbers_tell_their_decimal_mark(load, cells, weights):
    text = "source;target;weight\n" + "".join(f"1;2;{cell}\n" for cell in cells.split())
    assert load(text).edge_weight.tolist() == weights


@pytest.mark.parametrize(
    ("text", "edges", "ids"),
    [
        ("% sym unweighted\n% 3 3 3\n1 2\n2 3\n3 3\n", [(1, 2), (2, 3), (3, 3), (2, 1), (3, 2)], [1, 2, 3]),
        ("% asym unweighted\n% 1 5 5\n4 2\n", [(4, 2)], [1, 2, 3, 4, 5]),
        ("% asym dynamic\n1 2 -1 102\n1 2 +1 100\n2 3 +1 101\n2 1 -1 103\n", [(2, 3)], [1, 2, 3]),
        ("% sym dynamic\n1 2 1 1\n2 1 -1 2\n2 3 1 3\n2 3 -1 4\n3 2 1 5\n", [(3, 2), (2, 3)], [1, 2, 3]),
    ],
)
def test_konects_header_says_what_the_rows_mean(load, text, edges, ids):
    data = load(text, "out.toy")
    assert (named_edges(data), data.node_ids.tolist()) == (edges, ids)


def test_konect_counts_each_side(load):
    data = load("% bip unweighted\n% 2 3 4\n1 4\n3 2\n", "out.toy")
    assert (data.graph.num_src, data.graph.num_dst, data.dst_ids.tolist()) == (3, 4, [1, 2, 3, 4])
    assert data.graph.edge_index.tolist() == [[0, 2], [3, 1]]


def test_one_long_id_is_paid_for_once(load):
    text = "from,to\n" + "".join(f"n{k},n{k + 1}\n" for k in range(1000)) + "n0," + "x" * 50_000
    tracemalloc.start()
    try:
        assert load(text).node_ids[-1] == "x" * 50_000
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"columns": "ab"}, TypeError, "columns must be a list"),
        ({"columns": (0,)}, ValueError, "source, target and maybe weight"),
        ({"columns": (0, 0)}, ValueError, "a column twice"),
        ({"columns": (0, 2)}, ValueError, "the column '2', but the columns are 'from', 'to'"),
        ({"header": 0}, TypeError, "header must be True, False or None"),
        ({"label": "kind"}, ValueError, "--label.* needs a table"),
    ],
)
def test_options_that_cannot_work_are_refused(load, options, error, message):
    with pytest.raises(error, match=message):
        load("from,to\n1,2\n", **options)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# nothing\n\n", "no rows"),
        ("source,target\n", "no edges"),
        ("1:2\n", "line 1: expected two ids"),
        ("Roads,,\nwho,whom,w\n1,2,3\n", "line 1: .*a title"),
        ("My roads\nwho,whom\n1,2\n", "the first line .*a title"),
        ("1 2 1 99\n", "line 1: cannot tell which of 4 columns"),
        ("user,item,rating\n1,2,3\n", "line 1: cannot tell which of the columns"),
        ("src,from,to\n1,2,3\n", "'src' and 'from' mean the same"),
        ("source,target\n1,2,3\n", "header has 2 field"),
        ("# c\n1 2\n\n3\n", "line 4: an id is missing"),
        ("# c\n1 2\n\n3 4 5\n", "Expected 2 fields in line 4, saw 3"),
        ("1,2\nNA,3\n", "line 2: the id 'NA' is not a number"),
        ("1,2\n" * 20 + "Total,20\n", "line 21: the id 'Total'"),
        ("u,v\n1,2\n#N/A,3\n", "line 3: the id '#N/A'"),
        ("from,to\nal,bo\n#REF!,bo\n", "line 3: the id '#REF!'"),
        ("1,2\n1.23457E+15,3\n", "line 2: .*what a spreadsheet leaves"),
        ("from,to\nal,bo\nfrom,to\n", "line 3: the header is here again"),
        ('from,to\n"al,bo\nbo",cy\n', "line 2: .*a quote left open"),
        ("from,to\nid,id\n1,2\n2,3\n", "line 2: the id 'id' is not a number"),
        ("from,to,2019\nal,bo,1\nbo,cy,2\n", "line 1: .*may be a header"),
        ("from,to\nZo\u00eb,Zoe\u0308\n", "spelt almost alike"),
        ("1,2\n#####,3\n", "'#####,3' may be a comment or an edge"),
        ("manager,report\n", "may be a header"),
        ("caller,callee,source,target\n1,2,3,4\n", "cannot tell which"),
        ("0.5 1 2\n", "line 1: the id '0.5' is a fraction"),
        ('1,2,1\n2,3,"0,5"\n', "line 2: the weight '0,5'"),
        ("1;2;7\n2;3;1.048\n", "line 2: '1.048' may have a decimal mark or a thousands separator"),
        ("1;2;7\n2;3;1,048\n", "line 2: '1,048' may have a decimal mark or a thousands separator"),
        ("from;to\n1;2\n2;1.000\n", "line 3: the id '1.000' may have a thousands separator"),
        ('from,to\n"1,000",7\n7,"2,000"\n', "line 2: the id '1,000' may have a thousands separator"),
        ("from,to\nAda\u00a0Park,Ben\nBen,Ada Park\n", "spelt almost alike"),
        ("from,to\nAda\u200b,Ben\nBen,Ada\n", "spelt almost alike"),
        ("% sym dynamic\n1 2 3 100\n", "line 2: a dynamic network has .* not 3"),
        ("% sym unweighted\n% 1 3 3\n1 7\n", "counts 3 nodes"),
        ("% sym unweighted\n% 1 99999999999 99999999999\n1 7\n", "at most"),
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
