"""Graphs with their features and labels: read from files, or generated."""

from fastgat.data.graph_data import GraphData
from fastgat.data.load import load_graph
from fastgat.data.synthetic import synthetic_citations

__all__ = ["GraphData", "load_graph", "synthetic_citations"]
