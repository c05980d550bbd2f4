import json

import numpy as np
import pytest
import torch

from fastgat.cli import main
from fastgat.cli.fit import EarlyStopping
from fastgat.cli.task import make_task
from fastgat.data import load_graph

NODES = np.arange(60)
MASKS = {"train_mask": NODES < 20, "val_mask": NODES // 20 == 1, "test_mask": NODES >= 40}


@pytest.fixture
def save(tmp_path):
    """Two rings, one for each class, with noisy features."""

    def save(**arrays):
        x = np.eye(2)[NODES % 2] + np.random.default_rng(0).normal(0, 0.3, (60, 2))
        arrays = {"edge_index": [NODES, (NODES + 2) % 60], "num_nodes": 60, "x": x, "y": NODES % 2, **arrays}
        np.savez(tmp_path / "rings.npz", **{key: array for key, array in arrays.items() if array is not None})
        return tmp_path / "rings.npz"

    return save


@pytest.fixture
def train(capsys):
    def train(*argv):
        assert main(["train", "--json", *map(str, argv)]) == 0
        return json.loads(capsys.readouterr().out)

    return train


def task_of(path, normalize=None):
    return make_task(load_graph(path), normalize=normalize, seed=0, device=torch.device("cpu"))


def test_without_data_it_learns_a_graph_labelled_synthetic(train):
    report = train("--epochs", 100)
    assert report["synthetic"] and "synthetic" in report["data"]
    assert 0.6 < report["test_accuracy"][0] < 0.95


def test_the_default_recipe_learns_cora(train, data_dir):
    report = train(data_dir / "cora.npz", "--epochs", 100)
    assert report["split"] == {"random": False, "train": 140, "val": 500, "test": 1000}
    assert report["normalized"] and not report["synthetic"]
    assert report["test_accuracy"][0] > 0.75


def test_each_run_can_be_repeated_from_its_seed(train):
    both, second = train("--epochs", 3, "--runs", 2, "--seed", 5), train("--epochs", 3, "--seed", 6)
    assert both["seeds"] == [5, 6]
    assert both["test_accuracy"][0] != both["test_accuracy"][1] == second["test_accuracy"][0]


def test_the_model_tested_is_the_one_that_validation_chose(train):
    stopped = train("--lr", 0.3, "--patience", 3, "--epochs", 100)
    assert stopped["best_epoch"][0] + 3 <= stopped["epochs"][0] < 100
    cut = train("--lr", 0.3, "--epochs", stopped["best_epoch"][0])
    assert cut["test_accuracy"] == stopped["test_accuracy"]


def test_test_labels_have_no_say_in_training(train, save):
    honest = train(save(**MASKS), "--epochs", 30)
    flipped = train(save(**MASKS, y=(NODES + MASKS["test_mask"]) % 2), "--epochs", 30)
    assert flipped["best_epoch"] == honest["best_epoch"]
    assert flipped["test_accuracy"][0] == pytest.approx(1 - honest["test_accuracy"][0])


def test_stopping_waits_on_either_measure_and_keeps_on_both():
    stopping = EarlyStopping(patience=2)
    epochs = [(1.0, 0.5), (1.1, 0.4), (0.9, 0.4), (1.2, 0.6), (0.8, 0.6), (0.9, 0.5), (0.9, 0.5)]
    kept, exhausted = zip(*[(stopping.update(*epoch), stopping.exhausted) for epoch in epochs], strict=True)
    assert kept == (True, False, False, False, True, False, False)
    assert exhausted == (False,) * 6 + (True,)


def test_of_several_splits_the_first_is_used(save):
    task = task_of(save(**{key: np.stack([mask, mask[::-1]], axis=1) for key, mask in MASKS.items()}))
    assert task.train.tolist() == list(range(20))


def test_text_says_when_the_split_is_random(capsys, save):
    assert main(["train", str(save()), "--epochs", "2", "--runs", "2", "--seed", "3"]) == 0
    out = capsys.readouterr().out
    assert "random with seed 3" in out
    assert "Test accuracy on rings" in out and "over 2 runs" in out


def test_reverse_edges_are_added_unless_directed(train, save):
    assert [train(save(), "--epochs", 1, *flag)["edges"] for flag in ([], ["--directed"])] == [120, 60]


def test_a_bag_of_words_is_normalised_and_sparse_even_if_stored_dense(save):
    x = np.zeros((60, 10))
    x[1:, :2] = [1, 3]
    task = task_of(save(x=x))
    assert task.x.layout == torch.sparse_csr
    assert task.x.to_dense().tolist() == (x / 4).tolist()
    assert task_of(save(x=x), normalize=False).x.to_dense().tolist() == x.tolist()


def test_other_features_are_standardised_on_the_training_nodes_unless_told_otherwise(save):
    x = np.stack([NODES - 1.0, NODES * 1000.0 + 3], axis=1)
    path = save(x=x, **MASKS)
    assert task_of(path).x.numpy() == pytest.approx((x - x[:20].mean(0)) / x[:20].std(0), rel=1e-5)
    assert task_of(path, normalize=False).x.tolist() == x.tolist()
    assert task_of(path, normalize=True).x[0].tolist() == [-0.25, 0.75]


@pytest.mark.parametrize("flags", [20, 120])
def test_a_measure_is_standardised_beside_many_flags(save, flags):
    words = 1.0 * (NODES[:, None] % 20 == np.arange(flags) % 20)
    x = task_of(save(x=np.column_stack([NODES * 1000, words]), **MASKS)).x.to_dense()
    assert x[:20, 0].std(correction=0) == pytest.approx(1)
    assert x[0, 1] == pytest.approx(1 / 6 if flags == 120 else 19**0.5)


def test_only_a_bag_of_words_gets_the_papers_split(save):
    assert len(task_of(save()).train) == 36
    for words in np.eye(60), (NODES[:, None] + np.arange(100)) % 2:
        assert len(task_of(save(x=words)).train) == 20


def test_labels_may_have_gaps_and_nodes_may_lack_one(save):
    task = task_of(save(y=np.array([7, 10**12, -1])[NODES % 3, None]))
    assert (task.num_classes, task.y[:3].tolist()) == (2, [0, 1, -1])
    assert task.y[torch.cat([task.train, task.val, task.test])].min() == 0


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": None}, "no node features"),
        ({"x": np.full((60, 2), np.nan)}, "NaN"),
        ({"y": None}, "no labels"),
        ({"y": NODES / 7}, "fractions; pass --task"),
        ({"y": NODES // 2 + 100}, "30 numbers from 100 to 129; pass --task"),
        ({"x": np.full((60, 2), 1e60)}, "too large for float32"),
        ({"y": NODES * 0}, "at least two classes"),
        ({"y": NODES}, "too few labelled nodes"),
        ({"y": np.ones((60, 3), int)}, "one class for each node"),
        ({"y": [0, 1], "batch": NODES % 2}, "whole graphs"),
        ({"num_src": 60, "num_dst": 61}, "bipartite"),
        ({**MASKS, "val_mask": None}, "val_mask is missing"),
        ({**MASKS, "val_mask": NODES < 0}, "val_mask selects no node"),
        ({**MASKS, "val_mask": np.ones((60, 2), bool)}, "needs one split"),
        ({**MASKS, "test_mask": NODES == 0}, "train_mask and test_mask share 1"),
        ({**MASKS, "y": NODES % 3 - 1}, "have no label"),
    ],
)
def test_unusable_data_gets_one_line_with_the_file_and_the_cause(capsys, save, arrays, cause):
    assert main(["train", str(save(**arrays))]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert "rings.npz" in err and cause in err


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["missing.npz"], "missing.npz: no such file"),
        (["--lr", "1e30", "--epochs", "20"], "diverged"),
        (["--hidden", "2000000000", "--heads", "10000"], "memory"),
    ],
)
def test_a_mistake_leaves_stdout_empty_for_json(capsys, argv, cause):
    assert main(["train", "--json", *argv]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err
