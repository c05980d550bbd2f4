"""Check every available backend against the float64 reference.

Runs GAT, GATv2, the dot product and aggregate forward and backward on every device, backend,
instruction set and dtype, with dropout, edge terms, returned attention, hubs,
empty rows, bipartite graphs, batches, dense masks, all pairs and odd shapes.
An output may be off by twice the reference's own error in that dtype and a
gradient by three times, plus a few units in the last place. The exit status
is 1 if any is not.

examples:
  fastgat check
  fastgat check --json    with the error of every tensor in every case
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from fastgat.backends import available_backends, backend_status, cpu, sorting, use_backend
from fastgat.cli.arguments import available_devices
from fastgat.cli.check_cases import CASES, Case
from fastgat.cli.output import print_json, print_table, progress
from fastgat.testing.gradients import Deviation, Yardstick

_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_FAILURES_SHOWN = 10


class _Target(NamedTuple):
    """One row of the table."""

    device: str
    backend: str
    instruction_set: str | None
    dtype: str

    @contextmanager
    def active(self) -> Iterator[None]:
        forced = cpu.use_instruction_set(self.instruction_set) if self.instruction_set else nullcontext()
        with use_backend(self.backend), forced:
            yield


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has no options of its own."""


def run(args: argparse.Namespace) -> int:
    found: dict[_Target, list[tuple[Case, Deviation]]] = defaultdict(list)
    work = [(device, dtype, case) for device in available_devices() for dtype in _DTYPES for case in CASES]
    for device, dtype, case in progress(work, "check"):
        for target, deviations in _measure(case, device, dtype):
            found[target] += [(case, deviation) for deviation in deviations]

    targets = sorted(found, key=lambda target: (target.device, target.backend, target.instruction_set))
    results = [_summarise(target, found[target]) for target in targets]
    passed = all(result["passed"] for result in results)
    missing = {name: why for name, why in backend_status().items() if why}
    if args.json:
        print_json({"passed": passed, "not_checked": missing, "results": results})
    else:
        _print_text(results, missing)
    return 0 if passed else 1


def _measure(
    case: Case, device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[_Target, list[Deviation]]]:
    torch.manual_seed(0)
    yardstick = Yardstick(*case.build(device, dtype))
    for backend in available_backends(device):
        for instruction_set in cpu.instruction_sets() if backend == "cpu" else [None]:
            target = _Target(str(device), backend, instruction_set, str(dtype).removeprefix("torch."))
            if backend != "reference":
                with target.active(), sorting.forced(True) if case.sorted else nullcontext():
                    deviations = yardstick.measure()
                yield target, deviations
            elif dtype != torch.float64:  # In float64 the reference would be compared with itself.
                yield target, yardstick.own_deviations


def _summarise(target: _Target, found: list[tuple[Case, Deviation]]) -> dict[str, Any]:
    deviations = [deviation for _, deviation in found]
    return {
        **target._asdict(),
        "passed": all(deviation.passed for deviation in deviations),
        "output_error": _worst(d.error for d in deviations if d.name.startswith("output")),
        "gradient_error": _worst(d.error for d in deviations if d.name.startswith("grad")),
        "share_of_limit": _worst(d.share_of_limit for d in deviations),
        "tensors": [
            {"case": case.name, "tensor": d.name, "error": d.error, "limit": d.limit, "passed": d.passed}
            for case, d in found
        ],
    }


def _worst(values: Iterable[float]) -> float:
    """The maximum, where NaN is worse than anything."""
    return max(values, key=lambda value: (math.isnan(value), value))


def _label(result: dict[str, Any]) -> str:
    return result["backend"] + (f" ({result['instruction_set']})" if result["instruction_set"] else "")


def _print_text(results: list[dict[str, Any]], missing: dict[str, str]) -> None:
    print_table(
        ["device", "backend", "dtype", "output error", "gradient error", "of limit", "result"],
        [
            (
                result["device"],
                _label(result),
                result["dtype"],
                f"{result['output_error']:.1e}",
                f"{result['gradient_error']:.1e}",
                f"{result['share_of_limit']:.0%}",
                "ok" if result["passed"] else "FAILED",
            )
            for result in results
        ],
    )
    print(f"\nErrors are the largest absolute differences from float64 over {len(CASES)} cases.")
    for name, why in missing.items():
        print(f"The {name} backend was not checked: {why}")
    checked = [(result, tensor) for result in results for tensor in result["tensors"]]
    failures = [(result, tensor) for result, tensor in checked if not tensor["passed"]]
    if not failures:
        print(f"All {len(checked):,} outputs and gradients are within their limits.")
        return
    print(f"{len(failures):,} of {len(checked):,} outputs and gradients FAILED:")
    for result, tensor in failures[:_FAILURES_SHOWN]:
        print(
            f"  {_label(result)} on {result['device']}, {result['dtype']}; {tensor['case']}; "
            f"{tensor['tensor']}: error {tensor['error']:.3g}, limit {tensor['limit']:.3g}"
        )
    if len(failures) > _FAILURES_SHOWN:
        print(f"  and {len(failures) - _FAILURES_SHOWN:,} more, which --json lists")
