"""Forecast SYNTHETIC signals on a road network, with a batched model and a new mask at every time step.

Give it metr_la.npz for the 207 sensors of METR-LA. Only the graph is real: the signals are simulated here,
so the errors say nothing about traffic. Features are [B, T, N, F]. At each step some sensors are down: they
read zero, and the mask [B, T, N, N] keeps the others from attending to them.
"""

import argparse
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastgat
from fastgat.nn import GraphAttention

BATCH, HISTORY = 8, 4
HEADS, WIDTH = 4, 8
OUTAGE = 0.15  # the share of readings that are missing
SPREAD = 0.8  # the share of a node's next value that comes from its sources
RATE = 0.01


def road_network(path: str | None) -> tuple[Tensor, str]:
    """Bools [N, N] with a full diagonal, and their name."""
    if path is None:
        places = torch.rand(60, 2)
        return torch.cdist(places, places) < 0.2, "a synthetic road network"
    data = fastgat.load_graph(path)
    if data.graph.num_src != data.graph.num_dst:
        raise ValueError(f"{path} is bipartite, but a road network has one set of nodes")
    adj = torch.eye(data.graph.num_dst, dtype=torch.bool)
    src, dst = data.graph.edge_index
    adj[dst, src] = True
    return adj, f"the graph of {data.name}"


def simulate(adj: Tensor, samples: int) -> tuple[Tensor, Tensor, Tensor]:
    """Noise that spreads along the roads: readings [B, T, N, 2], masks [B, T, N, N], next values [B, N]."""
    mixing = SPREAD * adj / adj.sum(1, keepdim=True) + (1 - SPREAD) * torch.eye(len(adj))
    states = [torch.randn(samples, len(adj))]
    for _ in range(HISTORY - 1):
        states.append(states[-1] @ mixing.T + 0.5 * torch.randn_like(states[0]))
    signal = torch.stack(states, 1)
    is_up = torch.rand_like(signal) > OUTAGE
    return torch.stack([signal * is_up, is_up.float()], -1), adj & is_up.unsqueeze(-2), states[-1] @ mixing.T


class Forecaster(nn.Module):
    """Attention over the roads at each step, then a network over each node's history."""

    def __init__(self) -> None:
        super().__init__()
        self.attention = GraphAttention(2, WIDTH, HEADS, self_loops=False, residual=True)
        self.head = nn.Linear(HISTORY * HEADS * WIDTH, 1)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        hidden = F.elu(self.attention(x, mask))  # [B, T, N, H·D]
        return self.head(hidden.transpose(1, 2).flatten(2)).squeeze(-1)


def train_and_test(adj: Tensor, visible: Tensor, steps: int, held_out: Sequence[Tensor]) -> float:
    """Train a model that may attend only where `visible`, and return its root mean square error."""
    model = Forecaster()
    optimizer = torch.optim.Adam(model.parameters(), RATE)
    for _ in range(steps):
        x, mask, target = simulate(adj, BATCH)
        optimizer.zero_grad()
        F.mse_loss(model(x, mask & visible), target).backward()
        optimizer.step()
    x, mask, target = held_out
    with torch.no_grad():
        return float(F.mse_loss(model(x, mask & visible), target).sqrt())


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("graph", nargs="?", help="such as metr_la.npz (default: a synthetic network)")
    parser.add_argument("--steps", type=int, default=200, help="training steps (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="for signals and weights (default: %(default)s)")
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, got {options.steps}")

    torch.manual_seed(options.seed)
    try:
        adj, name = road_network(options.graph)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    held_out = simulate(adj, 4 * BATCH)
    print(f"SYNTHETIC signals on {name}: {len(adj)} nodes, {int(adj.sum())} edges. Held-out RMSE:")
    for label, visible in (
        ("each sensor alone", torch.eye(len(adj), dtype=torch.bool)),
        ("with attention", adj),
    ):
        print(f"  {label:18} {train_and_test(adj, visible, options.steps, held_out):.3f}")


if __name__ == "__main__":
    main()
