"""Read a graph from a NumPy archive of named arrays."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastgat.data.graph_data import MASKS, GraphData, csr_features
from fastgat.data.matrix import read_scipy_npz
from fastgat.graph import Graph

_CSR_KEYS = ("x_data", "x_indices", "x_indptr", "x_shape")
_PER_NODE = ("x", "y", "batch", *MASKS)
_PER_EDGE = ("edge_weight", "edge_attr")
_KEYS = ("edge_index", "num_nodes", "num_src", "num_dst", *_CSR_KEYS, *_PER_NODE, *_PER_EDGE)

Arrays = dict[str, np.ndarray]


def read_npz(path: Path) -> GraphData:
    """Read `edge_index` and whichever other known arrays the archive holds, or else SciPy's matrix."""
    arrays = _read_arrays(path)
    return _assemble(arrays) if arrays else read_scipy_npz(path)


def _read_arrays(path: Path) -> Arrays:
    arrays = {}
    part = "not an .npz archive, or one cut short"
    with path.open("rb") as file:
        try:
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
            names = archive.files
            for key in (key for key in _KEYS if key in names):
                part = f"cannot read {key}"
                arrays[key] = np.asarray(archive[key])
        except Exception as error:  # Damage surfaces from zipfile, zlib and NumPy, which share no base class.
            raise ValueError(f"{part} ({error})") from None
    if "edge_index" not in arrays:
        if {"format", "shape", "data"} <= set(names):
            return {}
        raise ValueError(f"no array named edge_index; it has {', '.join(names) or 'no arrays'}")
    return arrays


def _assemble(arrays: Arrays) -> GraphData:
    fields = {key: _floats(arrays, key) for key in _PER_EDGE if key in arrays}
    fields |= {key: _mask(arrays, key) for key in MASKS if key in arrays}
    if any(key in arrays for key in ("x", *_CSR_KEYS)):
        fields["x"] = _features(arrays)
    if "y" in arrays:
        fields["y"] = _floats(arrays, "y") if arrays["y"].dtype.kind == "f" else _integers(arrays, "y")
    if "batch" in arrays:
        fields["batch"] = _integers(arrays, "batch")
    for key, tensor in fields.items():
        if tensor.ndim == 0:
            raise ValueError(f"{key} must be an array, got a single number")
        if key in ("edge_weight", "batch") and tensor.ndim != 1:
            raise ValueError(f"{key} must have one dimension, got shape {list(tensor.shape)}")

    graph, node_ids = _graph(arrays, fields)
    _check_lengths(fields, graph)
    return GraphData(
        graph=graph,
        node_ids=node_ids,
        class_names=None,
        name="graph",
        bipartite="num_src" in arrays,
        **fields,
    )


def _graph(arrays: Arrays, fields: dict[str, Tensor]) -> tuple[Graph, np.ndarray | None]:
    edge_index = _integers(arrays, "edge_index")
    if edge_index.ndim != 2 or len(edge_index) != 2:
        raise ValueError(f"edge_index must have shape [2, E], got {list(edge_index.shape)}")
    if "num_src" in arrays or "num_dst" in arrays:
        return Graph.from_edge_index(edge_index, (_count(arrays, "num_src"), _count(arrays, "num_dst"))), None
    if "num_nodes" in arrays:
        return Graph.from_edge_index(edge_index, _count(arrays, "num_nodes")), None
    for key in ("batch", *_PER_NODE):
        if key in fields:
            return Graph.from_edge_index(edge_index, len(fields[key])), None
    # Nothing says how many nodes there are, so the nodes are those that the edges name.
    ids, edge_index = edge_index.unique(return_inverse=True)
    renumbered = not torch.equal(ids, torch.arange(len(ids)))
    return Graph.from_edge_index(edge_index, len(ids)), ids.numpy() if renumbered else None


def _check_lengths(fields: dict[str, Tensor], graph: Graph) -> None:
    for key, tensor in fields.items():
        unit, lengths = (
            ("edges", {graph.num_edges}) if key in _PER_EDGE else ("nodes", {graph.num_src, graph.num_dst})
        )
        labels_graphs = key == "y" and "batch" in fields and len(tensor) == len(fields["batch"].unique())
        if len(tensor) not in lengths and not labels_graphs:
            expected = " + ".join(map(str, sorted(lengths)))
            raise ValueError(f"{key} has {len(tensor)} rows, but the graph has {expected} {unit}")


def _features(arrays: Arrays) -> Tensor:
    if "x" in arrays:
        if arrays["x"].ndim != 2:
            raise ValueError(f"x must have shape [nodes, features], got {list(arrays['x'].shape)}")
        return _floats(arrays, "x")
    if missing := [key for key in _CSR_KEYS if key not in arrays]:
        raise ValueError(f"sparse features also need {', '.join(missing)}")
    values = _floats(arrays, "x_data")
    columns, starts, shape = (_integers(arrays, key) for key in _CSR_KEYS[1:])
    if shape.shape != (2,) or shape.min() < 0 or shape.max() >= 2**31:
        raise ValueError(f"x_shape must be [nodes, features], got {shape.tolist()}")
    height, width = shape.tolist()
    if values.ndim != 1 or columns.shape != values.shape:
        raise ValueError("x_data and x_indices must be vectors of the same length")
    if (
        starts.shape != (height + 1,)
        or starts[0] != 0
        or starts[-1] != len(values)
        or (starts.diff() < 0).any()
    ):
        raise ValueError(f"x_indptr must rise from 0 to {len(values)} in {height + 1} entries")
    if len(outside := columns[(columns < 0) | (columns >= width)]):
        raise ValueError(f"x_indices names column {int(outside[0])}, but x_shape gives {width} columns")
    return csr_features(torch.repeat_interleave(starts.diff()), columns, values, (height, width))


def _integers(arrays: Arrays, key: str) -> Tensor:
    array = arrays[key]
    if array.dtype.kind not in "biu" and array.size:
        raise ValueError(f"{key} must hold integers, got {array.dtype}")
    return torch.from_numpy(array.astype(np.int64, order="C"))


def _floats(arrays: Arrays, key: str) -> Tensor:
    array = arrays[key]
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{key} must hold real numbers, got {array.dtype}")
    return torch.from_numpy(array.astype(np.float32, order="C", copy=False))


def _mask(arrays: Arrays, key: str) -> Tensor:
    array = arrays[key]
    if array.dtype.kind not in "biuf" or not np.isin(array, (0, 1)).all():
        raise ValueError(f"{key} must hold True or False for each node, not node ids or other values")
    return torch.from_numpy(array.astype(bool, order="C"))


def _count(arrays: Arrays, key: str) -> int:
    if key not in arrays:
        raise ValueError(f"a bipartite graph needs num_src and num_dst, and {key} is missing")
    count = _integers(arrays, key)
    if count.numel() != 1:
        raise ValueError(f"{key} must be one number, got shape {list(count.shape)}")
    return int(count)
