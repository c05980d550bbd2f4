"""What a caller can tell the readers."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

Column = str | int
PathLike = str | os.PathLike[str]
TASKS = ("classification", "regression")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `load_graph`, and those that the commands add.

    Attributes:
        edge_attr: Columns of an edge list to read as `edge_attr`.
        labelled: Read the labels and the split. A prediction needs neither, and takes `features` by name.
        text_features: Which of `features` are text, by their place, if training has settled that.
        padded_ids: Keep an edge list's `007` in `node_ids`, as a table's is kept.
        konect_header: Act on `sym` and `dynamic`. Checkpoints of formats 1 and 2 were trained without.
    """

    undirected: bool = False
    nodes: PathLike | Sequence[PathLike] | None = None
    columns: Sequence[Column] | None = None
    header: bool | None = None
    bipartite: bool | None = None
    node_id: Column | None = None
    label: Column | None = None
    features: Sequence[Column] | None = None
    split: Column | None = None
    task: str | None = None
    unlabelled: Sequence[str | float] | None = None
    edge_attr: Sequence[Column] | None = None
    labelled: bool = True
    text_features: Sequence[int] | None = None
    padded_ids: bool = False
    konect_header: bool = True

    def __post_init__(self) -> None:
        for name in ("header", "bipartite"):
            if not isinstance(value := getattr(self, name), bool | None):
                raise TypeError(f"{name} must be True, False or None, got {value!r}")
        for name in ("node_id", "label", "split"):
            if not isinstance(value := getattr(self, name), str | Integral | None):
                raise TypeError(f"{name} must be a column's name or position, got {value!r}")
        for name in ("columns", "features"):
            is_list = isinstance(value := getattr(self, name), list | tuple | range)
            if value is not None and not (is_list and all(isinstance(c, str | Integral) for c in value)):
                raise TypeError(f"{name} must be a list of columns' names or positions, got {value!r}")
        if self.columns is not None and len(self.columns) not in (2, 3):
            raise ValueError(f"{option('columns')} takes source, target and maybe weight, got {self.columns}")
        if self.task not in (None, *TASKS):
            raise ValueError(f"task must be {' or '.join(map(repr, TASKS))}, got {self.task!r}")
        if not isinstance(self.unlabelled, list | tuple | set | None):
            raise TypeError(f"unlabelled must be a list of spellings, got {self.unlabelled!r}")

    @property
    def tables(self) -> list[PathLike]:
        return [self.nodes] if isinstance(self.nodes, str | os.PathLike) else list(self.nodes or ())

    def refuse(self, names: Sequence[str], reason: str) -> None:
        """Raise if one of these options was given, since it would be ignored."""
        for name in names:
            if getattr(self, name) is not None:
                raise ValueError(f"{option(name)} {reason}")


def option(name: str) -> str:
    """An option as both Python and the command spell it."""
    flag = name.replace("_", "-")
    if name in ("header", "bipartite"):
        return f"{name}=True or False (--{flag} or --no-{flag})"
    return f"{name}= (--{flag})"
