"""Public datasets by name, such as `Planetoid/Cora`, through PyG's loaders."""

import contextlib
import sys
from pathlib import Path
from typing import Any

import torch

from fastgat.data.graph_data import MASKS, GraphData
from fastgat.data.text import require
from fastgat.graph import Graph

# PyG's loaders that take a folder and a name, and give one graph whose nodes have classes.
FAMILIES = (
    *("Planetoid", "CitationFull", "Amazon", "Coauthor", "WebKB", "WikipediaNetwork"),
    *("HeterophilousGraphDataset", "AttributedGraphDataset", "Airports"),
)


def family_of(name: str) -> str | None:
    """The loader that `FAMILY/NAME` asks for. A file or folder of that name comes first."""
    parts = Path(name).parts
    if len(parts) != 2 or Path(name).suffix or Path(name).exists():
        return None
    return next((family for family in FAMILIES if family.lower() == parts[0].lower()), None)


def read_dataset(path: Path) -> GraphData:
    pyg, family = require("torch_geometric"), family_of(str(path))
    root = Path(pyg.get_home_dir()) / str(family)
    loader = getattr(require("torch_geometric.datasets"), str(family))
    try:
        with contextlib.redirect_stdout(sys.stderr):  # stdout may be JSON
            data = loader(str(root), path.name)[0]
    except (AssertionError, KeyError):  # how the loaders refuse a name
        raise ValueError(f"PyG's {family} has no dataset named {path.name!r}") from None
    except Exception as error:  # from whichever HTTP client PyG uses, or from a damaged download
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"PyG could not download it to {root}, or read it there ({cause})") from None
    # Of several public splits, the first.
    masks: dict[str, Any] = {key: data[key].reshape(data.num_nodes, -1)[:, 0] for key in MASKS if key in data}
    x = data.x.float() if data.x.layout == torch.strided else data.x.float().to_sparse_csr()
    return GraphData(graph=Graph.from_edge_index(data.edge_index, data.num_nodes), x=x, y=data.y, **masks)
