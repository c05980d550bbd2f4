"""Whole training through the emulated CUDA kernels. tests/cuda/emulate.py runs this at full size."""

import pytest
import torch

import fastgat
from fastgat.cli import main
from tests.cuda import counts, emulate

pytestmark = pytest.mark.skipif(not emulate.IS_FULL_SIZE, reason="runs under tests/cuda/emulate.py")
EPOCHS = 20


def test_cora_gives_the_losses_of_the_cpu_kernels(data_dir, monkeypatch):
    cross_entropy, losses = torch.nn.functional.cross_entropy, []

    def recorded(*arguments, **options):
        loss = cross_entropy(*arguments, **options)
        losses.append(loss.mean().item())
        return loss

    monkeypatch.setattr(torch.nn.functional, "cross_entropy", recorded)
    command = ["train", str(data_dir / "cora.npz"), "--epochs", str(EPOCHS)]
    with counts.metered(skip_kernels=False) as meter:
        with fastgat.use_backend("cpu"):
            assert main(command) == 0 and meter.launches == 0
        assert main(command) == 0
    # In each epoch, two layers take three passes to train and one to validate.
    assert meter.launches >= EPOCHS * 2 * 4
    # The training and validation loss of each epoch, then the test loss.
    on_cpu, on_cuda = torch.tensor(losses, dtype=torch.float64).view(2, 2 * EPOCHS + 1)
    print(f"Last validation loss: {on_cpu[-2]:.6f} on cpu, {on_cuda[-2]:.6f} on cuda")
    print(f"Largest difference: {(on_cuda - on_cpu).abs().max():.1e}")
    assert on_cpu[-2] < on_cpu[1] - 0.01
    torch.testing.assert_close(on_cuda, on_cpu, atol=5e-5, rtol=0)
