"""Graphs with their features and labels: read from files, or generated."""

from fastgat.data.graph_data import GraphData
from fastgat.data.load import load_graph, load_graph_or_dataset
from fastgat.data.synthetic import synthetic_citations

__all__ = ["GraphData", "load_graph", "load_graph_or_dataset", "synthetic_citations"]
