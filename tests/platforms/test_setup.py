"""How setup.py reads the environment, and what it does where it cannot compile."""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def script():
    pytest.importorskip("setuptools", minversion="77")
    return runpy.run_path(str(ROOT / "setup.py"))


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


@pytest.fixture
def build_wheel(script, tmp_path):
    """Runs setup.py on a copy of the build's files, with the given environment."""
    (tmp_path / "fastgat").mkdir()
    for name in (
        "setup.py",
        "pyproject.toml",
        "README.md",
        "LICENSE",
        "CMakeLists.txt",
        "fastgat/__init__.py",
    ):
        shutil.copy(ROOT / name, tmp_path / name)
    # As pip runs it, which fetches the build's tools itself.
    program = "from setuptools import build_meta; print(build_meta.build_wheel('dist'))"

    def run(**variables):
        environment = os.environ | {"FASTGAT_CUDA": "0", "FASTGAT_CPU": ""} | variables
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
        return subprocess.run([sys.executable, "-c", program], **options)

    return run


def test_a_missing_compiler_ends_the_install_with_advice(build_wheel, tmp_path):
    result = build_wheel(CXX=str(tmp_path / "no-compiler"))
    advice = result.stderr.partition("fastgat could not build its CPU kernels")[2]
    assert result.returncode and "FASTGAT_CPU=0" in advice and "Traceback" not in result.stderr


def test_an_install_without_the_cpu_module_needs_no_tool_and_drops_an_old_module(build_wheel, tmp_path):
    stale = tmp_path / f"build/lib.{sysconfig.get_platform()}-{sys.implementation.cache_tag}/fastgat"
    stale.mkdir(parents=True)
    (stale / "kept.py").touch()
    (stale / f"_cpu{sysconfig.get_config_var('EXT_SUFFIX')}").touch()
    result = build_wheel(FASTGAT_CPU="0", PATH="")
    assert result.returncode == 0, result.stderr
    with zipfile.ZipFile(tmp_path / "dist" / result.stdout.split()[-1]) as wheel:
        assert {Path(name).name for name in wheel.namelist() if "fastgat/" in name} == {
            "__init__.py",
            "kept.py",
        }


def test_only_the_tools_that_are_lacking_are_fetched(script, monkeypatch, tmp_path):
    monkeypatch.setenv("FASTGAT_CUDA", "0")
    monkeypatch.setenv("FASTGAT_CPU", "0")
    assert script["build_tools"]() == []
    monkeypatch.setenv("FASTGAT_CPU", "native")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "cmake>=3.24" in script["build_tools"]()
    for version, is_fetched in [("3.22.1", True), ("4.0.0", False)]:
        (tmp_path / "cmake").write_text(f"#!/bin/sh\necho cmake version {version}\n")
        (tmp_path / "cmake").chmod(0o755)
        assert ("cmake>=3.24" in script["build_tools"]()) == is_fetched


def test_a_bad_setting_is_named(script, monkeypatch):
    monkeypatch.setenv("FASTGAT_CPU", "off")
    with pytest.raises(SystemExit, match=r"FASTGAT_CPU must be 0 .* got 'off'"):
        script["cpu_options"]()
