"""Why the cuda backend says that it cannot run, on made-up machines."""

import runpy
from types import SimpleNamespace

import pytest
import torch

from fastgat.backends import cuda


@pytest.fixture
def reason(monkeypatch):
    def on(gpus=((9, 0),), built="75-real 80-real 90-real 90-virtual", driver=12080, torch_for="cuda"):
        module = built and SimpleNamespace(
            architectures=built, runtime_version=12040, driver_version=lambda: driver
        )
        monkeypatch.setattr(cuda.launch, "module", module)
        monkeypatch.setattr(cuda.launch, "not_loaded", "fastgat._cuda was not built")
        for kind in ("cuda", "hip"):
            monkeypatch.setattr(torch.version, kind, "1.0" if kind == torch_for else None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_capability", gpus.__getitem__)
        # A new copy of the module, since it remembers its answer.
        return runpy.run_path(cuda.__file__)["missing"]("cuda")

    return on


@pytest.mark.parametrize(
    "machine",
    [
        {},
        {"gpus": [(7, 5), (8, 6), (8, 9)]},
        {"gpus": [(12, 0)]},
        {"driver": 12000},
        {"built": "90a", "gpus": [(9, 0)]},
        {"built": "100-real", "gpus": [(10, 3)]},
    ],
    ids=str,
)
def test_machines_that_run_it(reason, machine):
    assert reason(**machine) is None


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ({"torch_for": "hip"}, "ROCm"),
        ({"torch_for": "cpu"}, "torch was built without CUDA"),
        ({"gpus": []}, "no GPU"),
        ({"built": None}, "was not built; reinstall with nvcc"),
        ({"driver": 11080}, "driver is for CUDA 11.8, and the kernels were built with 12.4"),
        ({"driver": 12000, "gpus": [(12, 0)]}, "driver is for CUDA 12.0"),
        ({"gpus": [(9, 0), (7, 0)]}, "no code for GPU 1; reinstall with 7.0 in TORCH_CUDA_ARCH_LIST"),
        ({"built": "86-real", "gpus": [(8, 0)]}, "no code for GPU 0"),
        ({"built": "80-real", "gpus": [(9, 0)]}, "no code for GPU 0"),
    ],
    ids=str,
)
def test_machines_that_do_not(reason, machine, expected):
    assert expected in reason(**machine)
