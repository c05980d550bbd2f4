"""Speed and memory measurements, shared by `fastgat bench` and benchmarks/. Not a public API.

A `Case` names what is measured, `workloads` turns it into a step for each of the `contenders`, and
`cell.measure` compares them and finds their time and memory.
docs/benchmarking.md gives the method.
"""
