"""The measurements of benchmarks/gpu.py, for a GPU that is ours for minutes.

`plan` lists the cases, `measure` checks and times one contender in one of them, `isolated` does that for a
peer in a process of its own, `run` shares out the time, and `table` writes the results.
"""
