"""Builds the compiled modules with CMake and ninja. They do not link libtorch, so torch is not needed."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        work = Path(self.build_temp).resolve()
        output = Path(self.get_ext_fullpath("fastgat._cpu")).resolve().parent
        configure = [
            # An earlier isolated build leaves a cache that names its own, deleted, ninja.
            *("cmake", "--fresh", "-S", str(ROOT), "-B", str(work), "-G", "Ninja"),
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        subprocess.run(configure, check=True)
        subprocess.run(["cmake", "--build", str(work)], check=True)


setup(ext_modules=[Extension("fastgat._cpu", sources=[])], cmdclass={"build_ext": CMakeBuild})
