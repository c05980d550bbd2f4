"""Graph attention in plain PyTorch on a dense adjacency: the baselines for correctness and speed."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# pyGAT's score for a non-edge. It is finite, so a row with no edge attends equally to every node.
_NON_EDGE = -9e15


class DenseGATLayer(nn.Module):
    """One attention head, with the mathematics and the parameters (`W`, `a`) of pyGAT's dense layer.

    Args:
        in_features: Width of the input.
        out_features: Width of the output.
        dropout: Share of the attention weights dropped in training.
        alpha: Negative slope of the LeakyReLU.
        concat: Apply ELU to the output, as a hidden head does.
        pairwise: Score from an N×N×2·out_features tensor of all pairs, as the paper's formula reads.
            Otherwise two vectors are added into N×N. The result is the same.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        dropout: float,
        alpha: float,
        concat: bool = True,
        *,
        pairwise: bool = False,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.dropout, self.alpha, self.concat, self.pairwise = dropout, alpha, concat, pairwise
        self.W = nn.Parameter(nn.init.xavier_uniform_(torch.empty(in_features, out_features), gain=1.414))
        self.a = nn.Parameter(nn.init.xavier_uniform_(torch.empty(2 * out_features, 1), gain=1.414))

    def forward(self, h: Tensor, adj: Tensor | None) -> Tensor:
        """Map `h [..., N, in_features]` to `[..., N, out_features]`.

        i attends to j where `adj[..., i, j] > 0`, or to every j without `adj`.
        """
        value = h @ self.W
        score = F.leaky_relu(self._pair_scores(value), self.alpha)
        if adj is not None:
            score = torch.where(adj > 0, score, max(_NON_EDGE, torch.finfo(score.dtype).min))
        out = F.dropout(score.softmax(dim=-1), self.dropout, self.training) @ value
        return F.elu(out) if self.concat else out

    def _pair_scores(self, value: Tensor) -> Tensor:
        """`a · [value_i ‖ value_j]` for every target i and source j."""
        if self.pairwise:
            pairs = torch.cat(torch.broadcast_tensors(value.unsqueeze(-2), value.unsqueeze(-3)), dim=-1)
            return (pairs @ self.a).squeeze(-1)
        a_dst, a_src = self.a.chunk(2)
        return value @ a_dst + (value @ a_src).mT

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, pairwise={self.pairwise}"


class DenseGAT(nn.Module):
    """pyGAT's two-layer classifier built from `DenseGATLayer`, with the same `state_dict` keys."""

    def __init__(
        self,
        nfeat: int,
        nhid: int,
        nclass: int,
        dropout: float,
        alpha: float,
        nheads: int,
        *,
        pairwise: bool = False,
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.attentions = [
            DenseGATLayer(nfeat, nhid, dropout, alpha, pairwise=pairwise) for _ in range(nheads)
        ]
        for index, head in enumerate(self.attentions):
            self.add_module(f"attention_{index}", head)
        self.out_att = DenseGATLayer(nhid * nheads, nclass, dropout, alpha, concat=False, pairwise=pairwise)

    def forward(self, x: Tensor, adj: Tensor | None) -> Tensor:
        """Return log-probabilities `[..., N, nclass]`."""
        x = F.dropout(x, self.dropout, self.training)
        hidden = torch.cat([head(x, adj) for head in self.attentions], dim=-1)
        hidden = F.dropout(hidden, self.dropout, self.training)
        return F.elu(self.out_att(hidden, adj)).log_softmax(dim=-1)
