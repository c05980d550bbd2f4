"""What differs between a launch on NVIDIA's GPUs and one on AMD's. Torch calls both kinds of device "cuda".

"Warp" also stands for AMD's wavefront, which has 64 threads on gfx9 and 32 on gfx11.
"""

import functools
from typing import Any

import torch
import triton

from fastgat.backends.triton.support import is_amd, is_interpreted

# The sizes in tuning.py are for warps of this many threads.
NVIDIA_WARP = 32
# With no multiply and add fused by the compiler, every pass rounds a score alike.
OPTIONS = {"enable_fp_fusion": False, "num_stages": 1}


@functools.cache
def warp_size(device_index: int) -> int:
    if not is_amd() or is_interpreted():
        return NVIDIA_WARP
    with torch.cuda.device(device_index):
        return int(triton.runtime.driver.active.get_current_target().warp_size)


def launch_options(warps: int, registers: int) -> dict[str, Any]:
    """`registers` is a thread's limit. Triton has no such option for AMD, and raises if it is given one."""
    return {"num_warps": warps, **OPTIONS} | ({} if is_amd() else {"maxnreg": registers})
