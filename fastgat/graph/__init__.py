"""`Graph`, and the cached conversion of what users pass to layers."""

from fastgat.graph.convert import adjacency_graph, as_graph, cached_graph
from fastgat.graph.graph import Graph

__all__ = ["Graph", "adjacency_graph", "as_graph", "cached_graph"]
