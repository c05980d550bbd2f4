"""How setup.py reads the environment."""

import runpy
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def script():
    pytest.importorskip("pybind11")
    pytest.importorskip("setuptools")
    return runpy.run_path(str(Path(__file__).parents[2] / "setup.py"))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", "75-real 80-real 90-real 90-virtual"),
        ("8.6;12.0+PTX", "86-real 120-real 120-virtual"),
        ("9.0a Hopper", "90-real 90-virtual"),
    ],
)
def test_architectures_are_given_as_to_torch(script, monkeypatch, given, expected):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", given)
    assert script["cuda_architectures"]() == expected.split()


def test_a_bad_architecture_is_named(script, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0 sm_90")
    with pytest.raises(ValueError, match=r"TORCH_CUDA_ARCH_LIST .* 'sm_90'"):
        script["cuda_architectures"]()


def test_the_named_nvcc_is_taken_or_none(script, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDACXX", str(tmp_path / "nvcc"))
    assert script["find_nvcc"]() is None
    (tmp_path / "nvcc").touch(0o755)
    assert script["find_nvcc"]() == str(tmp_path / "nvcc")
