"""The Triton kernels. This module does not import Triton; the first call of a kernel does.

A kernel is compiled at its first use, for the score, the dtype, H, D, C, F, the options present and whether
sums are saved, and Triton caches it on disk. Nothing is autotuned. Every result has one writer, so there are
no atomics. For sparse graphs, read rows.py first, then forward.py, backward.py and passes.py.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from fastgat.backends.interface import Kernels
from fastgat.backends.saved_sums import with_saved_sums
from fastgat.backends.triton.support import missing

__all__ = ["ADDITIVE", "DOT_TILES", "GENERAL", "SORT", "TILES", "edge_dots", "gather", "missing", "pack"]


@functools.cache
def _load(module: str) -> Any:
    return importlib.import_module(f"fastgat.backends.triton.{module}")


def _lazy(module: str, name: str) -> Callable[..., None]:
    return lambda *arguments: getattr(_load(module), name)(*arguments)


def _kernels(module: str, is_tiled: bool) -> Kernels:
    # Loads are masked, so the kernels take any width. Padding would widen the loads, but cost copies.
    forward, weights, backward = (_lazy(module, name) for name in ("forward", "weights", "backward"))
    return Kernels(forward, weights, backward, is_tiled=is_tiled, reads_masks=True)


GENERAL = _kernels("passes", is_tiled=False)
ADDITIVE = with_saved_sums(GENERAL)
SORT = tuple(_lazy("graph", name) for name in ("make_keys", "fill_rows", "fill_plan"))
# They take every dense graph: to learn that a mask is sparse would wait for the GPU.
TILES = DOT_TILES = _kernels("dense.passes", is_tiled=True)
pack = _lazy("dense.packing", "pack")
gather, edge_dots = _lazy("passes", "gather"), _lazy("passes", "edge_dots")
