from fastgat.bench import timing
from fastgat.bench.workload import Step


def run(costs, budget):
    order = []
    timers = {name: lambda name=name: order.append(name) or costs[name] for name in costs}
    return timing.interleave(timers, budget), "".join(order)


def test_contenders_take_turns():
    _, order = run({"a": 1.0, "b": 0.5}, budget=2 * timing.TURNS)
    assert order == "abb" * timing.TURNS


def test_a_slow_contender_runs_three_times_spread_over_the_turns():
    samples, order = run({"a": 1.0, "s": 1000.0}, budget=2 * timing.TURNS)
    assert samples["s"] == [1000.0] * 3
    assert order == "asaa" * 3


def test_the_clock_covers_queued_work_and_not_the_setup(monkeypatch):
    events = []
    monkeypatch.setattr(timing, "synchronize", lambda device: events.append(f"wait {device}"))
    monkeypatch.setattr(timing, "perf_counter", lambda: events.append("clock") or len(events))
    step = Step(run=lambda: events.append("run"), setup=lambda: events.append("setup"))
    assert timing.time_once(step, "cuda:1") == 3
    assert events == ["setup", "wait cuda:1", "clock", "run", "wait cuda:1", "clock"]
