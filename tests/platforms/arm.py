"""Runs the tests on aarch64, under qemu.

    python -m tests.platforms.arm [--quick | pytest's arguments]

This cross-compiles the CPU module, and unpacks Debian's Python for arm64 and a torch for it in build/arm. So
all of a test is emulated, the reference and torch's OpenMP included. It needs Debian with the packages
g++-aarch64-linux-gnu and qemu-user, and it installs nothing in the system.
"""

import compileall
import importlib
import itertools
import os
import shlex
import shutil
import subprocess
import sys

from tests.sanitize import ROOT, build

FOLDER = ROOT / "build" / "arm"
SYSTEM, PACKAGES, PYTHON = FOLDER / "system", FOLDER / "packages", FOLDER / "python"
REQUIREMENTS = ROOT / "requirements" / "arm.txt"
COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
# The cores of AWS Graviton2 and Ampere Altra. qemu's default has extensions that it emulates slowly.
PROCESSOR = "neoverse-n1"
TESTS = ["tests/platforms/test_neon.py", "tests/contract", "tests/backends/test_cpu.py"]
QUICK = [*TESTS, "tests/platforms/test_threads.py", "-m", "quick_on_arm"]


def unpack_system() -> str:
    """Fetches Python with an apt state of its own, and returns its version, such as 3.11."""
    state = FOLDER / "apt"
    for name in ("lists", "archives"):
        (state / name / "partial").mkdir(parents=True)
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "APT::Sandbox::User": "root",
        "Dir::Cache": state,
        "Dir::State": state,
        "Dir::State::status": os.devnull,
    }
    apt = ["apt-get", "-qq", *(f"-o={name}={value}" for name, value in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    wanted = ["python3", "libpython3-dev", "libstdc++6"]
    subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *wanted], check=True)
    for package in (state / "archives").glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, SYSTEM], check=True)
    shutil.rmtree(state)
    # Newer releases of Debian leave this link to a package that Python does not need.
    if not (SYSTEM / "lib").exists():
        (SYSTEM / "lib").symlink_to("usr/lib")
    return (SYSTEM / "usr/bin/python3").resolve().name.removeprefix("python")


def compile_bytecode(version: str) -> None:
    """Compiling torch's Python takes a minute under qemu. Bytecode is portable, so the host does it."""
    for module in ("pytest", "torch.fx.experimental.symbolic_shapes"):  # autograd imports that on first use
        importlib.import_module(module)
    # The modules that the host has imported are about those that the tests will.
    stems = [name.replace(".", "/") for name in sys.modules]
    for folder, stem in itertools.product((PACKAGES, SYSTEM / f"usr/lib/python{version}"), stems):
        for source in (folder / f"{stem}.py", folder / stem / "__init__.py"):
            compileall.compile_file(source, quiet=2)


def install() -> None:
    """Makes PYTHON, a script that acts as that interpreter, also for the processes that tests start."""
    shutil.rmtree(FOLDER, ignore_errors=True)
    version = unpack_system()
    target = ["--python-version", version, "--python-platform", "aarch64-manylinux_2_28"]
    uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-cache", "--python", sys.executable]
    subprocess.run([*uv, *target, "--target", PACKAGES, "-r", REQUIREMENTS], check=True)
    compile_bytecode(version)
    command = [
        *("env", f"PYTHONHOME={SYSTEM}/usr", f"PYTHONPATH={PACKAGES}{os.pathsep}{ROOT}"),
        *(EMULATOR, "-cpu", PROCESSOR, "-L", str(SYSTEM), "-0", str(PYTHON), f"{SYSTEM}/usr/bin/python3"),
    ]
    PYTHON.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    PYTHON.chmod(0o755)


def build_module() -> None:
    """Its file name holds the architecture, so it lies in the package beside the host's."""
    (headers,) = SYSTEM.glob("usr/include/python3*")
    build(
        ROOT,
        FOLDER / "module",
        *("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", "-DCMAKE_BUILD_TYPE=Release"),
        f"-DCMAKE_CXX_COMPILER={COMPILER}",
        # Debian's pyconfig.h includes that of the architecture, from there.
        f"-DCMAKE_CXX_FLAGS=-idirafter {shlex.quote(str(headers.parent))}",
        f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={ROOT / 'fastgat'}",
        f"-DPython_EXECUTABLE={PYTHON}",
        f"-DPython_INCLUDE_DIR={headers}",
    )


def main(arguments: list[str]) -> int | str:
    if missing := [name for name in (COMPILER, EMULATOR, "apt-get") if not shutil.which(name)]:
        return f"{' and '.join(missing)} not found: this needs Debian's g++-aarch64-linux-gnu and qemu-user"
    if not PYTHON.exists() or PYTHON.stat().st_mtime < REQUIREMENTS.stat().st_mtime:
        install()
    build_module()
    tests = QUICK if arguments == ["--quick"] else arguments or TESTS
    # A named target that cannot run is an error, and not a skip.
    environment = os.environ | {"FASTGAT_TEST_TARGETS": "cpu-baseline"}
    return subprocess.call([PYTHON, "-m", "pytest", "-q", *tests], cwd=ROOT, env=environment)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
