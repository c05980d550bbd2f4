"""Where a step's time goes, by torch's profiler."""

from collections import Counter
from typing import Any

from torch.profiler import ProfilerActivity, profile, record_function

from fastgat.bench.workload import Step

_RUNS = 5
_STEP = "fastgat.bench.step"
# What none of torch's operations accounts for.
REST = "Python and autograd"
# Each part, with the words in the names of its operations. An operation's part includes all that it calls.
_PARTS = {
    "optimizer": ("Optimizer.",),
    "layers, fused": ("FusedLayer",),
    "attention, fused": ("FusedAttention",),
    "sparse products": ("FusedAggregate", "FusedNonZeros"),
    "dropout": ("dropout", "FusedDropElements"),
    "ELU": ("aten::elu", "FusedElu"),
    "matrix products": ("aten::mm", "aten::addmm", "aten::bmm", "FusedLinear"),
    "gathers and scatters": ("aten::index", "aten::scatter", "aten::gather", "aten::embedding"),
}
_OTHER = "other operations"


def profile_step(step: Step) -> dict[str, float]:
    """The host's seconds in each part of one run, the longest first. The profiler adds some to `REST`."""
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        for _ in range(_RUNS):
            step.setup()
            with record_function(_STEP):
                step.run()
    times: Counter[str] = Counter()
    for event in profiler.events() or ():
        if event.name == _STEP:
            _share_out(event, times)
    return {part: microseconds / _RUNS / 1e6 for part, microseconds in times.most_common()}


def _share_out(event: Any, times: Any) -> None:
    """Adds the event's time to its part or, if it belongs to none, each child's to theirs."""
    # Autograd wraps a backward function in an event with that name in it, which also holds other work.
    name = "" if event.name.startswith("autograd::") else event.name
    if part := next((part for part, words in _PARTS.items() if any(w in name for w in words)), None):
        times[part] += event.cpu_time_total
        return
    times[_OTHER if name.startswith(("aten::", "CompiledFunction")) else REST] += event.self_cpu_time_total
    for child in event.cpu_children:
        _share_out(child, times)
