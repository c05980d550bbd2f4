"""Find where sorting beats the other kernels on all pairs: the crossovers of fastgat/backends/sorting.

For each B×H×D it times forward + backward both ways at growing N, until sorting has won twice. With G = B·H,
the two tie where G·N·(N - nodes) = pairs, and the last line fits those two constants to the ties.
"""

import argparse
import math
import statistics
from collections.abc import Sequence
from functools import partial

import numpy as np

from fastgat.backends import sorting
from fastgat.bench import report
from fastgat.bench.agreement import compare
from fastgat.bench.case import Case, Pairs
from fastgat.bench.contenders import CONTENDERS, OURS
from fastgat.bench.machine import describe
from fastgat.bench.timing import interleave, time_once
from fastgat.bench.workload import Results, Step
from fastgat.bench.workloads import make_workload
from fastgat.cli import arguments

SHAPES = ((1, 1, 16), (1, 8, 8), (1, 4, 64), (8, 4, 16), (32, 4, 16))
SIZES = [round(2 ** (power / 2)) for power in range(12, 35)]


def measure(case: Case, budget: float) -> tuple[float, float]:
    """Median seconds with sorting and without."""
    step = make_workload(case).step(CONTENDERS[OURS])

    def run(choice: bool) -> Results:
        with sorting.forced(choice):
            return step.run()

    steps = {name: Step(partial(run, name == "sorted")) for name in ("sorted", "other")}
    compare(steps["sorted"].once(), steps["other"].once(), case.dtype, "sorting and the other kernels")
    samples = interleave({name: partial(time_once, s, case.device) for name, s in steps.items()}, budget)
    return statistics.median(samples["sorted"]), statistics.median(samples["other"])


def find_tie(batch: int, heads: int, dim: int, device: str, budget: float) -> float:
    """The N at which both take as long, between the last size that sorting lost and the next."""
    leads: list[float] = []
    for nodes in SIZES:
        case = Case(workload="dense", pairs=Pairs(batch, nodes, None), heads=heads, dim=dim, device=device)
        ours, other = measure(case, budget)
        times = f"sorting {report.milliseconds(ours)} ms, other kernels {report.milliseconds(other)} ms"
        print(f"B×H×D = {batch}×{heads}×{dim}, N = {nodes}: {times}", flush=True)
        leads.append(math.log(other / ours))
        if len(leads) > 1 and min(leads[-2:]) > 0:
            break
    last = max((index for index, lead in enumerate(leads[:-1]) if lead <= 0), default=0)
    return float(np.interp(0, leads[last : last + 2], SIZES[last : last + 2]))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", type=arguments.device, default="cpu")
    parser.add_argument(
        "--budget", type=arguments.non_negative_float, default=0.2, help="seconds for each size"
    )
    args = parser.parse_args(argv)
    print(*report.machine_lines(describe(str(args.device))), sep="\n")
    ties = np.array([find_tie(*shape, str(args.device), args.budget) for shape in SHAPES])
    print(
        "Ties:", ", ".join(f"{b}×{h}×{d} at N = {n:.0f}" for (b, h, d), n in zip(SHAPES, ties, strict=True))
    )
    # Divided by G·N², so that every tie weighs the same.
    groups = np.array([batch * heads for batch, heads, _ in SHAPES])
    terms = np.stack([1 / ties, 1 / (groups * ties**2)], 1)
    nodes, pairs = np.linalg.lstsq(terms, np.ones(len(ties)), rcond=None)[0].clip(0)
    print(f"Crossover(nodes={nodes:.0f}, pairs={pairs:_.0f})")


if __name__ == "__main__":
    main()
