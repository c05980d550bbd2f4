"""Time hand-written attention layers before and after `fastgat.accelerate`, at small sizes.

python benchmarks/hand_written.py                 # the layers below
python benchmarks/hand_written.py my_layers.py    # its LAYERS: {name: make(nodes, seed) -> (module, args)}
"""

import argparse
import copy
import importlib
import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from time import perf_counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastgat
from fastgat.bench.timing import interleave

FEATURES, HEADS, WIDTH, DEGREE = 16, 4, 8, 8


class Projections(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.att = (
            nn.Linear(FEATURES, 3 * HEADS * WIDTH),
            nn.Parameter(torch.randn(2, HEADS, WIDTH)),
        )

    def heads(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.project(x).view(len(x), 3, HEADS, WIDTH).unbind(1)

    def mixed(self, scores: Tensor, adj: Tensor, value: Tensor) -> Tensor:
        weights = scores.masked_fill(adj[..., None] == 0, -1e9).softmax(1)
        return torch.einsum("ijh,jhd->ihd", F.dropout(weights, 0.3, self.training), value)


class OneHead(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.row, self.column = nn.Linear(FEATURES, 32), nn.Linear(32, 1), nn.Linear(32, 1)

    def attention(self, x: Tensor, adj: Tensor | None) -> tuple[Tensor, Tensor]:
        z = self.project(x)
        scores = F.leaky_relu(self.row(z) + self.column(z).T, 0.2)
        return (scores if adj is None else torch.where(adj > 0, scores, -9e15)).softmax(1), z

    def forward(self, x: Tensor, adj: Tensor) -> Any:
        weights, z = self.attention(x, adj)
        return weights @ z


class OneHeadNoMask(OneHead):
    def forward(self, x: Tensor, adj: Tensor) -> Tensor:
        weights, z = self.attention(x, None)
        return weights @ z


class OneHeadWithWeights(OneHead):
    def forward(self, x: Tensor, adj: Tensor) -> tuple[Tensor, Tensor]:
        weights, z = self.attention(x, adj)
        return weights @ z, weights


class OneHeadDropout(OneHead):
    def __init__(self) -> None:
        super().__init__()
        self.drop = nn.Dropout(0.3)

    def forward(self, x: Tensor, adj: Tensor) -> Tensor:
        weights, z = self.attention(x, adj)
        return self.drop(weights) @ z


class DenseGat(Projections):
    def forward(self, x: Tensor, adj: Tensor) -> Tensor:
        value = self.heads(x)[0]
        own, other = (value * self.att[:, None]).sum(-1)
        return self.mixed(F.leaky_relu(own[:, None] + other, 0.2), adj, value)


class DenseV2(Projections):
    def forward(self, x: Tensor, adj: Tensor) -> Tensor:
        own, other, _ = self.heads(x)
        return self.mixed((F.leaky_relu(own[:, None] + other, 0.2) * self.att[0]).sum(-1), adj, other)


class DenseDot(Projections):
    def forward(self, x: Tensor, adj: Tensor) -> Tensor:
        query, key, value = self.heads(x)
        return self.mixed(torch.einsum("ihc,jhc->ijh", query, key) / math.sqrt(WIDTH), adj, value)


class EdgeDot(Projections):
    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        (query, key, value), (src, dst) = self.heads(x), edge_index
        scores = (query[dst] * key[src]).sum(-1) / math.sqrt(WIDTH)
        zeros, spread = x.new_zeros(len(x), HEADS), dst[:, None].expand_as(scores)
        mass = (
            scores - zeros.scatter_reduce(0, spread, scores.detach(), "amax", include_self=False)[dst]
        ).exp()
        weights = mass / zeros.index_add(0, dst, mass)[dst]
        return torch.zeros_like(value).index_add(0, dst, weights[..., None] * value[src])


def _make(kind: type[nn.Module], nodes: int, seed: int) -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    torch.manual_seed(seed)
    x, edge_index = (
        torch.randn(nodes, FEATURES, requires_grad=True),
        torch.randint(nodes, (2, DEGREE * nodes)),
    )
    return kind(), (
        x,
        edge_index if kind is EdgeDot else torch.eye(nodes).index_put_((*edge_index,), x.new_ones(())),
    )


_KINDS = OneHead, OneHeadNoMask, OneHeadWithWeights, OneHeadDropout, DenseGat, DenseV2, DenseDot, EdgeDot
LAYERS = {kind.__name__: partial(_make, kind) for kind in _KINDS}


def first(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


def seconds(layer: nn.Module, args: tuple[Any, ...], is_training: bool) -> float:
    start = perf_counter()
    with torch.set_grad_enabled(is_training):
        out = first(layer(*args))
    if is_training:
        out.sum().backward()
    return perf_counter() - start


def cell(
    make: Callable[..., Any], nodes: int, is_training: bool, budget: float
) -> tuple[float, float, float]:
    """The original's time, the accelerated one's, and that of its first call."""
    layer, args = make(nodes, 0)
    fast = fastgat.accelerate(copy.deepcopy(layer), verbose=False)
    first_call = seconds(fast.train(is_training), args, is_training)
    with torch.no_grad():
        torch.testing.assert_close(
            first(fast.eval()(*args)), first(layer.eval()(*args)), rtol=1e-3, atol=1e-4
        )
    timers = {own.train(is_training): partial(seconds, own, args, is_training) for own in (layer, fast)}
    samples = interleave(timers, budget)  # type: ignore[arg-type]
    return median(samples[layer]), median(samples[fast]), first_call  # type: ignore[index]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("layers", nargs="?", type=Path, help="a Python file that defines LAYERS")
    parser.add_argument("--nodes", type=int, nargs="+", default=[8, 32, 128, 400])
    parser.add_argument("--only", nargs="+", help="the names of the layers to time")
    parser.add_argument("--budget", type=float, default=0.25, help="seconds for each cell (default 0.25)")
    arguments = parser.parse_args()
    layers = LAYERS
    if arguments.layers:
        sys.path.insert(0, str(arguments.layers.parent))
        layers = importlib.import_module(arguments.layers.stem).LAYERS

    columns = [(nodes, is_training) for is_training in (True, False) for nodes in arguments.nodes]
    print(f"Gain, and in brackets the added µs where it is under 1. {torch.get_num_threads()} threads.")
    print(
        f"{'':<24}"
        + "".join(f"{('step' if own else 'infer') + f' {n}':>13}" for n, own in columns)
        + "  first call"
    )
    rows = []
    for name in arguments.only or layers:
        cells = [cell(layers[name], *column, arguments.budget) for column in columns]
        rows.append([before / after for before, after, _ in cells])
        shown = [f"{a / b:.2f}" + (f" ({1e6 * (b - a):.0f})" if b > a else "") for a, b, _ in cells]
        print(
            f"{name:<24}" + "".join(f"{own:>13}" for own in shown) + f"{max(c[2] for c in cells):10.1f} s",
            flush=True,
        )
    print(
        f"{'geometric mean':<24}" + "".join(f"{geometric_mean(own):13.2f}" for own in zip(*rows, strict=True))
    )


if __name__ == "__main__":
    main()
