import torch

from fastgat.data.split import proportional_split, random_split


def test_a_large_graph_gets_the_sizes_of_the_public_splits():
    y = torch.arange(3000) % 4
    train, val, test = random_split(y, seed=0)
    assert (y[train].bincount().tolist(), int(val.sum()), int(test.sum())) == ([20] * 4, 500, 1000)
    assert (train.int() + val + test).max() == 1
    assert torch.equal(test, random_split(y, seed=0)[2])
    assert not torch.equal(test, random_split(y, seed=1)[2])


def test_a_small_graph_shares_out_its_labelled_nodes():
    y = torch.tensor([0] * 9 + [1] + [-1] * 5)
    train, val, test = random_split(y, seed=0)
    assert (y[train].bincount().tolist(), int(val.sum()), int(test.sum())) == ([3, 1], 2, 4)
    assert torch.equal(train | val | test, y >= 0)


def test_a_table_is_split_within_each_class():
    y = torch.tensor([0] * 970 + [1] * 30 + [2] + [-1] * 5)
    masks = proportional_split(y, seed=0)
    assert [y[mask].bincount().tolist() for mask in masks] == [[582, 18, 1], [194, 6], [194, 6]]
    assert torch.equal(sum(masks), (y >= 0).long())
    assert not torch.equal(masks[2], proportional_split(y, seed=1)[2])
