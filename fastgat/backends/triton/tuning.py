"""The sizes of the Triton kernels' tiles, which FASTGAT_TRITON_TILES="name=value,name=value" overrides.

They change the speed and the order of sums, and nothing else. This module does not import Triton.
"""

import functools
import os
from typing import NamedTuple

VARIABLE = "FASTGAT_TRITON_TILES"


class Tiles(NamedTuple):
    # This and the next are for a warp of 32 threads, and double for one of 64.
    # Elements of one node that a warp holds. More saves index loads, and costs registers in every sum.
    warp_row: int = 256
    # Elements that a warp gathers in one step. More hides more latency, and costs registers.
    warp_step: int = 1024
    # A head wider than max_warps * warp_row is cut into pieces, each of which computes the scores again.
    max_warps: int = 4
    # Rows that a program walks together. More fills its threads, but all wait for the longest.
    max_rows: int = 8
    # Edges of a row in one step. More hides more latency, but a short row pays for the unused ones.
    max_edges: int = 8
    # A thread's register limit. Fewer lets more warps run at once, but spills. AMD has no such limit.
    registers: int = 255

    # A dense tile has this many targets, and the 32 sources of one word of the mask.
    dense_targets: int = 32
    # With fewer warps, a thread's share of a float32 product spills.
    dense_warps: int = 8
    # Columns in one step of <d_out, value>. Without tensor cores a thread holds its factors whole.
    dense_depth: int = 16
    # Columns that a program sums. A wider head is cut into pieces, each of which computes the scores again.
    dense_columns: int = 64
    # As `registers`, for a thread of a dense tile.
    dense_registers: int = 255
    # The limit for 16-bit types without edge terms. At 128, two programs of 8 warps share a multiprocessor.
    dense_half_registers: int = 128


# The least and the most of each. All but the registers are powers of two, and tl.dot takes no side under 16.
RANGES = {
    "warp_row": (32, 1024),
    "warp_step": (32, 4096),
    "max_warps": (1, 8),
    "max_rows": (1, 32),
    "max_edges": (1, 32),
    "registers": (32, 255),
    "dense_targets": (16, 128),
    "dense_warps": (1, 8),
    "dense_depth": (16, 64),
    "dense_columns": (16, 128),
    "dense_registers": (32, 255),
    "dense_half_registers": (32, 255),
}

# Settings worth timing against the defaults. No option affects both the sparse and the dense kernels, so each
# setting tries one change of either.
SWEEP: list[str] = [
    "warp_step=512,max_edges=4,dense_warps=4,dense_half_registers=255",
    "warp_step=2048,max_edges=16,dense_targets=64,dense_half_registers=255",
    "warp_row=128,dense_targets=64,dense_warps=4,dense_half_registers=255",
    "registers=128,dense_registers=128,dense_depth=32",
    "warp_step=512,max_rows=4,registers=80,dense_targets=16,dense_warps=4,dense_columns=32",
]


def parse(setting: str) -> Tiles:
    """The defaults, with the values that "name=value,name=value" gives."""
    values: dict[str, int] = {}
    for entry in filter(str.strip, setting.split(",")):
        name, _, text = map(str.strip, entry.partition("="))
        if name not in RANGES:
            raise ValueError(f"{VARIABLE} has no option {name!r}: choose from {', '.join(RANGES)}")
        if name in values:
            raise ValueError(f"{VARIABLE} gives {name} twice")
        least, most = RANGES[name]
        value, is_count = int(text) if text.isdecimal() else 0, name.endswith("registers")
        if not least <= value <= most or not (is_count or value.bit_count() == 1):
            kind = "an integer" if is_count else "a power of two"
            raise ValueError(f"{VARIABLE}: {name} must be {kind} from {least} to {most}, but is {text!r}")
        values[name] = value
    return Tiles(**values)


@functools.cache
def chosen() -> Tiles:
    """The environment is read once, at the first launch."""
    return parse(os.environ.get(VARIABLE, ""))
