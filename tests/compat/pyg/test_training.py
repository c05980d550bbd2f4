"""Stock models and their drop-in copies, trained side by side on public graphs."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from fastgat.data import load_graph
from tests.compat.pyg.helpers import both_layers, stock, swapped
from tests.probes import kernel_calls


def train_both(model, loss_of, steps):
    """The loss curve that `model` and its swapped copy share in float64."""
    curves = []
    for each in (swapped(model.double()), model):
        optimizer, curve = torch.optim.Adam(each.parameters(), lr=0.02), []
        for step in range(steps):
            optimizer.zero_grad()
            with kernel_calls() as calls:
                loss = loss_of(each, step)
            assert bool(calls.sums) == (each is not model)
            loss.backward()
            optimizer.step()
            curve.append(loss.detach())
        curves.append(torch.stack(curve))
    assert_close(*curves, rtol=1e-7, atol=0)
    return curves[0]


@both_layers
def test_cora(data_dir, name):
    data = load_graph(data_dir / "cora.npz")
    x, edges, mask = data.x.double(), data.graph.edge_index, data.train_mask
    model = stock.GAT(x.shape[1], 16, 2, 7, heads=2, v2=name == "GATv2Conv", act="elu")
    curve = train_both(model, lambda model, _: F.cross_entropy(model(x, edges)[mask], data.y[mask]), 20)
    assert curve[-1] < 0.1 * curve[0]


@both_layers
def test_mutag_in_batches_with_edge_features(data_dir, name):
    data = load_graph(data_dir / "mutag.npz")
    edges, labels, batches = data.graph.edge_index, (data.y > 0).long(), []
    for chosen in torch.randperm(len(labels))[:128].view(4, 32).sort().values:
        nodes = torch.isin(data.batch, chosen)
        inside = nodes[edges[0]]
        index, molecule = (
            (nodes.cumsum(0) - 1)[edges[:, inside]],
            torch.searchsorted(chosen, data.batch[nodes]),
        )
        batches.append(
            (data.x[nodes].double(), index, data.edge_attr[inside].double(), molecule, labels[chosen])
        )

    def loss_of(model, step):
        x, index, attr, molecule, y = batches[step % 4]
        return F.cross_entropy(stock.global_add_pool(model(x, index, edge_attr=attr), molecule), y)

    curve = train_both(stock.GAT(7, 16, 2, 2, heads=2, v2=name == "GATv2Conv", edge_dim=4), loss_of, 40)
    assert curve[-4:].mean() < 0.7 * curve[:4].mean()


@both_layers
def test_youtube_groups_as_a_bipartite_graph(data_dir, name):
    graph = load_graph(data_dir / "youtube_groups.npz").graph
    (user, group), edges = graph.edge_index, graph.edge_index
    users, groups = torch.randn(graph.num_src, 3).double(), torch.randn(graph.num_dst, 2).double()
    # Each group's target is the mean of one feature over its members, so only the edges can explain it.
    target = groups.new_zeros(len(groups)).scatter_reduce(
        0, group, users[user, 0], "mean", include_self=False
    )
    layer = nn.ModuleList([getattr(stock, name)((3, 2), 1, 2, concat=False, add_self_loops=False)])
    curve = train_both(layer, lambda m, _: F.mse_loss(m[0]((users, groups), edges)[:, 0], target), 10)
    assert (curve.diff() < 0).all()
