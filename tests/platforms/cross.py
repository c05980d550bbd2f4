"""Compiles and links the CPU module for macOS or Windows, with the Clang and the system headers of ziglang.

    python -m tests.platforms.cross macos | windows [CMake's arguments]

The build is the project's own CMakeLists.txt, with warnings as errors. Nothing is run.
"""

import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

from tests.sanitize import ROOT, build

ZIG = [sys.executable, "-m", "ziglang"]


class Platform(NamedTuple):
    triple: str
    system: str
    processor: str
    suffix: str
    # What Python's headers need from this platform's pyconfig.h.
    macros: tuple[str, ...]


COMMON_MACROS = (
    *("SIZEOF_INT 4", "SIZEOF_LONG_LONG 8", "SIZEOF_VOID_P 8", "SIZEOF_SIZE_T 8", "HAVE_SSIZE_T 1"),
    *("HAVE_ERRNO_H 1", "HAVE_STDDEF_H 1", "HAVE_SYS_TYPES_H 1", "HAVE_WCHAR_H 1", "HAVE_BUILTIN_ATOMIC 1"),
)
PLATFORMS = {
    "macos": Platform(
        "aarch64-macos", "Darwin", "arm64", ".so", ("SIZEOF_LONG 8", "SIZEOF_WCHAR_T 4", "HAVE_PTHREAD_H 1")
    ),
    "windows": Platform(
        "x86_64-windows-gnu",
        "Windows",
        "AMD64",
        ".pyd",
        (
            "SIZEOF_LONG 4",
            "SIZEOF_WCHAR_T 2",
            "MS_WINDOWS",
            "MS_WIN64",
            "NT_THREADS",
            "Py_ENABLE_SHARED 1",
            "HAVE_DECLSPEC_DLL",
        ),
    ),
}


def write_headers(folder: Path, platform: Platform) -> Path:
    """Python's headers are the same everywhere, but for pyconfig.h."""
    headers = folder / "include"
    if not headers.exists():
        shutil.copytree(sysconfig.get_path("include"), headers)
        macros = "".join(f"#define {macro}\n" for macro in (*COMMON_MACROS, *platform.macros))
        (headers / "pyconfig.h").write_text(f"#pragma once\n{macros}")
    return headers


def write_import_library(folder: Path, headers: Path) -> Path:
    """Windows binds Python's names when it links, so this lists those that the headers declare."""
    text = "".join(path.read_text(encoding="utf-8") for path in sorted(headers.rglob("*.h")))
    pattern = r"PyAPI_(?:FUNC|DATA)\([^)]*\)\s*(?:_Py_NO_RETURN\s*)?\**\s*(\w+)"
    name = f"python{sys.version_info.major}{sys.version_info.minor}"
    definition, library = folder / f"{name}.def", folder / f"{name}.lib"
    names = sorted(set(re.findall(pattern, text)))
    definition.write_text("\n".join([f"LIBRARY {name}.dll", "EXPORTS", *names]))
    subprocess.run([*ZIG, "dlltool", "-m", "i386:x86-64", "-d", definition, "-l", library], check=True)
    return library


def write_compiler(folder: Path, platform: Platform) -> Path:
    compiler = folder / "c++"
    lines = [
        "#!/bin/bash",
        # Zig's linker crashes on a bundle, as Python's modules are on macOS. A library links the same code.
        'arguments=("${@/#-bundle/-shared}")',
        # Zig takes -static to ask for an archive, and -ldl comes from the host's Python. -lm is harmless.
        'arguments=("${arguments[@]/#-static/-lm}")',
        f'exec {shlex.join(ZIG)} c++ -target {platform.triple} "${{arguments[@]/#-ldl/-lm}}"',
    ]
    compiler.write_text("\n".join(lines))
    compiler.chmod(0o755)
    return compiler


def main(arguments: list[str]) -> str | None:
    if not arguments or arguments[0] not in PLATFORMS:
        return __doc__
    name, *options = arguments
    platform, folder = PLATFORMS[name], ROOT / "build" / name
    headers = write_headers(folder, platform)
    if name == "windows":
        options.append(f"-DPython_LIBRARY={write_import_library(folder, headers)}")
    build(
        ROOT,
        folder / "module",
        f"-DCMAKE_SYSTEM_NAME={platform.system}",
        f"-DCMAKE_SYSTEM_PROCESSOR={platform.processor}",
        f"-DCMAKE_CXX_COMPILER={write_compiler(folder, platform)}",
        *("-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_COMPILE_WARNING_AS_ERROR=ON"),
        f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={folder}",
        f"-DPython_INCLUDE_DIR={headers}",
        f"-DPYTHON_MODULE_EXTENSION={platform.suffix}",
        *options,
    )
    print(f"Compiled and linked for {platform.triple}: {folder / f'_cpu{platform.suffix}'}")
    return None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
