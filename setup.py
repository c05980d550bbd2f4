"""Builds the compiled modules with CMake and ninja. They do not link libtorch, so torch is not needed.

The CUDA module is built if nvcc is found and works. FASTGAT_CUDA=0 skips it, and FASTGAT_CUDA=1 requires it.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
DEFAULT_ARCHITECTURES = "7.5 8.0 9.0+PTX"
# The names that torch accepts, for the generations that the kernels support.
NAMED_ARCHITECTURES = {
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}


def cuda_architectures() -> list[str]:
    """TORCH_CUDA_ARCH_LIST in CMake's notation."""
    given = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").strip() or DEFAULT_ARCHITECTURES
    result = []
    for name in " ".join(NAMED_ARCHITECTURES.get(word, word) for word in given.split()).split():
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", name)
        if not match:
            raise ValueError(f"TORCH_CUDA_ARCH_LIST must be like '8.0;9.0+PTX', got {name!r} in it")
        # The kernels use nothing that needs the suffix of 9.0a, and without it they run on more GPUs.
        result += [f"{match[1]}{match[2]}-{kind}" for kind in ("real", "virtual")[: 2 if match[3] else 1]]
    return list(dict.fromkeys(result))


def cuda_options(nvcc: str) -> list[str]:
    architectures = f"-DCMAKE_CUDA_ARCHITECTURES={';'.join(cuda_architectures())}"
    return ["-DFASTGAT_CUDA=ON", f"-DCMAKE_CUDA_COMPILER={nvcc}", architectures]


def find_nvcc() -> str | None:
    homes = [f"{os.environ[name]}/bin/nvcc" for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    chosen = [os.environ["CUDACXX"]] if os.environ.get("CUDACXX") else []
    return next(filter(None, map(shutil.which, chosen or [*homes, "nvcc", "/usr/local/cuda/bin/nvcc"])), None)


class CMakeBuild(build_ext):
    def run(self) -> None:
        # Read now: setuptools turns `inplace` off while it builds.
        self.final_cuda_path = Path(self.get_ext_fullpath("fastgat._cuda"))
        super().run()

    def build_extensions(self) -> None:
        wanted = os.environ.get("FASTGAT_CUDA", "")
        if wanted not in ("", "0", "1"):
            raise ValueError(f"FASTGAT_CUDA must be 0 (skip) or 1 (require), got {wanted!r}")
        nvcc = None if wanted == "0" else find_nvcc()
        if wanted == "1" and not nvcc:
            raise RuntimeError("FASTGAT_CUDA=1, but nvcc was not found: set CUDA_HOME or CUDACXX")
        self.build_module("_cpu")
        if not (nvcc and self.build_cuda(nvcc, required=wanted == "1")):
            # One from an earlier build may not fit this version's Python code.
            for path in (self.final_cuda_path, Path(self.get_ext_fullpath("fastgat._cuda"))):
                path.unlink(missing_ok=True)
            self.extensions[:] = [e for e in self.extensions if e.name != "fastgat._cuda"]

    def build_cuda(self, nvcc: str, required: bool) -> bool:
        try:
            self.build_module("_cuda", *cuda_options(nvcc))
        except (subprocess.CalledProcessError, ValueError) as error:
            if required:
                raise
            reason = error if isinstance(error, ValueError) else f"{nvcc} failed, as shown above"
            print(f"warning: installing fastgat without its CUDA kernels: {reason}", file=sys.stderr)
            return False
        return True

    def build_module(self, name: str, *options: str) -> None:
        work = Path(self.build_temp, name).resolve()
        output = Path(self.get_ext_fullpath(f"fastgat.{name}")).resolve().parent
        configure = [
            # An earlier isolated build leaves a cache that names its own, deleted, ninja.
            *("cmake", "--fresh", "-S", str(ROOT), "-B", str(work), "-G", "Ninja"),
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            *options,
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        subprocess.run(configure, check=True)
        subprocess.run(["cmake", "--build", str(work), "--target", name], check=True)


if __name__ == "__main__":
    modules = [Extension(f"fastgat.{name}", sources=[]) for name in ("_cpu", "_cuda")]
    setup(ext_modules=modules, cmdclass={"build_ext": CMakeBuild})
