"""How the nodes' features become a model's input: as a bag of words, or column by column."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fastgat.data.features import MAX_CATEGORIES
from fastgat.data.graph_data import GraphData, csr_features
from fastgat.data.tables import listed
from fastgat.data.text import folded

# Features stored dense count as a bag of words up to this share of non-zeros. Pubmed has a tenth.
_BAG_OF_WORDS_DENSITY = 0.2
# A bag of words has at least a few columns. With many, it may stand beside others, or be dense but binary.
_FEW_WORDS, MANY_WORDS = 10, 100
# A column is a measure and no word if its mean is above this, or if it varies and is seldom zero.
_WORD_MEAN, _WORD_DENSITY = 5, 0.8
# A column is skewed if its standard deviation is over this many median deviations. A normal one has 1.5.
_SKEWED = 3
# How far past the training nodes' range a number may lie, in widths of that range.
_MARGIN = 3
_QUANTILES = np.linspace(0, 1, 33)


@dataclass(frozen=True)
class Scaling:
    """What the training nodes showed of each column of `x`, by its position, in built-in types.

    Attributes:
        numbers: The mean, which fills gaps, and the standard deviation.
        limits: What a number is clipped to, so that one wild value cannot swamp its neighbours.
        quantiles: Of the skewed numbers, whose rank gets an input. Standardised, most would be alike.
        categories: The values of a text that get an input each. Any other value has zeros.
        marked: The columns whose gaps get an input.
        words: The columns that are scaled to sum to 1 for each node.
        standardised: False leaves the numbers in their units.
    """

    width: int
    standardised: bool
    words: list[int]
    numbers: dict[int, tuple[float, float]] = field(default_factory=dict)
    limits: dict[int, tuple[float, float]] = field(default_factory=dict)
    quantiles: dict[int, list[float]] = field(default_factory=dict)
    categories: dict[int, list[str]] = field(default_factory=dict)
    marked: list[int] = field(default_factory=list)

    def apply(self, data: GraphData) -> Tensor:
        x = checked(data.x).to_dense()
        if x.shape[1] != self.width:
            raise ValueError(f"the nodes have {x.shape[1]} features, and the model takes {self.width}")
        mean, std = x.new_tensor(list(self.numbers.values())).reshape(-1, 2).T
        numbers = x[:, list(self.numbers)]
        numbers = numbers.where(~numbers.isnan(), mean)
        if self.limits:
            numbers = numbers.clamp(*x.new_tensor(list(self.limits.values()), dtype=torch.float64).T.float())
        parts = [(numbers - mean) / std if self.standardised else numbers]
        for column, quantiles in self.quantiles.items():
            ranks = np.interp(x[:, column].numpy(), quantiles, (_QUANTILES - 0.5) * 12**0.5)  # variance 1
            parts.append(x.new_tensor(ranks).nan_to_num().unsqueeze(1))
        for column, known in self.categories.items():
            places = {folded(value): place for place, value in enumerate(_texts(data).get(column, ()))}
            parts.append(x[:, [column]] == x.new_tensor([places.get(folded(value), -1) for value in known]))
        parts += [x[:, self.marked].isnan(), _summing_to_one(x[:, self.words].nan_to_num())]
        return torch.cat(parts, dim=1)

    @property
    def used(self) -> list[int]:
        texts = (column for column, known in self.categories.items() if known)
        return sorted({*self.words, *self.numbers, *self.marked, *texts})

    def surprises(self, data: GraphData) -> Iterator[tuple[int, str]]:
        """The columns with values unlike those of training, and what to say of each."""
        for column, known in self.categories.items():
            keys = set(map(folded, known))
            if known and (unseen := [value for value in _texts(data)[column] if folded(value) not in keys]):
                yield column, f"the model has learnt nothing about {listed(unseen)}"
        for column, (low, high) in self.limits.items():
            values = checked(data.x)[:, column]
            if count := int(((values < low) | (values > high)).sum()):
                yield (
                    column,
                    f"{count:,} value(s) far from training's are clipped to {low:g}..{high:g}",
                )

    def treatments(self) -> list[str]:
        """What is done with each column, in words."""
        done = dict.fromkeys(self.words, "bag of words")
        done |= dict.fromkeys(self.numbers, "standardised" if self.standardised else "unscaled")
        done |= dict.fromkeys(self.quantiles, "standardised and ranked")
        for column, known in self.categories.items():
            done[column] = f"{len(known)} categories" if known else "left out (free text)"
        for column in self.marked:
            gaps = "gaps filled and marked" if column in self.numbers else "gaps marked"
            done[column] = f"{done[column]}, {gaps}" if column in done else gaps
        return [
            done.get(column, "left out (the same for all training nodes)") for column in range(self.width)
        ]


def checked(x: Tensor | None) -> Tensor:
    if x is None or x.shape[1] == 0:
        raise ValueError("there are no node features (x); for a file of edges, give them with --nodes")
    return x


def find_words(data: GraphData) -> list[int]:
    """The columns that form a bag of words. Features that are stored sparse are one."""
    x = checked(data.x)
    if x.layout != torch.strided:
        return list(range(x.shape[1]))
    filled, (lowest, highest) = x.count_nonzero(dim=0), x.aminmax(dim=0)
    varies = ((x != 0) & (x != highest)).any(dim=0)
    # A gap makes its column's mean NaN, and so no word.
    is_word = (lowest >= 0) & (x.mean(dim=0) <= _WORD_MEAN) & ~(varies & (filled > _WORD_DENSITY * len(x)))
    is_word[list(_texts(data))] = False
    words = is_word.nonzero().flatten().tolist()
    is_sparse = int(filled[is_word].sum()) <= _BAG_OF_WORDS_DENSITY * len(x) * len(words)
    if len(words) >= MANY_WORDS:
        return words if is_sparse or not varies[is_word].any() else []
    return words if is_sparse and len(words) == x.shape[1] >= _FEW_WORDS else []


def fit_scaling(data: GraphData, train: Tensor, words: list[int], standardised: bool) -> Scaling | None:
    """How to treat each column, from the training nodes. None if no column needs a treatment of its own."""
    x, texts = checked(data.x), _texts(data)
    if len(words) == x.shape[1] or not (standardised or texts or x.isnan().any()):
        return None
    if x.isinf().any():
        raise ValueError("the node features (x) hold infinity")
    scaling = Scaling(x.shape[1], standardised, words if standardised else [])
    # NumPy's sums do not depend on the number of threads, so a resumed run finds the same checksum.
    rows = x[train].T.contiguous().numpy()
    for column in sorted({*range(x.shape[1])} - {*scaling.words}):
        values = rows[column][~np.isnan(rows[column])].astype(np.float64)
        if 0 < len(values) < len(train):
            scaling.marked.append(column)
        if column in texts:
            counts = np.bincount(values.astype(np.int64))
            commonest = np.argsort(-counts, kind="stable")[:MAX_CATEGORIES]
            # A value that only one node has would just name that node.
            scaling.categories[column] = sorted(texts[column][code] for code in commonest if counts[code] > 1)
        elif len(values) and values.min() < values.max():
            scaling.numbers[column] = (float(values.mean()), float(values.std()))
            if standardised:
                _guard_against_outliers(scaling, column, values)
    is_of_use = scaling.numbers or scaling.words or scaling.marked or any(scaling.categories.values())
    if not is_of_use and texts:
        raise ValueError("no feature tells the training nodes apart; choose others with --features")
    return scaling if is_of_use else None


def _guard_against_outliers(scaling: Scaling, column: int, values: np.ndarray) -> None:
    distinct = np.unique(values)  # Else a column of mostly zeros would have no deviation.
    low, high = float(distinct[0]), float(distinct[-1])
    scaling.limits[column] = (low - _MARGIN * (high - low), high + _MARGIN * (high - low))
    if values.std() > _SKEWED * np.median(np.abs(distinct - np.median(distinct))):
        scaling.quantiles[column] = np.quantile(distinct, _QUANTILES).tolist()


def scaled_features(data: GraphData, scaling: Scaling | None, normalize: bool | None) -> tuple[Tensor, bool]:
    """The features as a model gets them, and whether each node's were scaled to sum to 1.

    A `normalize` of None does that if they are sparse and non-negative.
    """
    x = scaling.apply(data) if scaling else checked(data.x)
    stored_dense = x.layout == torch.strided
    values = x if stored_dense else x.values()
    if not values.isfinite().all():
        raise ValueError("the node features (x) hold infinity, or gaps (NaN) that training could not fill")
    sparse = not stored_dense or int(x.count_nonzero()) <= _BAG_OF_WORDS_DENSITY * x.numel()
    if normalize is None:
        normalize = scaling is None and sparse and bool((values >= 0).all())
    if not sparse:
        return _summing_to_one(x) if normalize else x, normalize
    entries = x.to_sparse_coo().coalesce()
    (rows, columns), values = entries.indices(), entries.values()
    if normalize:
        sums = values.new_zeros(len(x)).index_add(0, rows, values.abs())
        values = values / sums.clamp(min=torch.finfo(x.dtype).tiny)[rows]
    return csr_features(rows, columns, values, (x.shape[0], x.shape[1])), normalize


def _summing_to_one(x: Tensor) -> Tensor:
    """Each row over the sum of its absolute values. A node with no features keeps its zeros."""
    return x / x.abs().sum(dim=1, keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)


def _texts(data: GraphData) -> dict[int, tuple[str, ...]]:
    """`data.categories` by position."""
    categories = data.categories or {}
    return {at: categories[name] for at, name in enumerate(data.feature_names or ()) if name in categories}
