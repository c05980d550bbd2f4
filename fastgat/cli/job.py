"""The processes that `torchrun` started for one training job. Without it, the job is this process."""

import contextlib
import datetime
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import fastgat.distributed  # noqa: F401  (imported before a group exists, it lets that group be freed)

# How long ranks wait for a machine that has gone silent. A process that dies is noticed at once.
_TIMEOUT = datetime.timedelta(minutes=10)


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[torch.device]:
    """Join the job, if there is one, and yield this rank's device."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", device.index)))
        if device.index >= torch.cuda.device_count():
            raise ValueError(f"each process needs a GPU of its own, and there is no {device}")
        torch.cuda.set_device(device)
    if size() > 1:  # The caller has a group already, and keeps it.
        yield device
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
    try:
        yield device
    except BaseException:
        if device.type == "cpu":  # NCCL would wait for ranks which wait for this one.
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if size() > 1 else 0


def from_all(thing: Any) -> list[Any]:
    """Every rank's `thing`, in the order of the ranks."""
    things = [thing] * size()
    if size() > 1:
        dist.all_gather_object(things, thing)
    return things


def from_first(thing: Any) -> Any:
    things = [thing]
    if size() > 1:
        dist.broadcast_object_list(things)
    return things[0]


def average_gradients(model: nn.Module, count: int) -> None:
    """Turn the gradients of a loss summed over this rank's `count` nodes into those of the mean over all.

    DDP would not do: it regroups its buckets after one step, so a resumed run would add in another order.
    """
    grads: Any = [parameter.grad for parameter in model.parameters()]
    flat = torch.cat([*(grad.flatten() for grad in grads), grads[0].new_tensor([count])])
    dist.all_reduce(flat)
    for grad, mean in zip(grads, (flat[:-1] / flat[-1]).split([g.numel() for g in grads]), strict=True):
        grad.copy_(mean.view_as(grad))
