"""Time and peak memory of `load_graph` on CSV edge lists with ten edges for each node.

Each file is read once, in a fresh process. Memory is the peak above that process's imports.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from pathlib import Path

import numpy as np
import pandas

import fastgat

_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def write(path: Path, edges: int, prefix: str) -> None:
    ends = np.random.default_rng(0).integers(edges // 10, size=(edges, 2)) * 7
    with path.open("w") as file:
        file.write("source,target\n")
        for chunk in np.array_split(ends, 100):
            file.writelines(f"{prefix}{src},{prefix}{dst}\n" for src, dst in chunk.tolist())


def measure(path: Path) -> tuple[float, int]:
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    fastgat.load_graph(path)
    seconds = time.perf_counter() - start
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * _RSS_UNIT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the generated files are kept for the next run")
    parser.add_argument("--edges", type=int, nargs="+", default=[10**6, 10**7])
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    print(f"pandas {pandas.__version__}\n\n| Ids | Edges | Seconds | MiB |\n|---|---|---|---|")
    # A forked process starts its own count of peak memory, and shares the imports.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for kind, prefix in (("numbers", ""), ("text", "user_")):
            for edges in args.edges:
                if not (path := args.folder / f"{kind}-{edges}.csv").exists():
                    pool.apply(write, (path, edges, prefix))
                seconds, peak = pool.apply(measure, (path,))
                print(f"| {kind} | {edges:,} | {seconds:.1f} | {peak / 2**20:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
