"""The CUDA kernels of csrc/cuda."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastgat._runtime import load_extension
from fastgat.backends import fused, native
from fastgat.backends.interface import Call, Gather, Inputs

# The kernels move features in packs of this many bytes, which must be aligned.
PACK_BYTES = 16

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


def forward(call: Call, out: Tensor) -> None:
    _attend(module.forward, call, out)


def weights(call: Call, attention: Tensor) -> None:
    _attend(module.weights, call, attention)


def backward(call: Call, d_out: Tensor, d_attention: Tensor | None, grads: Inputs) -> None:
    d_out = _aligned(d_out)
    _attend(module.backward, call, (d_out, d_attention, grads))


def gather(call: Gather, out: Tensor, winner: Tensor | None) -> None:
    call = _aligned_messages(call)
    _run(module.gather, out, native.gather(call), out, winner)


def edge_dots(call: Gather, own: Tensor, dots: Tensor) -> None:
    call, own = _aligned_messages(call), _aligned(own, -1)
    _run(module.edge_dots, dots, native.gather(call), own, dots)


def current_stream(device: int) -> int:
    # `torch.cuda.current_stream` builds an object, which takes as long as a launch.
    return torch._C._cuda_getCurrentRawStream(device)


def _attend(function: Callable[..., None], call: Call, results: Any) -> None:
    call = Call(_aligned_inputs(call.inputs), *call[1:])
    _run(function, call.inputs.value, native.problem(call), results)


def _run(function: Callable[..., None], like: Tensor, *arguments: Any) -> None:
    # Copies and scratch may be freed while the kernels run: torch reuses them only later on this stream.
    held = []

    def scratch(size: int) -> int:
        held.append(fused.allocate(like, (size // 4,), torch.float32))
        return held[-1].data_ptr()

    device = like.get_device()
    with torch.cuda.device(device):
        function((device, current_stream(device), scratch), *arguments)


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
