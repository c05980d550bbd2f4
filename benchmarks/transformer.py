"""Compare the test accuracy of `fastgat train --model transformer` with that of the same model in stock PyG.

Both sides get the command's data, normalisation, optimiser, early stopping and seeds. PyG's layers keep their
own biases and initial weights.

examples:
  python benchmarks/transformer.py cora.npz
  python benchmarks/transformer.py citeseer.npz --runs 10 --threads 1
"""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import TransformerConv

try:
    from fastgat.cli import arguments, train
except ModuleNotFoundError:  # A checkout that was built in place.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from fastgat.cli import arguments, train

from fastgat.bench.edges import add_loops
from fastgat.cli.checkpoint import Checkpoint
from fastgat.cli.feeds import WholeGraph
from fastgat.cli.fit import fit
from fastgat.cli.task import Task, make_task
from fastgat.data import load_graph_or_dataset

_CPU = torch.device("cpu")


class Stock(nn.Module):
    def __init__(self, task: Task, settings: dict[str, Any]) -> None:
        super().__init__()
        heads, hidden, self.dropout = settings["heads"], settings["hidden"], settings["dropout"]
        options = {"dropout": self.dropout, "root_weight": False}
        self.first = TransformerConv(task.x.shape[1], hidden, heads, **options)
        self.last = TransformerConv(heads * hidden, task.num_classes, **options)
        self.edge_index = add_loops(task.graph.edge_index.long(), task.graph.num_dst)

    def forward(self, x: Tensor, graph: Any, edge_values: None) -> Tensor:
        hidden = F.elu(self.first(self._drop(x), self.edge_index))
        return self.last(self._drop(hidden), self.edge_index)

    def _drop(self, x: Tensor) -> Tensor:
        if x.layout == torch.strided:
            return F.dropout(x, self.dropout, self.training)
        # A zero stays zero whether it is dropped or not, so only the stored entries need a draw.
        return torch.sparse_csr_tensor(
            x.crow_indices(), x.col_indices(), self._drop(x.values()), x.shape, check_invariants=False
        )


def stock_accuracy(task: Task, settings: dict[str, Any], seed: int) -> float:
    torch.manual_seed(seed)
    unsaved: Any = {"checkpoint": Checkpoint(None, {}), "save_every": settings["epochs"]}
    model, label = Stock(task, settings), f"PyG, seed {seed}"
    return fit(model, WholeGraph(task), settings, seed=seed, label=label, **unsaved).test_accuracy


def print_row(name: str, accuracies: list[float]) -> None:
    percent = [100 * accuracy for accuracy in accuracies]
    spread = f" ± {statistics.stdev(percent):.1f}" if len(percent) > 1 else ""
    runs = ", ".join(f"{value:.1f}" for value in percent)
    print(f"| {name} | {statistics.fmean(percent):.1f}{spread} | {runs} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", metavar="DATA", help="a graph with features and labels")
    parser.add_argument("--runs", type=arguments.positive_int, default=5, help="seeds, from 0 (default: 5)")
    parser.add_argument("--threads", type=arguments.positive_int, help="default: PyTorch's")
    args = parser.parse_args()
    if args.threads:
        torch.set_num_threads(args.threads)

    command = argparse.ArgumentParser()
    train.add_arguments(command)
    command.set_defaults(json=True)
    options = command.parse_args([args.data, "--model", "transformer", "--runs", str(args.runs)])
    report = train.train(options, _CPU)
    print(f"| {report['data']} | test, % | by seed |\n|---|---|---|")
    print_row("fastgat", report["test_accuracy"])

    data = load_graph_or_dataset(args.data, undirected=True)
    task = make_task(data, normalize=options.normalize, seed=options.seed, device=_CPU)
    print_row("PyG", [stock_accuracy(task, report["settings"], seed) for seed in report["seeds"]])


if __name__ == "__main__":
    main()
