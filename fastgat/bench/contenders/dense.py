"""The plain dense layers of `fastgat.testing` as contenders."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fastgat.bench.case import IN_FEATURES, Case
from fastgat.bench.contenders.base import Contender, Layer, Skipped, load_weights, require_simple_graph
from fastgat.bench.edges import adjacency
from fastgat.bench.scores import NEGATIVE_SLOPE
from fastgat.testing import DenseGAT, DenseGATLayer


class Dense(Contender):
    """One layer for each head, as in pyGAT: the N×N form, or with `pairwise` the N×N×2d' form."""

    role = "plain"
    workloads = ("layer", "cold", "train", "dense-layer")

    def __init__(self, *, pairwise: bool) -> None:
        self.pairwise = pairwise
        self.name = "dense-pairwise" if pairwise else "dense"

    def footprint(self, case: Case) -> int:
        # Every head saves its N×N tensors for backward, and the head in progress needs about two more sets.
        per_head = 3 + 2 * bool(case.dropout) + 2 * case.dim * self.pairwise
        heads = case.heads + (case.workload == "train") + 2
        return heads * per_head * case.batch * case.num_nodes**2 * case.torch_dtype.itemsize

    def layer(self, case: Case, weights: Mapping[str, Tensor]) -> Layer:
        if case.score != "gat" or case.edge_terms:
            raise Skipped("the plain layer has only GAT's score, and no edge terms")
        if not case.pairs:
            require_simple_graph(case)
        heads, parameters = [], []
        for head, projection in enumerate(weights["src"].split(case.dim)):
            module = DenseGATLayer(
                IN_FEATURES, case.dim, case.dropout, NEGATIVE_SLOPE, concat=False, pairwise=self.pairwise
            )
            own = {"W": projection.T, "a": torch.cat([weights["att_dst"][head], weights["att_src"][head]])}
            parameters += load_weights(module, case, own, {"W": "W", "a": "a"})
            heads.append(module)
        return Layer(
            lambda x, adj: torch.cat([head(x, adj) for head in heads], dim=-1),
            parameters,
            lambda edge_index, edge_attr: (adjacency(edge_index, case.num_nodes, case.torch_dtype),),
        )

    def model(self, case: Case, features: int, classes: int) -> nn.Module:
        return DenseGAT(
            features, case.dim, classes, case.dropout, NEGATIVE_SLOPE, case.heads, pairwise=self.pairwise
        )
