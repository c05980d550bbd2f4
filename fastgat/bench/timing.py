"""Interleaved timing."""

from collections.abc import Callable, Mapping
from time import perf_counter

from fastgat.bench.machine import synchronize
from fastgat.bench.workload import Step

# More turns spread a busy spell of the machine more evenly, but each turn starts with cold caches.
TURNS = 9
MIN_REPEATS = 3


def time_once(step: Step, device: str) -> float:
    step.setup()
    synchronize(device)
    start = perf_counter()
    step.run()
    synchronize(device)
    return perf_counter() - start


def interleave(timers: Mapping[str, Callable[[], float]], budget: float) -> dict[str, list[float]]:
    """Call the timers in turns for about `budget` seconds in all, and return the samples of each.

    Each gets an equal share of the budget, and at least `MIN_REPEATS` calls spread over the turns.
    """
    share = budget / len(timers)
    samples: dict[str, list[float]] = {name: [] for name in timers}
    spent = dict.fromkeys(timers, 0.0)
    for turn in range(1, TURNS + 1):
        for name, timer in timers.items():
            while spent[name] < share * turn / TURNS or len(samples[name]) * TURNS < MIN_REPEATS * turn:
                samples[name].append(timer())
                spent[name] += samples[name][-1]
    return samples
