"""Measure every speed and memory figure of docs/performance.md, one benchmark after another.

Each part's tables go to the screen and to results/PART.md. Without FASTGAT_DATA, the suite's presets use a
synthetic graph, and the parts that need real ones are left out.

examples:
  python benchmarks/manual.py
  python benchmarks/manual.py steps edge-terms
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

_SCALING = " ".join(f"synthetic-{500 * 4**step}x10" for step in range(5))
# A script of this folder, or a module after -m, with its arguments, for each part.
PARTS = {
    "steps": "suite.py citations-step deep-step molecules-step --budget 4",
    "gat": "suite.py --workloads operator --peers pyg dgl",
    "edge-terms": "edge_terms.py",
    "scores": "suite.py gatv2 dot --peers dgl",
    "odd": "suite.py odd --shapes 1x7 3x20 --peers dgl",
    "layers": "suite.py pyg dgl --workloads layer --shapes 8x8",
    "dense": "suite.py dense --densities 0.3 --peers plain",
    "pygat": "suite.py train",
    "hand-written": "hand_written.py",
    "scaling": f"suite.py scaling --graphs {_SCALING} --peers pyg dgl dense --memory",
}
ON_REAL_GRAPHS = {
    "small": "-m fastgat bench {data}/cora.npz --workload small --molecules {data}/molbace.npz",
    "pyg-layers": "pyg_layers.py {data}/pubmed.npz {data}/amazon_photo.npz",
    "whole-models": "whole_models.py",
    "drop-ins": "drop_ins.py --dims 8 --budget 0.6",
    "aggregate": "aggregate.py --graphs blogcatalog --budget 1",
    "sampling": "sampling.py --graphs blogcatalog --walks 5000 --budget 1",
    "distributed": "distributed.py",
}


def run(part: str, results: Path) -> bool:
    words = (PARTS | ON_REAL_GRAPHS)[part].split()
    script, *arguments = (word.format(data=os.environ.get("FASTGAT_DATA")) for word in words)
    if script == "suite.py":
        arguments += ["--output", str(results / f"{part}.json")]
    start = time.perf_counter()
    command = [
        sys.executable,
        script if script == "-m" else str(Path(__file__).with_name(script)),
        *arguments,
    ]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, encoding="utf-8", env=os.environ | {"PYTHONUTF8": "1"}
    )
    (results / f"{part}.md").write_text(done.stdout, encoding="utf-8")
    print(f"# {part} ({time.perf_counter() - start:.0f} s)\n\n{done.stdout}", flush=True)
    return done.returncode == 0


def main() -> int:
    known = [*PARTS, *(ON_REAL_GRAPHS if os.environ.get("FASTGAT_DATA") else ())]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(known))
    parser.add_argument("--results", type=Path, default=Path("results"), help="the folder to write")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(known):
        parser.error(f"no part {min(unknown)!r}; some need FASTGAT_DATA")
    arguments.results.mkdir(parents=True, exist_ok=True)
    failed = [part for part in arguments.parts or known if not run(part, arguments.results)]
    if failed:
        print(f"manual.py: error: these parts failed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
