"""Read a graph from a NumPy archive of named arrays."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastgat.data.graph_data import MASKS, GraphData, as_float32, csr_features
from fastgat.data.ids import kept_ids
from fastgat.data.matrix import read_scipy_npz
from fastgat.graph import Graph

_CSR = ("data", "indices", "indptr", "shape")
_PER_NODE = ("x", "y", "batch", *MASKS)
_PER_EDGE = ("edge_weight", "edge_attr")
_SIZES = ("num_nodes", "num_src", "num_dst")
_KEYS = ("edge_index", *_SIZES, *(f"x_{part}" for part in _CSR), *_PER_NODE, *_PER_EDGE)
# Our name for each array of the public layouts: those of gnn-benchmark, heterophilous-graphs and MUSAE.
_PUBLIC = {
    **{f"adj{mark}{part}": f"adj_{part}" for mark in ("_", "_matrix.") for part in _CSR},
    **{f"attr{mark}{part}": f"x_{part}" for mark in ("_", "_matrix.") for part in _CSR},
    **dict.fromkeys(("attr_matrix", "node_features", "features"), "x"),
    **dict.fromkeys(("labels", "node_labels", "target"), "y"),
    **{f"{mask}s": mask for mask in MASKS},
    "edges": "edges",
}

Arrays = dict[str, np.ndarray]


def read_npz(path: Path) -> GraphData:
    """Read `edge_index` and whichever other known arrays the archive holds, or else SciPy's matrix."""
    arrays = _read_arrays(path)
    return _assemble(arrays | _public_edges(arrays)) if arrays else read_scipy_npz(path)


def _read_arrays(path: Path) -> Arrays:
    arrays: Arrays = {}
    part = "not an .npz archive, or one cut short"
    with path.open("rb") as file:
        try:
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
            names = archive.files
            known = {key: key for key in _KEYS} | ({} if "edge_index" in names else _PUBLIC)
            for name in (name for name in known if name in names):
                part = f"cannot read {name}"
                array = np.asarray(archive[name])
                arrays.setdefault(known[name], array.T if name.endswith("_masks") else array)
        except Exception as error:  # Damage surfaces from zipfile, zlib and NumPy, which share no base class.
            raise ValueError(f"{part} ({error})") from None
    if not arrays.keys() & {"edge_index", "edges", "adj_indices"}:
        if {"format", "shape", "data"} <= set(names):
            return {}
        raise ValueError(f"no array named edge_index; it has {', '.join(names) or 'no arrays'}")
    return arrays


def _public_edges(arrays: Arrays) -> Arrays:
    """Our arrays for a list of pairs, or for an adjacency in CSR whose edges run from row to column."""
    if "edges" in arrays:
        if arrays["edges"].shape[1:] != (2,):
            raise ValueError(f"edges must have shape [E, 2], got {list(arrays['edges'].shape)}")
        return {"edge_index": _integers(arrays, "edges").numpy().T}
    if "edge_index" in arrays:
        return {}
    matrix = _csr(arrays, "adj").to_sparse_coo()
    kept, (height, width) = matrix.values() != 0, matrix.shape
    sizes = {"num_nodes": height} if height == width else {"num_src": height, "num_dst": width}
    found = {"edge_index": matrix.indices()[:, kept], "edge_weight": matrix.values()[kept], **sizes}
    return {key: np.asarray(value) for key, value in found.items()}


def _assemble(arrays: Arrays) -> GraphData:
    fields = {key: _floats(arrays, key) for key in _PER_EDGE if key in arrays}
    fields |= {key: _mask(arrays, key) for key in MASKS if key in arrays}
    if "x" in arrays:
        if arrays["x"].ndim != 2:
            raise ValueError(f"x must have shape [nodes, features], got {list(arrays['x'].shape)}")
        fields["x"] = _floats(arrays, "x")
    elif any(f"x_{part}" in arrays for part in _CSR):
        fields["x"] = _csr(arrays, "x")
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
    parts: dict[str, Any] = {"node_ids": node_ids, "bipartite": "num_src" in arrays, **fields}
    return GraphData(graph=graph, **parts)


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
    return Graph.from_edge_index(edge_index, len(ids)), kept_ids(ids.numpy())


def _check_lengths(fields: dict[str, Tensor], graph: Graph) -> None:
    for key, tensor in fields.items():
        unit, lengths = (
            ("edges", {graph.num_edges}) if key in _PER_EDGE else ("nodes", {graph.num_src, graph.num_dst})
        )
        labels_graphs = key == "y" and "batch" in fields and len(tensor) == len(fields["batch"].unique())
        if len(tensor) not in lengths and not labels_graphs:
            expected = " + ".join(map(str, sorted(lengths)))
            raise ValueError(f"{key} has {len(tensor)} rows, but the graph has {expected} {unit}")


def _csr(arrays: Arrays, name: str) -> Tensor:
    keys = [f"{name}_{part}" for part in _CSR]
    if missing := [key for key in keys if key not in arrays]:
        raise ValueError(f"the arrays of a sparse {name} also need {', '.join(missing)}")
    values = _floats(arrays, keys[0])
    columns, starts, shape = (_integers(arrays, key) for key in keys[1:])
    if shape.shape != (2,) or shape.min() < 0 or shape.max() >= 2**31:
        raise ValueError(f"{name}_shape must be [rows, columns], got {shape.tolist()}")
    height, width = shape.tolist()
    if values.ndim != 1 or columns.shape != values.shape:
        raise ValueError(f"{name}_data and {name}_indices must be vectors of the same length")
    has_ends = starts.shape == (height + 1,) and starts[0] == 0 and starts[-1] == len(values)
    if not has_ends or (starts.diff() < 0).any():
        raise ValueError(f"{name}_indptr must rise from 0 to {len(values)} in {height + 1} entries")
    if len(outside := columns[(columns < 0) | (columns >= width)]):
        raise ValueError(f"{name}_indices names column {int(outside[0])}, but there are {width} columns")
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
    return as_float32(array, key)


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
