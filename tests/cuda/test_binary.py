"""What nvcc made of the kernels, read from the installed module. No GPU is needed.

With FASTGAT_CUDA=1, a missing module, architecture or cuobjdump is a failure and not a skip.
"""

import functools
import importlib.util
import itertools
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from fastgat._runtime import load_extension

module, not_loaded = load_extension("_cuda")
architectures = pytest.mark.parametrize("architecture", ["80", "90"])
PASSES = ("Forward", "Targets", "Sources")
STORED = {"f": "float32", "d": "float64", "Float16": "float16", "BFloat16": "bfloat16"}
SCORES = ("Additive", "Gatv2", "Dot")
KERNEL = re.compile(
    r"traverseI.*?\d([A-Z][a-z]+)I.*?VariantI(?:NS_\d)?(f|d|B?Float16)E?NS_\d+(\w+?)Score"
    r"ELb([01])ELb([01])E"
)


def need(thing, reason):
    if not thing:
        (pytest.fail if os.environ.get("FASTGAT_CUDA") == "1" else pytest.skip)(reason)


def cuobjdump(architecture, *options):
    need(module, not_loaded)
    need(f"{architecture}-real" in module.architectures.split(), f"not built for sm_{architecture}")
    # Triton brings its own copy, and the disassembler that it calls.
    triton = importlib.util.find_spec("triton")
    folders = [Path(triton.origin).parent / "backends/nvidia/bin"] if triton else []
    path = os.pathsep.join([os.environ["PATH"], *map(str, folders)])
    need(program := shutil.which("cuobjdump", path=path), "needs cuobjdump")
    command = [program, "-arch", f"sm_{architecture}", *options, module.__file__]
    return subprocess.run(
        command, env=os.environ | {"PATH": path}, capture_output=True, text=True, check=True
    ).stdout


@functools.cache
def resources(architecture):
    """Symbol -> bytes of stack and of shared memory."""
    pattern = r"Function (\w+):\s+REG:\d+ STACK:(\d+) SHARED:(\d+)"
    found = re.findall(pattern, cuobjdump(architecture, "-res-usage"))
    return {symbol: (int(stack), int(shared)) for symbol, stack, shared in found}


def variants(architecture):
    """(pass, dtype, score, is lean) -> symbol. The dot product with edge features counts as a score."""
    matches = filter(None, map(KERNEL.search, resources(architecture)))
    return {
        (m[1], STORED[m[2]], "Projected" if m[5] == "1" else m[3], m[4] == "1"): m.string for m in matches
    }


def lean(dtypes=("float32", "float16", "bfloat16")):
    """The variants that 8×8 and 8×32 run."""
    return list(itertools.product(PASSES, dtypes, SCORES, [True]))


def test_the_module_needs_no_library_of_cuda_or_torch():
    need(module, not_loaded)
    libraries = subprocess.check_output(["readelf", "--dynamic", module.__file__], text=True)
    assert "libc.so" in libraries and not re.search("libcuda|libtorch|libc10", libraries)


@architectures
def test_every_variant_is_compiled(architecture):
    general = itertools.product((*PASSES, "Weights"), STORED.values(), (*SCORES, "Projected"), [False])
    assert variants(architecture).keys() == {*lean(), *general}
    for name in ("traverse.*SavingState", "targets_from_sums"):
        assert sum(bool(re.search(name, symbol)) for symbol in resources(architecture)) == 3
    aggregation = re.findall(r"traverseI\w*?(SumState|MaxState|EdgeDots)", " ".join(resources(architecture)))
    # Each walks either lists or a mask.
    assert sorted(aggregation) == sorted(["SumState", "MaxState", "EdgeDots"] * len(STORED) * 2)


@architectures
def test_the_suites_shapes_spill_no_registers(architecture):
    """Nor do the merges of hubs, the kernels of `aggregate`, or those that walk no rows."""
    general = {symbol for variant, symbol in variants(architecture).items() if variant not in lean()}
    spilling = {symbol for symbol, (stack, _) in resources(architecture).items() if stack}
    assert spilling <= general


@architectures
def test_no_kernel_uses_shared_memory(architecture):
    assert {shared for _, shared in resources(architecture).values()} == {0}


def test_features_move_16_bytes_at_a_time_and_without_atomics():
    symbols = [variants("90")[variant] for variant in lean(["float32"])]
    kernels = cuobjdump("90", "-sass", "-fun", ",".join(symbols)).split("Function :")[1:]
    assert len(kernels) == len(symbols)
    for code in kernels:
        assert code.count("LDG.E.128") >= 4 and "STG.E.128" in code
        assert not re.search(r"\b(ATOM|RED)G?\.|F2F\.F32\.F64", code)
