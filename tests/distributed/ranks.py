"""Real processes that are started once, and form a new gloo group on loopback for each call."""

import datetime
import multiprocessing
import os
import sys
import tempfile
import traceback

import torch
import torch.distributed as dist

ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
# Only a hang takes this long. The group would wait longer, so its timeout cannot pass for a noticed failure.
PATIENCE = 300


def _serve(rank, pipe):
    os.environ.update(ENVIRONMENT)
    torch.set_num_threads(1)
    while True:
        store, size, function, arguments = pipe.recv()
        os.environ["WORLD_SIZE"] = str(size)
        timeout = datetime.timedelta(seconds=2 * PATIENCE)
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size, timeout=timeout)
        torch.manual_seed(0)
        try:
            result = function(*arguments)
        except Exception:
            pipe.send(("raised", traceback.format_exc()))
            return
        dist.barrier()
        dist.destroy_process_group()
        pipe.send(("returned", result))


class Ranks:
    def __init__(self):
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["torch", "torch._dynamo"])
        self._workers = []

    def attempt(self, size, function, *arguments):
        """For each rank: ("returned", result), ("raised", traceback) or ("died", None)."""
        for rank in range(len(self._workers), size):
            ours, theirs = self._context.Pipe()
            process = self._context.Process(target=_serve, args=(rank, theirs), daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        with tempfile.TemporaryDirectory() as folder:
            for _, pipe in self._workers[:size]:
                pipe.send((f"{folder}/store", size, function, arguments))
            outcomes = [self._outcome(pipe) for _, pipe in self._workers[:size]]
        if any(kind != "returned" for kind, _ in outcomes):
            self.close()
        return outcomes

    def run(self, size, function, *arguments):
        outcomes = self.attempt(size, function, *arguments)
        assert all(kind == "returned" for kind, _ in outcomes), "\n".join(f"{k}: {x}" for k, x in outcomes)
        return [result for _, result in outcomes]

    def close(self):
        for process, pipe in self._workers:
            process.kill()
            process.join()
            pipe.close()
        self._workers = []

    @staticmethod
    def _outcome(pipe):
        try:
            return pipe.recv() if pipe.poll(PATIENCE) else ("hung", None)
        except EOFError:
            return "died", None
