"""Ends a run by naming each backend and instruction set that no test of the contract suite ran on."""

import platform

import pytest

from fastgat.backends import backend_status, cpu
from fastgat.backends.selection import FUSED

# The baseline build is other code on each of the two architectures.
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
X86_SETS = ("avx512", "avx2", "baseline")
LEFT_OUT = "this run selected no contract test for it"


def record(node: pytest.Item, target: str, is_emulated: bool) -> None:
    """Goes into the test's report, which also reaches the main process from a worker."""
    name = f"cpu-{cpu.instruction_set()}" if target == "cpu" else target
    node.user_properties.append(("emulated" if is_emulated else "target", name))


def reasons(tested: set[str], emulated: set[str]) -> dict[str, str]:
    status, found = backend_status(), {}
    for name in ("baseline",) if IS_ARM else X86_SETS:
        lacking = status["cpu"] or "this processor cannot run it, or it was not built"
        found[f"cpu-{name}"] = LEFT_OUT if name in cpu.instruction_sets() else lacking
    if IS_ARM:
        found[f"cpu on x86-64 ({', '.join(X86_SETS)})"] = "this is an ARM processor"
    else:
        found["cpu on ARM (NEON)"] = "`make emulate-arm` emulates it"
    for name in FUSED[1:]:
        if name in emulated:
            found[name] = "it was only emulated on the host"
        else:
            found[name] = f"{status[name]}; `make emulate-{name}` emulates it" if status[name] else LEFT_OUT
    return {name: reason for name, reason in found.items() if name not in tested}


class Untested:
    def __init__(self) -> None:
        self.ran: dict[str, set[str]] = {"target": set(), "emulated": set()}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for key, name in report.user_properties:
            if key in self.ran and report.when == "call" and not report.skipped:
                self.ran[key].add(str(name))

    # The outermost wrapper writes last, after the list of failures.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter, config):
        result = yield
        if not config.option.collectonly:
            for name, reason in reasons(self.ran["target"], self.ran["emulated"]).items():
                terminalreporter.write_line(f"Not tested: {name}: {reason}", yellow=True)
        return result
