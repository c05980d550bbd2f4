"""Layers, models and pyGAT's drop-ins on batches of masks and on all pairs."""

import pytest
import torch
from torch.testing import assert_close

from fastgat import nn
from fastgat.compat import pygat
from fastgat.testing import DenseGAT
from tests.nn.helpers import EXACT, leaf, randomised

MODULES = {
    "GraphAttention": lambda: nn.GraphAttention(5, 4, 2, residual=True),
    "GraphAttentionV2": lambda: nn.GraphAttentionV2(5, 4, 2, concat=False, self_loops=False),
    "GAT": lambda: nn.GAT(5, 4, 3, heads=2),
    "GraphAttentionLayer": lambda: pygat.GraphAttentionLayer(5, 4, 0.5, 0.2),
    "SpGraphAttentionLayer": lambda: pygat.SpGraphAttentionLayer(5, 4, 0.5, 0.2),
    "pygat.GAT": lambda: pygat.GAT(5, 4, 3, 0.5, 0.2, 2),
    "pygat.SpGAT": lambda: pygat.SpGAT(5, 4, 3, 0.5, 0.2, 2),
}
BATCH, NODES = (2, 3), 35
every_module = pytest.mark.parametrize("name", MODULES)
every_mask = pytest.mark.parametrize("lead", [None, (), (1, 1), (2, 1), (1, 3), BATCH], ids=str)


def make_mask(lead):
    """Each sample's mask has an empty row, at a place of its own."""
    if lead is None:
        return None
    mask = torch.rand(*lead, NODES, NODES) < 0.4
    return mask.scatter(-2, torch.randint(NODES, (*lead, 1, 1)).expand(*lead, 1, NODES), False)


def with_gradients(out, x, module):
    return out, torch.autograd.grad(out.sin().sum(), (x, *module.parameters()))


@every_module
@every_mask
def test_a_batch_equals_its_samples_on_sparse_graphs(name, lead):
    module, x, mask = randomised(MODULES[name]()).eval(), leaf(*BATCH, NODES, 5), make_mask(lead)
    masks = (torch.tensor(True) if mask is None else mask).expand(*BATCH, NODES, NODES).flatten(0, 1)
    alone = [module(own, adj.float().to_sparse()) for own, adj in zip(x.flatten(0, 1), masks, strict=True)]
    expected = with_gradients(torch.stack(alone).unflatten(0, BATCH), x, module)
    assert_close(with_gradients(module(x, mask), x, module), expected, **EXACT)


@every_mask
def test_pygats_model_equals_the_plain_one(lead):
    model, plain = randomised(MODULES["pygat.GAT"]()).eval(), DenseGAT(5, 4, 3, 0.5, 0.2, 2).double().eval()
    plain.load_state_dict(model.state_dict())
    x, mask = leaf(*BATCH, NODES, 5), make_mask(lead)
    assert_close(*(with_gradients(module(x, mask), x, module) for module in (model, plain)), **EXACT)


def test_with_dropout_each_samples_empty_row_attends_to_all_of_that_sample():
    layer = pygat.GraphAttentionLayer(NODES, NODES, 0.5, 0.2, concat=False).double()
    layer.W.data.copy_(torch.eye(NODES))
    mask = make_mask(BATCH)
    weights = layer(torch.eye(NODES).double().expand(*BATCH, -1, -1), mask)
    is_empty = ~mask.any(-1)
    assert_close(weights[is_empty].unique(), torch.tensor([0, 2 / NODES], dtype=torch.float64))
    assert not weights[~is_empty][~mask[~is_empty]].any()


@every_module
@pytest.mark.parametrize("lead", [(3,), (2, 2), (1, 2, 3)], ids=str)
def test_a_mask_for_other_samples_is_refused(name, lead):
    with pytest.raises(ValueError, match="leading dimensions"):
        MODULES[name]()(torch.randn(*BATCH, NODES, 5), make_mask(lead))
