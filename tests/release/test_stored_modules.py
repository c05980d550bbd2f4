"""Whole modules that an earlier release pickled still open, give the same numbers and train."""

import copy
import io
import re
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fastgat
from fastgat.swap import gain
from tests.release.modules import call, output_and_gradients

STORED = Path(__file__).with_name("stored")
FILES = [torch.load(STORED / f"modules-{form}.pt", weights_only=True) for form in (1, 2)]
SAMPLES = {
    f"{name}, form {form}": sample | {"tensors": file["inputs"]}
    for form, file in enumerate(FILES, 1)
    for name, sample in file["samples"].items()
}


@pytest.fixture
def module(name, request):
    if "dgl" in name:
        request.getfixturevalue("dgl")
    if "pyg." in name or " pyg " in name:
        pytest.importorskip("torch_geometric")
    return torch.load(io.BytesIO(SAMPLES[name]["pickle"].numpy().tobytes()), weights_only=False)


def inputs_of(name):
    return SAMPLES[name]["inputs"], SAMPLES[name]["tensors"]


def assert_as_stored(module, name):
    assert_close(output_and_gradients(module, *inputs_of(name)), SAMPLES[name]["expected"])


@pytest.mark.parametrize("name", SAMPLES)
def test_a_stored_module_gives_the_stored_outputs_and_gradients(module, name):
    assert_as_stored(module, name)
    assert_as_stored(copy.deepcopy(module), name)
    assert type(module).__name__ in repr(module)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_stored_module_trains(module, name):
    def loss():
        torch.manual_seed(0)  # the same dropout at every step
        return call(module.train(), *inputs_of(name)).square().mean()

    optimizer, before = torch.optim.SGD(module.parameters(), lr=1e-3), loss()
    before.backward()
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())
    optimizer.step()
    assert loss() < before


def is_fused(module, name):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call(module, *inputs_of(name))
    return any(event.name in ("FusedAttention", "FusedLayer") for event in profile.events())


@pytest.mark.parametrize("name", [name for name in SAMPLES if name.startswith("accelerated")])
def test_a_stored_accelerated_model_is_still_fused_and_can_be_restored(module, name, monkeypatch):
    monkeypatch.setitem(gain.LEAST_ELEMENTS, "pairs", 0)  # the stored graph has seven nodes
    assert is_fused(module, name)
    assert_as_stored(module, name)
    assert not is_fused(fastgat.restore(module), name)
    assert_as_stored(module, name)


@pytest.mark.parametrize("path", sorted(STORED.iterdir()), ids=lambda path: path.name)
def test_a_stored_file_names_no_folder(path):
    assert not re.search(rb"/(home|root|tmp|usr|opt|work|Users)/|site-packages|\w\.py\b", path.read_bytes())
