"""One rank's part of a graph, and the exchange that completes its sources. `fastgat.distributed` makes it."""

from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from fastgat._runtime import describe
from fastgat._torch import never_compiled
from fastgat.graph.graph import Graph


class Routes(NamedTuple):
    """Which rows travel in an exchange. Both lists are grouped by rank."""

    sent: Tensor  # positions among this rank's nodes, distinct for each rank
    send_counts: list[int]
    receive_counts: list[int]
    group: Any


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Shard(Graph):
    """The edges into one rank's nodes, as a bipartite graph: its sources are `nodes`, then `remote_nodes`.

    Operators, layers and models take it with one row of features for each of `nodes`, and fetch the rest.
    Every rank must make the same calls, and the same backward passes, in the same order.
    """

    nodes: Tensor
    remote_nodes: Tensor
    _routes: Routes

    @property
    def num_sent(self) -> int:
        """The rows that this rank sends in an exchange. It receives `len(remote_nodes)`."""
        return len(self._routes.sent)

    @never_compiled
    def fetch(self, x: Tensor, dim: int = 0, *, name: str = "x") -> Tensor:
        """`x`, whose axis `dim` follows `nodes`, with the rows of `remote_nodes` appended. Differentiable."""
        if not isinstance(x, Tensor) or x.layout != torch.strided:
            raise TypeError(f"{name} must be a dense tensor, got {describe(x)}")
        if not -x.dim() <= dim < x.dim() or x.shape[dim] != self.num_dst:
            raise ValueError(
                f"{name} must have a row on axis {dim} for each of this rank's {self.num_dst} nodes, "
                f"got shape {list(x.shape)}"
            )
        if x.device != self.device:
            raise ValueError(f"the shard is on {self.device}, but {name} is on {x.device}: use shard.to")
        return _Fetch.apply(x.movedim(dim, 0), self._routes).movedim(0, dim)

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "Shard":
        local = super().to(device, non_blocking=non_blocking)
        if local is self:
            return self
        with torch.inference_mode(False):
            routes = self._routes._replace(sent=self._routes.sent.to(device))
            nodes, remote = self.nodes.to(device), self.remote_nodes.to(device)
        return Shard(**vars(local), nodes=nodes, remote_nodes=remote, _routes=routes)

    def __repr__(self) -> str:
        sizes = f"nodes={self.num_dst}, remote_nodes={len(self.remote_nodes)}, num_edges={self.num_edges}"
        return f"Shard({sizes}, device='{self.device}')"

    def __getstate__(self) -> NoReturn:
        raise TypeError("a Shard belongs to a running job and cannot be pickled: store its edges and nodes")


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, routes: Routes) -> Tensor:
        sent, send_counts, receive_counts, group = ctx.routes = routes
        rows = own.new_empty((len(own) + sum(receive_counts), *own.shape[1:]))
        outgoing = own.index_select(0, sent).contiguous()
        dist.all_to_all_single(rows[len(own) :], outgoing, receive_counts, send_counts, group)
        del outgoing
        rows[: len(own)] = own
        return rows

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor, None]:
        sent, send_counts, receive_counts, group = ctx.routes
        count = len(d_rows) - sum(receive_counts)
        returned = d_rows.new_empty((len(sent), *d_rows.shape[1:]))
        dist.all_to_all_single(returned, d_rows[count:].contiguous(), send_counts, receive_counts, group)
        d_own = d_rows[:count].clone()
        # One rank's rows are distinct, so adding rank by rank has a fixed order on a GPU too.
        for positions, part in zip(sent.split(send_counts), returned.split(send_counts), strict=True):
            d_own.index_add_(0, positions, part)
        return d_own, None
