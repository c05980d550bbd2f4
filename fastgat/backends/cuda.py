"""The CUDA kernels of csrc/cuda."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastgat._runtime import load_extension
from fastgat.backends import fused, native
from fastgat.backends.interface import Call, Gather, Inputs, Options
from fastgat.graph.structure import Structure

# The kernels move features in packs of this many bytes, which must be aligned.
PACK_BYTES = 16
WARP = 32
# Writing and reading saved sums moves 16 bytes for each element of the output. They pay where the walk that
# they spare would gather twice that, as many of its loads hit the cache: from a mean degree of 8 in float32.
MIN_GATHERED_BYTES = 32
MAX_SAVED_BYTES = 256 << 20

module, _not_loaded = load_extension("_cuda")


def missing(device_type: str) -> str | None:
    return _obstacle() if device_type == "cuda" else "it takes CUDA tensors only"


@functools.cache
def _obstacle() -> str | None:
    if torch.version.hip:
        return "this torch is for ROCm, and the kernels are for NVIDIA GPUs"
    if not torch.version.cuda:
        return "this torch was built without CUDA"
    if not torch.cuda.is_available():
        return "torch finds no GPU"
    if module is None:
        return f"{_not_loaded}; reinstall with nvcc on the PATH and FASTGAT_CUDA=1"
    # Machine code runs on any driver of its major version, but the driver compiles only PTX that it knows.
    driver, runtime = module.driver_version(), module.runtime_version
    too_old = (
        f"the driver is for CUDA {_version(driver)}, and the kernels were built with {_version(runtime)}"
    )
    if driver // 1000 < runtime // 1000:
        return too_old
    binaries, ptx = _architectures(without="virtual"), _architectures(without="real")
    for device in range(torch.cuda.device_count()):
        major, minor = capability = torch.cuda.get_device_capability(device)
        if any((major, 0) <= built <= capability for built in binaries):
            continue
        if not any(built <= capability for built in ptx):
            return (
                f"the kernels have no code for GPU {device}; "
                f"reinstall with {major}.{minor} in TORCH_CUDA_ARCH_LIST"
            )
        if driver < runtime:
            return too_old
    return None


def _architectures(without: str) -> list[tuple[int, int]]:
    """The compute capabilities in a list like '80-real 90a 90-virtual', less those of one kind."""
    names = (name.partition("-") for name in module.architectures.split())
    return [divmod(int(number.rstrip("af")), 10) for number, _, kind in names if kind != without]


def _version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def padded_width(width: int, dtype: torch.dtype) -> int:
    pack = PACK_BYTES // dtype.itemsize
    return max(-(-width // pack), 1) * pack


def saves_sums(inputs: Inputs, structure: Structure, options: Options) -> bool:
    """Whether forward should keep two float32 sums for each element of its output: see targets.cu."""
    value, _, _, att, term, bias, weight = inputs
    if att is not None or term is not None or bias is not None or weight is not None:
        return False
    if options.is_dense or options.return_attention or value.dtype is torch.float64:
        return False
    *batch, _, heads, width = value.shape
    num_dst, itemsize = structure.num_dst, value.itemsize
    return (
        structure.num_edges * itemsize >= MIN_GATHERED_BYTES * num_dst
        and width * itemsize <= WARP * PACK_BYTES
        and 8 * math.prod(batch) * num_dst * heads * width <= MAX_SAVED_BYTES
    )


def forward(call: Call, out: Tensor) -> None:
    _attend(module.forward, call, out, call.sums)


def weights(call: Call, attention: Tensor) -> None:
    _attend(module.weights, call, attention)


def backward(call: Call, d_out: Tensor, d_attention: Tensor | None, grads: Inputs) -> None:
    d_out, sums = _aligned(d_out), call.sums
    if sums is None and saves_sums(*call[:3]):
        # A compiled forward saves none. To find them again gives its gradients the bits of an eager call's.
        *nodes, heads, width = d_out.shape
        sums = fused.allocate(d_out, (*nodes, 2, heads * width), torch.float32)
        forward(call._replace(stats=None, sums=sums), fused.allocate(d_out, d_out.shape, d_out.dtype))
    _attend(module.backward, call, (d_out, d_attention, grads), sums)


def gather(call: Gather, out: Tensor, winner: Tensor | None) -> None:
    call = _aligned_messages(call)
    _run(module.gather, out, native.gather(call), out, winner)


def edge_dots(call: Gather, own: Tensor, dots: Tensor) -> None:
    call, own = _aligned_messages(call), _aligned(own, -1)
    _run(module.edge_dots, dots, native.gather(call), own, dots)


def current_stream(device: int) -> int:
    # `torch.cuda.current_stream` builds an object, which takes as long as a launch.
    return torch._C._cuda_getCurrentRawStream(device)


def _attend(function: Callable[..., int], call: Call, *results: Any) -> None:
    call = Call(_aligned_inputs(call.inputs), *call[1:])
    _run(function, call.inputs.value, native.problem(call), *results)


def _run(function: Callable[..., int], like: Tensor, *arguments: Any) -> None:
    """A function that needs a workspace launches nothing without one, and returns its size in bytes."""
    device = like.get_device()
    stream = current_stream(device)
    with torch.cuda.device(device):
        if size := function((device, stream, None), *arguments):
            # It and any copies may be freed at once: torch reuses them only later on this stream.
            function((device, stream, fused.allocate(like, (size // 4,), torch.float32)), *arguments)


def _aligned_inputs(inputs: Inputs) -> Inputs:
    value, src, dst, att, term, bias, weight = inputs
    aligned = _aligned(value)
    if att is None:
        return inputs if aligned is value else Inputs(aligned, *inputs[1:])
    assert src is not None and dst is not None
    # The kernels read a neighbour once if x_src and value are the same memory.
    src = aligned if src is value else _aligned(src)
    term = None if term is None else _aligned(term)
    return Inputs(aligned, src, _aligned(dst), _aligned(att), term, bias, weight)


def _aligned_messages(call: Gather) -> Gather:
    chosen = None if call.chosen is None else _aligned(call.chosen, 0)
    return call._replace(features=_aligned(call.features, -1), chosen=chosen)


def _aligned(features: Tensor, row_axes: int = -2) -> Tensor:
    """The tensor, or a copy if some row starts inside a pack. The axes before `row_axes` pick a row."""
    offsets, size = features.data_ptr(), features.element_size()
    for stride in features.stride()[:row_axes]:
        offsets |= stride * size
    return features.clone(memory_format=torch.contiguous_format) if offsets % PACK_BYTES else features
