"""Builds the compiled modules with CMake and ninja. They do not link libtorch, so torch is not needed.

FASTGAT_CPU=0 skips the CPU module, and FASTGAT_CPU=native builds it for this processor alone.
The CUDA module is built if nvcc is found and works. FASTGAT_CUDA=0 skips it, and FASTGAT_CUDA=1 requires it.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
OLDEST_CMAKE = (3, 24)
CANNOT_BUILD = """
fastgat could not build its CPU kernels: {reason}.
They need Python's headers and a C++17 compiler, GCC or Clang. CXX names one that is not the default.
  Debian, Ubuntu:  apt install g++ python3-dev
  macOS:           xcode-select --install
  Windows:         put LLVM's clang++ on the PATH, as MSVC cannot compile them
Or set FASTGAT_CPU=0 to install without them. GPU tensors then run on Triton, CPU tensors on the slower
reference, and the samplers are missing."""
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
    return ["-DFASTGAT_CPU=OFF", "-DFASTGAT_CUDA=ON", f"-DCMAKE_CUDA_COMPILER={nvcc}", architectures]


def find_nvcc() -> str | None:
    homes = [f"{os.environ[name]}/bin/nvcc" for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    chosen = [os.environ["CUDACXX"]] if os.environ.get("CUDACXX") else []
    return next(filter(None, map(shutil.which, chosen or [*homes, "nvcc", "/usr/local/cuda/bin/nvcc"])), None)


def setting(name: str, choices: dict[str, str]) -> str:
    value = os.environ.get(name, "")
    if value and value not in choices:
        allowed = " or ".join(f"{choice} ({meaning})" for choice, meaning in choices.items())
        raise SystemExit(f"{name} must be {allowed}, got {value!r}")
    return value


def cpu_options() -> list[str] | None:
    """None if the CPU module is not wanted."""
    wanted = setting("FASTGAT_CPU", {"0": "skip", "1": "build", "native": "build for this processor alone"})
    options = ["-DFASTGAT_INSTRUCTION_SETS=native"] if wanted == "native" else []
    if sys.platform == "win32" and not os.environ.get("CXX"):
        options.append("-DCMAKE_CXX_COMPILER=clang++")  # CMake would prefer MSVC
    return None if wanted == "0" else options


def wanted_nvcc() -> str | None:
    wanted = setting("FASTGAT_CUDA", {"0": "skip", "1": "require"})
    nvcc = None if wanted == "0" else find_nvcc()
    if wanted == "1" and not nvcc:
        raise SystemExit("FASTGAT_CUDA=1, but nvcc was not found: set CUDA_HOME or CUDACXX")
    return nvcc


def has_cmake() -> bool:
    try:
        report = subprocess.run(["cmake", "--version"], capture_output=True, text=True).stdout
    except OSError:
        return False
    return tuple(map(int, re.findall(r"\d+", report)[:2])) >= OLDEST_CMAKE


def build_tools() -> list[str]:
    """What pip must fetch for the build."""
    if cpu_options() is None and not wanted_nvcc():
        return []
    cmake = [] if has_cmake() else ["cmake>={}.{}".format(*OLDEST_CMAKE)]
    return ["pybind11>=2.13", "ninja>=1.11", *cmake]


class CMakeBuild(build_ext):
    def run(self) -> None:
        # Read now: setuptools turns `inplace` off while it builds.
        self.final_paths = {e.name: Path(self.get_ext_fullpath(e.name)) for e in self.extensions}
        super().run()

    def build_extensions(self) -> None:
        options, nvcc = cpu_options(), wanted_nvcc()
        if options is None:
            self.leave_out("fastgat._cpu")
        else:
            self.build_cpu(options)
        if not (nvcc and self.build_cuda(nvcc, required=os.environ.get("FASTGAT_CUDA") == "1")):
            self.leave_out("fastgat._cuda")

    def leave_out(self, name: str) -> None:
        # One from an earlier build may not fit this version's Python code.
        for path in (self.final_paths[name], Path(self.get_ext_fullpath(name))):
            path.unlink(missing_ok=True)
        self.extensions[:] = [e for e in self.extensions if e.name != name]

    def build_cpu(self, options: list[str]) -> None:
        try:
            self.build_module("_cpu", *options)
        except subprocess.CalledProcessError as error:
            step = "compiling" if "--build" in error.cmd else "CMake's search for a compiler and the headers"
            raise SystemExit(CANNOT_BUILD.format(reason=f"{step} failed, as shown above")) from None
        except (OSError, ImportError) as error:
            raise SystemExit(CANNOT_BUILD.format(reason=f"a build tool is missing ({error})")) from None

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
        import pybind11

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
    setup(ext_modules=modules, cmdclass={"build_ext": CMakeBuild}, setup_requires=build_tools())
