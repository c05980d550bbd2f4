"""The time of a step as a CUDA graph, which leaves out the host's work."""

import contextlib
import statistics
import warnings
from collections.abc import Iterator
from functools import partial

import torch

from fastgat.bench.agreement import Mismatch, compare
from fastgat.bench.case import Case
from fastgat.bench.contenders.base import Skipped
from fastgat.bench.timing import interleave
from fastgat.bench.workload import Results, Step
from fastgat.graph import cache

# Replays between two events: enough to hide the first one's launch.
_REPLAYS = 10


@contextlib.contextmanager
def capturable_stream(device: str) -> Iterator[None]:
    """Run the body on a stream that can be captured, which the default one cannot.

    All work must be on that stream from the start, as autograd ties each leaf to the stream of its first use.
    """
    if torch.device(device).type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()):
        yield


def replay_seconds(step: Step, case: Case, budget: float) -> float:
    """The median time of a replay. Raises `Skipped` if there is none, and `Mismatch` if it is wrong."""
    _require_no_wait(step)
    step.setup()
    graph, results = _capture(step)
    # Work that escaped the capture, on another stream, would leave these unwritten and look fast.
    for tensor in results.values():
        tensor.fill_(torch.nan)
    samples = interleave({"replay": partial(_time_replays, graph)}, budget)["replay"]

    cache.clear()  # What was built during the capture lives in the graph's memory.
    if not case.dropout:
        compare(results, step.run(), case.dtype, "a replay and a plain call")
    elif not all(tensor.isfinite().all() for tensor in results.values()):
        raise Mismatch("a replay with dropout gives results that are not finite")
    return statistics.median(samples) / _REPLAYS


def _require_no_wait(step: Step) -> None:
    """A wait for the GPU is found beforehand, since a capture that fails can harm later work."""
    step.setup()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The mode announces itself as a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        step.run()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        raise Skipped("the step waits for the GPU") from None
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _capture(step: Step) -> tuple[torch.cuda.CUDAGraph, Results]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    try:
        with torch.cuda.graph(graph, stream=stream):
            results = step.run()
    except RuntimeError as error:
        cache.clear()
        # torch's generator believes itself captured until some capture ends well.
        with contextlib.suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
            torch.zeros(1, device=stream.device)
        cause = str(error.__context__ or error).strip().partition("\n")[0]
        raise Skipped(f"the step cannot be captured: {cause}") from None
    return graph, {name: tensor.detach() for name, tensor in results.items()}


def _time_replays(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(_REPLAYS):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
