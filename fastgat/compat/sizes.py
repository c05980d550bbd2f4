"""Whether a call is too small to gain from being fused, which depends on its device.

On the CPU, stock code takes time by the elements that it writes, and a fused call has a larger fixed cost. A
GPU spends a small call on its launches, of which a fused call has fewer, so there no call is too small.
"""

import torch
from torch import Tensor

# The kinds of device on which launches decide a small call's time.
LAUNCH_BOUND = {"cuda"}
# A pass over fewer elements takes a GPU no longer than a launch. It is an estimate: 16 MB at 1 to 2 TB/s.
ELEMENTS_OF_A_LAUNCH = 1 << 22


def is_launch_bound(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.device.type in LAUNCH_BOUND


def is_small(elements: int, least: int, features: object) -> bool:
    """Whether stock code that writes so many elements is the faster, on the device of `features`.

    `least` is the CPU's limit. Compiled code serves every size, so it is always fused.
    """
    return not torch.compiler.is_compiling() and elements < least and not is_launch_bound(features)
