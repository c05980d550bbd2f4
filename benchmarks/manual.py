"""Measure every speed, memory and reading time that the README and the manual state, most important first.

It takes about 25 minutes on two cores. Each part's tables go to the screen and to results/PART.md. Without
FASTGAT_DATA, the suite's presets use a synthetic graph, and the parts that need real ones are left out.

examples:
  python benchmarks/manual.py
  python benchmarks/manual.py steps edge-terms
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fastgat.backends import cpu

# A graph of low and one of high degree, for the parts whose peers are too slow for the suite's five.
_TWO_GRAPHS = "--graphs pubmed amazon_photo" if os.environ.get("FASTGAT_DATA") else ""
_SCALING = " ".join(f"synthetic-{500 * 4**step}x10" for step in range(5))
_FORMULAS = "-m fastgat bench --workload formulas --no-memory --budget 0.6"
# Each part's commands: a script of this folder, or a module after -m. Variables may stand before either.
PARTS = {
    "steps": ["suite.py citations-step deep-step molecules-step --budget 3"],
    "small": [
        "-m fastgat bench {data}/cora.npz --workload small --molecules {data}/molbace.npz "
        "--modes training inference"
    ],
    "formulas": [
        _FORMULAS + " {data}/molbace.npz --first-graph --against eager",
        *(f"{_FORMULAS} {{data}}/{graph}.npz" for graph in ("cora", "pubmed", "amazon_photo")),
    ],
    "gat": ["suite.py --workloads operator --peers pyg dgl"],
    "scores": ["suite.py gatv2 dot --peers dgl"],
    "compiled": [
        f"suite.py --workloads operator --score gat gatv2 dot {_TWO_GRAPHS} --shapes 8x8 "
        "--peers pyg pyg-compiled dgl"
    ],
    "pygat": ["suite.py train"],
    "hand-written": ["hand_written.py"],
    "hand-written-pygat": ["accelerate.py {data}/cora.npz --budget 6"],
    "pyg-layers": ["pyg_layers.py {data}/pubmed.npz {data}/amazon_photo.npz --budget 0.2"],
    "scaling": [
        f"suite.py scaling --graphs {_SCALING} --peers pyg dgl dense --memory",
        "plot.py {results}/scaling.json {results}/scaling.svg",
    ],
    "whole-models": ["whole_models.py"],
    "layers": [f"suite.py pyg dgl --workloads layer --shapes 8x8 {_TWO_GRAPHS}"],
    "drop-ins": [f"drop_ins.py --dims 8 --budget 0.6 {_TWO_GRAPHS}"],
    "dense": ["suite.py dense --densities 0.3 --peers plain"],
    "all-pairs": ["suite.py all-pairs --memory"],
    "bfloat16": [f"suite.py bfloat16 {_TWO_GRAPHS} --peers pyg dgl"],
    "avx2": ["FASTGAT_ISA=avx2 suite.py --workloads operator --peers dgl"],
    "edge-terms": ["edge_terms.py --budget 1"],
    "odd": ["suite.py odd --shapes 1x7 3x20 --peers dgl"],
    "aggregate": ["aggregate.py --graphs blogcatalog --budget 1"],
    "sampling": ["sampling.py --graphs blogcatalog --walks 5000 --budget 1"],
    "distributed": ["distributed.py"],
    "reading": ["reading.py {scratch} --edges 10000000"],
}
ON_REAL_GRAPHS = {"small", "formulas", "hand-written-pygat", "pyg-layers", "whole-models", "drop-ins"}
ON_REAL_GRAPHS |= {"aggregate", "sampling", "distributed"}


def possible_parts() -> list[str]:
    left_out = set() if os.environ.get("FASTGAT_DATA") else ON_REAL_GRAPHS
    left_out = left_out | ({"avx2"} - set(cpu.instruction_sets()))
    return [part for part in PARTS if part not in left_out]


def run_command(part: str, command: str, results: Path) -> "subprocess.CompletedProcess[str]":
    with tempfile.TemporaryDirectory() as scratch:
        places = {"data": os.environ.get("FASTGAT_DATA"), "results": results, "scratch": scratch}
        words, variables = command.split(), {"PYTHONUTF8": "1"}
        while "=" in words[0]:
            variables.update([words.pop(0).split("=")])
        script, *arguments = (word.format(**places) for word in words)
        if script == "suite.py":
            arguments += ["--output", str(results / f"{part}.json")]
        program = script if script == "-m" else str(Path(__file__).with_name(script))
        return subprocess.run(
            [sys.executable, program, *arguments],
            stdout=subprocess.PIPE,
            encoding="utf-8",
            env=os.environ | variables,
        )


def run(part: str, results: Path) -> bool:
    start = time.perf_counter()
    done = [run_command(part, command, results) for command in PARTS[part]]
    text = "\n".join(process.stdout for process in done)
    (results / f"{part}.md").write_text(text, encoding="utf-8")
    print(f"# {part} ({time.perf_counter() - start:.0f} s)\n\n{text}", flush=True)
    return not any(process.returncode for process in done)


def main() -> int:
    known = possible_parts()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(known))
    parser.add_argument("--results", type=Path, default=Path("results"), help="the folder to write")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(known):
        parser.error(f"no part {min(unknown)!r}; some need FASTGAT_DATA")
    arguments.results.mkdir(parents=True, exist_ok=True)
    start = time.perf_counter()
    failed = [part for part in arguments.parts or known if not run(part, arguments.results)]
    print(f"All parts took {(time.perf_counter() - start) / 60:.1f} minutes.")
    if failed:
        print(f"manual.py: error: these parts failed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
