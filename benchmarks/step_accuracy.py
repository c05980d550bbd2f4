"""The test accuracy of the `citations` step's PyG model, stock and accelerated, after the last epoch.

example:
  python benchmarks/step_accuracy.py cora.npz --seeds 20
"""

import argparse
import statistics

import torch
import torch.nn.functional as F

from fastgat.bench.case import STEPS, Case
from fastgat.bench.contenders import CONTENDERS, OURS
from fastgat.bench.step_workloads import Citations
from fastgat.cli import arguments


def accuracy(workload: Citations, contender: str, seed: int, epochs: int) -> float:
    torch.manual_seed(seed)
    model, _ = CONTENDERS[contender].stock_model(workload.case, workload.model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005, weight_decay=5e-4)
    sample, data = workload.sample, workload.case.data
    for _ in range(epochs):
        optimizer.zero_grad()
        F.cross_entropy(model(sample), sample.labels).backward()
        optimizer.step()
    predicted = model.eval()(sample._replace(rows=data.test_mask)).argmax(1)
    return 100 * (predicted == data.y[data.test_mask]).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", metavar="DATA", help="a graph with features, labels and a split")
    parser.add_argument("--seeds", type=arguments.positive_int, default=20)
    parser.add_argument("--epochs", type=arguments.positive_int, default=200)
    args = parser.parse_args()
    heads, dim, dropout = STEPS["citations"]
    case = Case(path=args.data, workload="citations", heads=heads, dim=dim, dropout=dropout)
    if case.data.test_mask is None or case.data.test_mask.dim() != 1:
        parser.error(f"{args.data} must have one split")
    workload = Citations(case, torch.float32)
    for contender in (OURS, "pyg"):
        scores = [accuracy(workload, contender, seed, args.epochs) for seed in range(args.seeds)]
        spread = f"{statistics.pstdev(scores):.1f}, from {min(scores):.1f} to {max(scores):.1f}"
        print(f"{contender}: {statistics.fmean(scores):.1f} ± {spread}", flush=True)


if __name__ == "__main__":
    main()
