"""The presets under pytest-benchmark: a group for each case, and in it a row for each contender.

A test is named PRESET-WORKLOAD-GRAPH-HxD-CONTENDER, with the score before the contender where a preset has
several. It uses the GPU if there is one, and the synthetic graph if FASTGAT_DATA is unset. Contenders run one
after another and not in turns, so take the ratios between them from suite.py.
"""

import os
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import pytest
import torch

from benchmarks.harness.presets import PRESETS, SYNTHETIC
from fastgat.bench.case import Case
from fastgat.bench.cell import Contest
from fastgat.bench.contenders import OURS, select
from fastgat.bench.contenders.base import Skipped
from fastgat.bench.machine import describe, synchronize
from fastgat.bench.timing import MIN_REPEATS, time_once

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# Consecutive tests share a case, and so its inputs and the results to agree with.
_contest = lru_cache(maxsize=1)(Contest)


def _entries() -> list[Any]:
    folder = os.environ.get("FASTGAT_DATA")
    entries = []
    for label, preset in PRESETS.items():
        cases = []
        # The synthetic graph cannot stand in for a collection of graphs.
        for graph in preset.graphs if folder or "batches" in preset.workloads else (SYNTHETIC,):
            try:
                cases += replace(preset, graphs=(graph,)).cases(folder, DEVICE)
            except FileNotFoundError as reason:
                skip = pytest.mark.skip(reason=str(reason))
                entries.append(pytest.param(None, None, None, id=f"{label}-{graph}", marks=skip))
        for case in cases:
            place = str(case.pairs).replace(" ", "_") if case.pairs else Path(case.path or SYNTHETIC).stem
            group = f"{label}-{case.workload}-{place}-{case.heads}x{case.dim}"
            group += f"-{case.score}" if len(preset.scores) > 1 else ""
            for name in (OURS, *select(preset.peers, case.workload)):
                entries.append(pytest.param(case, name, group, id=f"{group}-{name}"))
    return entries


@pytest.mark.parametrize(("case", "name", "group"), _entries())
def test_step(benchmark: Any, request: pytest.FixtureRequest, case: Case, name: str, group: str) -> None:
    try:
        step, error = _contest(case).enter(name)
    except Skipped as reason:
        pytest.skip(str(reason))

    def setup() -> None:
        step.setup()
        synchronize(case.device)

    def run() -> None:
        step.run()
        synchronize(case.device)

    benchmark.group = group
    benchmark.extra_info.update(describe(case.device), relative_error=error)
    budget = float(request.config.getoption("benchmark_max_time"))
    benchmark.pedantic(run, setup=setup, rounds=max(MIN_REPEATS, int(budget / time_once(step, case.device))))
