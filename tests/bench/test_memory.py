import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fastgat.bench.case import Case
from fastgat.bench.contenders import CONTENDERS
from fastgat.bench.memory import peak_in_fresh_process

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs Linux with glibc")

KNOWN_PEAK = """
import torch
from fastgat.bench.memory import peak_bytes
from fastgat.bench.workload import Step

def run():
    for _ in range(3):
        scratch = [torch.ones(1_000_000) for _ in range(5)]
        del scratch

torch.ones(30_000_000)
inputs = torch.ones(10_000_000)
print(peak_bytes(Step(run), "cpu"))
"""


def test_the_peak_counts_freed_scratch_but_neither_inputs_nor_earlier_peaks():
    # In its own process, because measuring changes malloc's settings.
    root = Path(__file__).parents[2]
    output = subprocess.run([sys.executable, "-c", KNOWN_PEAK], cwd=root, capture_output=True, check=True)
    assert int(output.stdout) == pytest.approx(20e6, rel=0.1)


@pytest.mark.parametrize("name", ["dense", "dense-pairwise"])
def test_a_plain_layers_footprint_bounds_its_measured_peak(tmp_path, name):
    nodes = np.arange(600)
    np.savez(tmp_path / "ring.npz", edge_index=np.stack([nodes, np.roll(nodes, 1)]), num_nodes=600)
    case = Case(path=str(tmp_path / "ring.npz"), workload="layer", heads=3, dim=4)
    footprint = CONTENDERS[name].footprint(case)
    assert footprint / 3 < peak_in_fresh_process(case, name) < footprint


def test_saved_sums_count_towards_the_peak():
    case = Case(path="synthetic-20000x5", workload="operator", heads=8, dim=8)
    output_bytes = 20_000 * 64 * 4
    assert peak_in_fresh_process(case, "fastgat") > 4 * output_bytes  # the output, its gradient and two sums
