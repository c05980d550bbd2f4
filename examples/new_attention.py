"""A new attention in ten lines, trained on a citation graph beside its twin in plain PyTorch.

Each channel has its own weights, which a small network finds from the two nodes' difference and product.

    python examples/new_attention.py cora.npz
"""

import argparse
import statistics
from collections.abc import Sequence
from time import perf_counter

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastgat


class ContrastAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.contrast, self.agreement = nn.Linear(width, width), nn.Parameter(torch.ones(width))

    def message(self, x_i: Tensor, x_j: Tensor) -> Tensor:
        return fastgat.edge_softmax(torch.tanh(self.contrast(x_i - x_j) + self.agreement * x_i * x_j)) * x_j

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return fastgat.propagate(self.message, edge_index, x=x)


class PlainTwin(ContrastAttention):
    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        src, dst = edge_index
        x_i, x_j = x.index_select(0, dst), x.index_select(0, src)
        mass = torch.tanh(self.contrast(x_i - x_j) + self.agreement * x_i * x_j).exp()
        total = torch.zeros_like(x).index_add(0, dst, mass)
        return torch.zeros_like(x).index_add(0, dst, mass / total.index_select(0, dst) * x_j)


class Model(nn.Module):
    def __init__(
        self, attention: type[ContrastAttention], features: int, classes: int, width: int = 64
    ) -> None:
        super().__init__()
        self.encode, self.decode = nn.Linear(features, width), nn.Linear(width, classes)
        self.layers = nn.ModuleList(attention(width) for _ in range(2))

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = self.encode(x)
        for layer in self.layers:
            x = layer(fastgat.feature_dropout(F.elu(x), 0.6, self.training), edge_index)
        return self.decode(x)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", help="a graph with features, labels and a split, such as cora.npz")
    parser.add_argument("--epochs", type=int, default=50, help="default: 50")
    arguments = parser.parse_args(argv)
    if arguments.epochs < 1:
        parser.error("--epochs must be at least 1")
    data = fastgat.load_graph(arguments.file)
    if data.x is None or data.y is None or data.train_mask is None or data.test_mask is None:
        parser.error(f"{arguments.file} needs features, labels, and a training and a test set")
    x, y = data.x.to_dense().float(), data.y
    edge_index = fastgat.Graph.from_edge_index(data.graph.edge_index, len(x), self_loops=True).edge_index

    print(f"{'model':<13}{'ms a step':>9}{'last loss':>11}{'test accuracy':>15}")
    for name, attention in (("plain", PlainTwin), ("propagate", ContrastAttention)):
        torch.manual_seed(0)
        model, seconds = Model(attention, x.shape[1], int(y.max()) + 1), []
        optimizer = torch.optim.Adam(model.parameters(), 0.005, weight_decay=5e-3)
        for _ in range(arguments.epochs):
            start = perf_counter()
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x, edge_index)[data.train_mask], y[data.train_mask])
            loss.backward()
            optimizer.step()
            seconds.append(perf_counter() - start)
        with torch.no_grad():
            accuracy = (model.eval()(x, edge_index).argmax(1) == y)[data.test_mask].float().mean()
        print(f"{name:<13}{1e3 * statistics.median(seconds):9.1f}{loss.item():11.4f}{100 * accuracy:15.1f}")


if __name__ == "__main__":
    main()
