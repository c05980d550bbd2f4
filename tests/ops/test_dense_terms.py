import torch

from fastgat import gat_attention


def test_a_constant_term_is_not_copied_for_each_sample_and_head():
    samples, nodes, heads = 6, 64, 4
    value, padding = (
        torch.randn(samples, nodes, heads, 2),
        torch.randn(nodes, 1).expand(samples, nodes, nodes, heads),
    )
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        out = gat_attention(value, None, None, edge_bias=padding)
    largest = max(event.nbytes() for event in profile.kineto_results.events())
    assert 0 < largest <= 2 * nodes * nodes * padding.itemsize
    torch.testing.assert_close(out, gat_attention(value, None, None, edge_bias=padding.contiguous()))
