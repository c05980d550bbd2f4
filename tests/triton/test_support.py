"""Which GPUs the backend accepts, of either vendor."""

from types import SimpleNamespace

import pytest
import torch

from fastgat.backends.triton import support

pytest.importorskip("triton")


@pytest.fixture
def missing_on(monkeypatch):
    """Why the backend would not run on some GPUs, each a compute capability or AMD's name for it."""
    from tests.triton.offline import pretended_gpu

    def ask(*gpus):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: divmod(gpus[index], 10))
        monkeypatch.setattr(
            torch.cuda, "get_device_properties", lambda index: SimpleNamespace(gcnArchName=gpus[index])
        )
        with pretended_gpu(gpus[0]):
            return support.missing("cuda")

    # The backend remembers its answer, which must not outlive the pretence.
    monkeypatch.setattr(support, "_missing", support._missing.__wrapped__)
    return ask


@pytest.mark.parametrize("gpu", [80, 120, "gfx90a:sramecc+:xnack-", "gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_a_recent_gpu_is_accepted(missing_on, gpu):
    assert missing_on(gpu) is None


@pytest.mark.parametrize(
    ("gpus", "reason"),
    [
        ((90, 75), "GPU 1 is sm_75, and Triton needs sm_80"),
        (("gfx906:xnack-",), "GPU 0 is gfx906, and the kernels need one of gfx90a"),
        (("gfx1100", "gfx1036"), "GPU 1 is gfx1036"),
    ],
)
def test_any_old_gpu_is_named(missing_on, gpus, reason):
    assert missing_on(*gpus).startswith(reason)
