"""`fastgat train` on several ranks."""

import contextlib
import io
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from fastgat.cli import main
from fastgat.data import synthetic_citations
from tests.distributed.ranks import ENVIRONMENT, PATIENCE


def train(options):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(["train", "--json", *options.split()]) == 0
    return json.loads(out.getvalue() or "null")


def weights(path):
    return torch.load(path, weights_only=True)["model"]


@pytest.mark.parametrize("size", [2, 3, 4])
def test_cora_reaches_the_same_accuracy(ranks, data_dir, size):
    options = f"{data_dir / 'cora.npz'} --dropout 0 --epochs 20 --lr 0.02"
    alone, (shared, *silent) = train(options), ranks.run(size, train, f"{options} --partition")
    assert shared["ranks"] == size and not any(silent)
    assert shared["best_epoch"] == alone["best_epoch"]
    assert shared["test_accuracy"][0] == pytest.approx(alone["test_accuracy"][0], abs=0.002)
    assert shared["test_accuracy"][0] > 0.75


@pytest.mark.parametrize("sharing", ["--partition {}/parts.txt", "--fanout all,all"])
def test_ranks_take_the_steps_of_one_process(ranks, tmp_path, sharing):
    partition = torch.randint(3, (synthetic_citations().graph.num_dst,))
    (tmp_path / "parts.txt").write_text("\n".join(map(str, partition.tolist())))
    options = f"--dropout 0 --epochs 2 --heads 2 --diffusion hops --max-neighbors 6 --checkpoint {tmp_path}"
    alone = train(f"{options}/alone.pt")
    shared = ranks.run(3, train, f"{options}/shared.pt {sharing.format(tmp_path)}")[0]
    assert shared["test_accuracy"][0] == pytest.approx(alone["test_accuracy"][0], abs=0.002)
    # A step of Adam is 0.005 at any size of gradient, so a wrong one would show.
    both = weights(tmp_path / "shared.pt"), weights(tmp_path / "alone.pt")
    torch.testing.assert_close(*both, atol=1e-4, rtol=0)


def test_edge_weights_and_attributes_follow_their_edges_to_the_ranks(ranks, tmp_path):
    random = np.random.default_rng(0)
    edges = {"edge_weight": random.random(300), "edge_attr": random.normal(size=(300, 2))}
    nodes = {"x": random.normal(size=(60, 4)), "y": np.arange(60) % 3}
    np.savez(tmp_path / "g.npz", edge_index=random.integers(60, size=(2, 300)), **nodes, **edges)
    options = f"{tmp_path}/g.npz --edge-weight --edge-attr --dropout 0 --epochs 2 --checkpoint {tmp_path}"
    train(f"{options}/alone.pt")
    ranks.run(3, train, f"{options}/shared.pt --partition")
    both = weights(tmp_path / "shared.pt"), weights(tmp_path / "alone.pt")
    torch.testing.assert_close(*both, atol=1e-4, rtol=0)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_ranks_weigh_a_rare_class_and_a_quantity_as_one_process_does(ranks, tmp_path, task):
    random, y = np.random.default_rng(0), 5 * (np.arange(60) < 9)
    np.savez(tmp_path / "g.npz", edge_index=random.integers(60, size=(2, 300)), x=random.random((60, 4)), y=y)
    options = f"{tmp_path}/g.npz --task {task} --dropout 0 --epochs 2 --checkpoint {tmp_path}"
    train(f"{options}/alone.pt")
    ranks.run(3, train, f"{options}/shared.pt --partition")
    both = weights(tmp_path / "shared.pt"), weights(tmp_path / "alone.pt")
    torch.testing.assert_close(*both, atol=1e-4, rtol=0)


THREADS_LEFT = """
import pathlib
from fastgat.cli import main

assert main("train --partition --epochs 1 --json".split()) == 0
print(*(path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")))
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads from /proc")
def test_no_thread_of_the_group_outlives_the_job():
    """One that did could abort a finished rank, while Python shuts down."""
    job = (
        os.environ
        | ENVIRONMENT
        | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    )
    command, root = [sys.executable, "-c", THREADS_LEFT], Path(__file__).parents[2]
    started = [
        subprocess.Popen(command, env=job | {"RANK": r}, cwd=root, stdout=subprocess.PIPE) for r in "01"
    ]
    outputs = [rank.communicate(timeout=PATIENCE)[0] for rank in started]
    assert [rank.returncode for rank in started] == [0, 0]
    assert all(b"python" in output and b"gloo" not in output for output in outputs)


@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks in /proc")
def test_a_killed_rank_ends_a_torchrun_job_which_then_resumes(ranks, tmp_path):
    options = f"--fanout 10,10 --heads 2 --epochs 50 --checkpoint-every 1 --checkpoint {tmp_path}"
    port = free_port()
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    command = [sys.executable, *f"{launch} -m fastgat train {options}/cut.pt".split()]
    path, root = tmp_path / "cut.pt", Path(__file__).parents[2]
    with subprocess.Popen(command, env=os.environ | ENVIRONMENT, cwd=root) as job:
        try:
            deadline = time.monotonic() + PATIENCE
            while not (path.exists() and torch.load(path, weights_only=True)["progress"]):
                assert job.poll() is None and time.monotonic() < deadline
                time.sleep(0.02)
            children = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
            os.kill(int(children[-1]), signal.SIGKILL)
            assert job.wait(PATIENCE) != 0
        finally:
            job.terminate()
    assert torch.load(path, weights_only=True)["results"] == []
    resumed, whole = (ranks.run(2, train, f"{options}/{name}")[0] for name in ("cut.pt", "whole.pt"))
    assert resumed["test_accuracy"] == whole["test_accuracy"]
    torch.testing.assert_close(weights(path), weights(tmp_path / "whole.pt"), atol=0, rtol=0)
