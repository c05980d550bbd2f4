"""The contract suite runs once for each target: a backend, or `cpu-ISA`.

By default these are the CPU's instruction sets and the backends of a GPU if there is one.
FASTGAT_TEST_TARGETS names others, separated by commas; one that cannot run is then an error.
tests/cuda/emulate.py runs the target `cuda` on the host.
"""

import contextlib
import os
import re
import zlib
from dataclasses import dataclass

import pytest
import torch

import fastgat
from fastgat.backends import cpu, memory
from fastgat.graph import cache, plan
from tests import untested
from tests.cuda import emulate

if emulate.BUILD:
    emulate.install()

NAMED = [name for name in os.environ.get("FASTGAT_TEST_TARGETS", "").split(",") if name]
ON_GPU = fastgat.available_backends("cuda")[:-1] if torch.cuda.is_available() else []
TARGETS = NAMED or ["cpu-avx512", "cpu-avx2", "cpu-baseline", *ON_GPU]

# Cases that are slow in Triton's interpreter, and take no path there that the remaining cases miss.
REPEATS_FOR_TRITON = re.compile(
    "|".join(
        [
            # Triton has the same kernels for every route's shape, so 8x8 stands for the two others.
            r"test_rounding.*\[triton.*-(3x5|2x64)",
            r"test_gatv2_features_that_nearly_cancel\[triton-8-8",
            # Every score merges hubs with the same code. tests/triton has hubs with edge features.
            r"test_hubs_of_targets_and_sources\[triton-(everything|half)-dot",
            # The dot product runs a mask on the sparse kernels, whose shapes and dtypes other tests vary.
            r"test_dense_masks.*::test_any_heads_and_width\[triton-(?!1-7).*-dot",
            r"test_a_mask_for_each_sample_with_every_option\[triton-torch\.(?!bfloat16).*-dot",
            r"test_dense_masks.*::test_edge_terms_shared_by_samples_or_heads\[triton-(samples|heads)-dot",
            r"test_masks_shared_along_some_leading_dimensions\[triton-\((1, .|2, 3)\)-dot",
            # Edge features are the same launches for each head, and whichever gradient is wanted.
            r"test_any_number_of_edge_features\[triton-(8-32|11-3)",
            r"test_one_gradient_alone_has_the_same_bits\[triton-(value|edge_key|edge_value)",
            # Dropout only adds code to these.
            r"test_gradcheck\[triton-terms-0\.0",
        ]
    )
)
# The same for the emulated CUDA kernels.
REPEATS_FOR_CUDA = re.compile(
    "|".join(
        [
            # Every route merges the chunks of a hub with the same code.
            r"test_values_of_1e30_do_not_overflow\[cuda-(?!8x8).*-153600",
            # The number of host threads does not affect these kernels, so one case is enough.
            r"test_same_bits_at_any_thread_count\[cuda-(?!terms-gat\])",
            r"test_the_bits_do_not_depend_on_where_the_threads_cut_the_rows\[cuda",
            # Only the CPU streams its stores, so one shape stands for these large graphs.
            r"test_streaming.*\[cuda-(?!8-8-)",
        ]
    )
)


@dataclass
class Target:
    backend: str
    device: str

    @property
    def is_emulated(self):
        """Whether GPU kernels are running on the host."""
        return self.backend != "cpu" and self.device == "cpu"

    @property
    def is_slow(self):
        """Whether only small problems finish: under Triton's interpreter, or emulated with sanitizers."""
        return self.is_emulated and not (self.backend == "cuda" and emulate.IS_FULL_SIZE)


def plan_as_on_a_gpu(target, request, monkeypatch):
    """Gives CPU graphs plans. Small graphs go without, so half of the emulated tests plan every graph."""
    monkeypatch.setattr(plan, "DEVICES", plan.DEVICES | {"cpu"})
    if emulate.IS_FULL_SIZE if target.backend == "cuda" else zlib.crc32(request.node.name.encode()) % 2:
        monkeypatch.setattr(plan, "MIN_EDGES", 0)
    # A cached graph keeps the plan that it was built with.
    cache.clear()
    request.addfinalizer(cache.clear)


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch):
    """Runs the test on one target, with fresh results full of NaN so that an unwritten one fails."""
    backend, _, isa = request.param.partition("-")
    if isa and isa not in cpu.instruction_sets() and not NAMED:
        assert cpu.instruction_sets(), cpu.missing("cpu")
        pytest.skip(f"this processor has no {isa}")
    target = Target(backend, "cpu" if backend in fastgat.available_backends("cpu") else "cuda")
    if target.is_slow and request.node.get_closest_marker("native"):
        pytest.skip("too large for this emulation")
    if target.is_emulated and REPEATS_FOR_TRITON.search(request.node.nodeid):
        pytest.skip("other cases run the same Triton code")
    if target.is_emulated and REPEATS_FOR_CUDA.search(request.node.nodeid):
        pytest.skip("other cases run the same CUDA code")
    if target.is_emulated:
        plan_as_on_a_gpu(target, request, monkeypatch)

    untested.record(request.node, request.param, target.is_emulated)
    allocate = memory.allocate

    def poisoned(like, shape, dtype, zeroed=False):
        tensor = allocate(like, shape, dtype, zeroed)
        return tensor if zeroed else tensor.fill_(torch.nan)

    monkeypatch.setattr(memory, "allocate", poisoned)
    with fastgat.use_backend(backend), cpu.use_instruction_set(isa) if isa else contextlib.nullcontext():
        yield target
