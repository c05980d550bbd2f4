import pytest
import torch
import torch.nn.functional as F

from fastgat.testing import DenseGAT, DenseGATLayer

both_forms = pytest.mark.parametrize("pairwise", [False, True])


@both_forms
def test_the_layer_follows_the_papers_formula(pairwise):
    torch.manual_seed(0)
    layer = DenseGATLayer(4, 3, 0.5, 0.2, pairwise=pairwise).double().eval()
    h, adj = torch.randn(6, 4, dtype=torch.float64), torch.randn(6, 6).fill_diagonal_(1)
    value = h @ layer.W
    for i, out in enumerate(layer(h, adj)):
        sources = value[adj[i] > 0]
        scores = torch.stack([torch.cat([value[i], source]) @ layer.a[:, 0] for source in sources])
        torch.testing.assert_close(out, F.elu(F.leaky_relu(scores, 0.2).softmax(0) @ sources))


@both_forms
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_row_without_edges_attends_to_every_node(pairwise, dtype):
    layer = DenseGATLayer(1, 1, 0.0, 0.2, concat=False, pairwise=pairwise).to(dtype)
    layer.load_state_dict({"W": torch.ones(1, 1), "a": torch.zeros(2, 1)})
    adj = torch.tensor([[0, 1, 1], [0, 0, 0], [0, 0, 0]])
    out = layer(torch.tensor([[1], [2], [6]], dtype=dtype), adj)
    torch.testing.assert_close(out, torch.tensor([[4], [3], [3]], dtype=dtype))


@both_forms
def test_a_batch_is_its_samples_one_by_one(pairwise):
    torch.manual_seed(0)
    model = DenseGAT(4, 3, 2, 0.5, 0.2, 2, pairwise=pairwise).eval()
    x, adj = torch.randn(3, 5, 4), torch.randn(3, 5, 5)
    torch.testing.assert_close(
        model(x, adj), torch.stack([model(*pair) for pair in zip(x, adj, strict=True)])
    )


def test_dropout_falls_on_the_attention_weights():
    torch.manual_seed(0)
    layer = DenseGATLayer(2, 2, 0.5, 0.2, concat=False)
    h = torch.randn(50, 2)
    kept = layer(h, torch.eye(50)) / (h @ layer.W)
    assert {tuple(row) for row in kept.tolist()} == {(0, 0), (2, 2)}


def test_the_model_has_pygats_checkpoint_layout():
    shapes = {key: list(tensor.shape) for key, tensor in DenseGAT(5, 4, 3, 0.6, 0.2, 2).state_dict().items()}
    assert shapes == {
        "attention_0.W": [5, 4],
        "attention_0.a": [8, 1],
        "attention_1.W": [5, 4],
        "attention_1.a": [8, 1],
        "out_att.W": [8, 3],
        "out_att.a": [6, 1],
    }
