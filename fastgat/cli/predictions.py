"""The files that `fastgat predict` writes."""

import csv
import io
import itertools
from collections.abc import Iterable, Sequence
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from fastgat.cli.encoding import Encoding
from fastgat.data.text import is_number

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "＝", "＋", "－", "＠")
# Rows of attention are turned into text this many at a time, which bounds the memory that it takes.
_CHUNK = 2**14


def write_answers(
    file: BinaryIO, ids: list[str], encoding: Encoding, logits: Tensor, class_weights: Sequence[float] | None
) -> None:
    """Each node's class and its probability, or its quantity."""
    columns: dict[str, Iterable[str]] = {"id": map(_as_text, ids)}
    if encoding.quantity:
        columns["value"] = map(str, encoding.quantity.in_units(logits).tolist())
    else:
        names = list(map(_as_text, encoding.class_names))
        labels = logits.argmax(dim=1)
        columns["label"] = (names[label] for label in labels.tolist())
        # A weighted loss teaches weight × probability. That picks the label, so that a rare class is found,
        # but would overstate its probability.
        logits = logits if class_weights is None else logits - logits.new_tensor(class_weights).log()
        columns["probability"] = _numbers(logits.softmax(dim=1).gather(1, labels.unsqueeze(1)).squeeze(1))
    _write_csv(file, list(columns), zip(*columns.values(), strict=True))


def write_attention(file: BinaryIO, ids: list[str], edge_index: Tensor, layers: list[Tensor]) -> None:
    """A row for each edge, and a column for each head of each layer."""
    heads = [f"layer{n + 1}_head{h + 1}" for n, layer in enumerate(layers) for h in range(layer.shape[1])]
    names = list(map(_as_text, ids))
    chunks = zip(edge_index.T.split(_CHUNK), torch.cat(layers, dim=1).split(_CHUNK), strict=True)
    edges = itertools.chain.from_iterable(
        zip(ends.tolist(), weights.tolist(), strict=True) for ends, weights in chunks
    )
    rows = ([names[src], names[dst], *(f"{w:.7g}" for w in weights)] for (src, dst), weights in edges)
    _write_csv(file, ["source", "target", *heads], rows)


def write_embeddings(file: BinaryIO, embeddings: Tensor) -> None:
    # Given a file, `np.save` needs to seek in it, and loses the cause of a failed write.
    array = embeddings.contiguous().numpy()
    np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
    file.write(array.data)


def _numbers(values: Tensor) -> Iterable[str]:
    return (f"{value:.7g}" for value in values.tolist())


def _as_text(cell: str) -> str:
    """The cell, with an apostrophe if a spreadsheet would run it as a formula.

    A negative number gets none.
    """
    is_formula = cell.startswith(_FORMULA_STARTS) and not (cell[0] == "-" and is_number(cell))
    return "'" + cell if is_formula else cell


def _write_csv(file: BinaryIO, header: list[str], rows: Iterable[Sequence[str]]) -> None:
    text = io.TextIOWrapper(file, encoding="utf-8", newline="")
    csv.writer(text, lineterminator="\n").writerows(itertools.chain([header], rows))
    text.detach()
