"""Time a training step of a user-written pyGAT model, before and after `fastgat.accelerate`.

python benchmarks/accelerate.py path/to/cora.npz
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastgat
from fastgat.bench.timing import interleave

RATE = 0.6


class Head(nn.Module):
    """One dense head. With `pairs` it builds the N×N×2D tensor of pyGAT's 2020 form."""

    def __init__(self, in_features: int, width: int, elu: bool, pairs: bool) -> None:
        super().__init__()
        self.W = nn.Parameter(nn.init.xavier_uniform_(torch.empty(in_features, width)))
        self.a = nn.Parameter(nn.init.xavier_uniform_(torch.empty(2 * width, 1)))
        self.elu, self.pairs = elu, pairs

    def forward(self, x: Tensor, adj: Tensor) -> Tensor:
        value = x.mm(self.W)
        nodes, width = value.shape
        if self.pairs:
            both = torch.cat([value.repeat_interleave(nodes, 0), value.repeat(nodes, 1)], 1)
            scores = (both @ self.a).view(nodes, nodes)
        else:
            scores = value @ self.a[:width] + (value @ self.a[width:]).T
        weights = torch.where(adj > 0, F.leaky_relu(scores, 0.2), -9e15).softmax(1)
        out = F.dropout(weights, RATE, self.training) @ value
        return F.elu(out) if self.elu else out


class Model(nn.Module):
    def __init__(self, in_features: int, classes: int, pairs: bool) -> None:
        super().__init__()
        self.heads = nn.ModuleList(Head(in_features, 8, True, pairs) for _ in range(8))
        self.last = Head(64, classes, False, pairs)

    def forward(self, x: Tensor, adj: Tensor) -> Tensor:
        x = F.dropout(x, RATE, self.training)
        x = torch.cat([head(x, adj) for head in self.heads], 1)
        return F.elu(self.last(F.dropout(x, RATE, self.training), adj)).log_softmax(1)


def stepper(model: nn.Module, x: Tensor, adj: Tensor, y: Tensor) -> Callable[[], None]:
    optimizer = torch.optim.Adam(model.train().parameters(), lr=0.005, weight_decay=5e-4)

    def step() -> None:
        optimizer.zero_grad()
        F.nll_loss(model(x, adj), y).backward()
        optimizer.step()

    return step


def seconds(step: Callable[[], None]) -> float:
    start = perf_counter()
    step()
    return perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("graph", help="a file or folder for fastgat.load_graph, with features and labels")
    parser.add_argument("--pairs", action="store_true", help="use the 2020 form of the layer")
    parser.add_argument("--budget", type=float, default=20.0, help="seconds of timing (default 20)")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    data = fastgat.load_graph(arguments.graph, undirected=True)
    if data.x is None or data.y is None:
        parser.error(f"{arguments.graph} has no features or no labels")
    x, y = F.normalize(data.x.to_dense().float(), p=1), data.y
    src, dst = data.graph.edge_index
    adj = torch.eye(len(x)).index_put_((dst, src), torch.ones(()))
    original = Model(x.shape[1], int(y.max()) + 1, arguments.pairs).eval()
    models = {"original": original, "accelerated": fastgat.accelerate(copy.deepcopy(original), (x, adj))}
    with torch.no_grad():
        torch.testing.assert_close(models["accelerated"](x, adj), original(x, adj))

    timers = {name: partial(seconds, stepper(model, x, adj, y)) for name, model in models.items()}
    for warm_up in timers.values():
        warm_up()
    medians = {name: median(samples) for name, samples in interleave(timers, arguments.budget).items()}
    print(f"\n{len(x)} nodes, {torch.get_num_threads()} threads")
    for name, time in medians.items():
        print(f"{name:<12}{1e3 * time:9.1f} ms a step{medians['original'] / time:8.1f}×")


if __name__ == "__main__":
    main()
