"""DictionaryLookup: a task that one GATv2 head solves and one GAT head cannot.

It is from section 4.1 of "How Attentive are Graph Attention Networks?" (arXiv 2105.14491). A graph has k key
nodes, each with an attribute and a value, and k query nodes, each with an attribute alone. Every query
attends to every key, and must name the value of the key that has its attribute. Graphs differ in which value
goes with which attribute. GAT ranks the keys in the same order for every query; GATv2 need not.
"""

import argparse
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastgat import Graph
from fastgat.nn import GraphAttention, GraphAttentionV2

LAYERS = {"GAT": GraphAttention, "GATv2": GraphAttentionV2}
MAX_GRAPHS = 10_000
BATCH = 16
WIDTH = 64
RATE = 0.005
# Without label smoothing, attention often hardens on a wrong key early, and then gets no gradient.
LABEL_SMOOTHING = 0.3


class Lookup(nn.Module):
    """Embeddings, one attention head and a linear classifier."""

    def __init__(self, layer: type[nn.Module], k: int) -> None:
        super().__init__()
        self.attribute = nn.Embedding(k, WIDTH)
        self.value = nn.Embedding(k, WIDTH)
        self.attention = layer((WIDTH, WIDTH), WIDTH, self_loops=False)
        self.classify = nn.Linear(WIDTH, k)
        self.graph = Graph.from_edge_index(torch.cartesian_prod(torch.arange(k), torch.arange(k)).t(), k)

    def forward(self, values: Tensor) -> Tensor:
        """From the keys' values [graphs, k] to the queries' logits [graphs, k, k]. Node i has attribute i."""
        keys = F.relu(self.attribute.weight + self.value(values))
        queries = F.relu(self.attribute.weight).expand_as(keys)
        return self.classify(F.relu(self.attention((keys, queries), self.graph)))


def make_graphs(k: int) -> tuple[Tensor, Tensor]:
    """Distinct assignments of values to attributes: four fifths to train on, and the rest held out."""
    values = torch.rand(MAX_GRAPHS, k).argsort().unique(dim=0)
    values = values[torch.randperm(len(values))]
    cut = 4 * len(values) // 5
    return values[:cut], values[cut:]


def train(model: Lookup, graphs: Tensor, steps: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        values = graphs[torch.randint(len(graphs), (BATCH,))]
        optimizer.zero_grad()
        F.cross_entropy(
            model(values).flatten(0, 1), values.flatten(), label_smoothing=LABEL_SMOOTHING
        ).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def accuracy(model: Lookup, graphs: Tensor) -> float:
    """The share of queries that name the right value."""
    right = sum(int((model(values).argmax(-1) == values).sum()) for values in graphs.split(256))
    return right / graphs.numel()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("-k", type=int, default=10, help="keys in each graph (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=600, help="training steps (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="for data and weights (default: %(default)s)")
    options = parser.parse_args(arguments)
    if options.k < 3 or options.steps < 1:
        parser.error("-k must be at least 3, and --steps at least 1")

    torch.manual_seed(options.seed)
    seen, held_out = make_graphs(options.k)
    print(f"k = {options.k}: {len(seen)} training graphs, {len(held_out)} held out")
    for name, layer in LAYERS.items():
        model = Lookup(layer, options.k)
        train(model, seen, options.steps)
        scores = f"training {accuracy(model, seen):7.2%}   held out {accuracy(model, held_out):7.2%}"
        print(f"{name:5}  one head   {scores}")


if __name__ == "__main__":
    main()
