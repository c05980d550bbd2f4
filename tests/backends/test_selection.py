import threading

import pytest
import torch

import fastgat
from fastgat.backends import cpu, default_backend, selection


@pytest.fixture(autouse=True)
def no_setting(monkeypatch):
    monkeypatch.delenv("FASTGAT_BACKEND", raising=False)


def test_the_cpu_kernels_are_the_default():
    assert fastgat.available_backends("cpu") == ["cpu", "reference"]
    assert default_backend("cpu") == "cpu"


def test_the_context_beats_the_environment_and_is_undone(monkeypatch):
    monkeypatch.setenv("FASTGAT_BACKEND", "reference")
    with pytest.raises(KeyError), fastgat.use_backend("cpu"):
        assert default_backend("cpu") == "cpu"
        raise KeyError
    assert default_backend("cpu") == "reference"


def test_the_context_is_its_threads_own():
    seen = []
    with fastgat.use_backend("reference"):
        thread = threading.Thread(target=lambda: seen.append(default_backend("cpu")))
        thread.start()
        thread.join()
    assert seen == ["cpu"]


def test_unknown_names_are_refused(monkeypatch):
    with pytest.raises(ValueError, match=r"backend name must be one of .*'gpu'"), fastgat.use_backend("gpu"):
        pass
    with pytest.raises(ValueError, match=r"baseline.*'sse9'"), cpu.use_instruction_set("sse9"):
        pass
    monkeypatch.setenv("FASTGAT_BACKEND", "fast")
    with pytest.raises(ValueError, match="FASTGAT_BACKEND must be one of"):
        fastgat.gat_attention(torch.ones(1, 1, 1), None, None)


def test_a_backend_asked_for_is_never_replaced():
    with fastgat.use_backend("cpu"), pytest.raises(RuntimeError, match="cpu backend cannot run on mps"):
        default_backend("mps")


def test_falling_back_to_the_reference_warns_once():
    selection.preferred.cache_clear()
    with pytest.warns(RuntimeWarning, match="no fused kernels for mps") as caught:
        assert default_backend("mps") == default_backend("mps") == "reference"
    assert len(caught) == 1
