"""Every private name of torch that fastgat uses, so that a new release of torch is checked in one place."""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.utils._pytree as pytree
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module

__all__ = ["pytree"]

_Function = TypeVar("_Function")
_ORDINARY = (Tensor, torch.nn.Parameter)
_BEFORE_2_8, _BEFORE_2_10 = torch.__version__ < "2.8", torch.__version__ < "2.10"
_is_compiling = torch.compiler.is_compiling
_is_functorch_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
_function_modes, _dispatch_modes = torch._C._len_torch_function_stack, torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing
_top_saved_tensor_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)

# The file of torch's compiled module, which depends on all of its libraries.
EXTENSION_FILE = torch._C.__file__
# A context in which an operator skips its autograd kernel.
below_autograd = torch._C._AutoDispatchBelowAutograd
# The id of the backward pass that this thread is working on, or -1.
graph_task_id = torch._C._current_graph_task_id
# An assertion on a bool tensor that compiles, and does not wait for the device.
assert_on_device = torch._assert_async
# What `is_grads_batched` makes of an upstream gradient.
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor
# The CPU kernels behind `scaled_dot_product_attention`, which work without autograd.
flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
flash_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
# As `torch.cuda.device`, without its object: each takes an index, ignores -1, and returns the index before.
enter_cuda_device, restore_cuda_device = torch.cuda._exchange_device, torch.cuda._maybe_exchange_device
# Contexts in which calls skip the `__torch_function__` of tensor subclasses, and in which they do not.
as_plain_tensors, as_tensor_subclasses = torch._C.DisableTorchFunctionSubclass, torch._C._EnableTorchFunction
# A context that names its time in a profile, and costs next to nothing without a profiler.
profiled_as = torch._C._profiler._RecordFunctionFast
# A context without the innermost `TorchFunctionMode`.
pop_function_mode = torch.overrides._pop_mode_temporarily


def top_function_mode() -> object:
    depth = torch._C._len_torch_function_stack()
    return torch._C._get_function_stack_at(depth - 1) if depth else None


def has_no_mode() -> bool:
    """Whether no function mode, dispatch mode or `torch.jit.trace` is active. Small calls ask this first."""
    return not (_function_modes() or _dispatch_modes() or _is_jit_tracing())


def never_compiled(function: _Function) -> _Function:
    """`torch.compiler.disable`, which would double the time of importing torch and us."""
    return torch._disable_dynamo(function)  # type: ignore[call-overload]


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would likewise import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def may_compile_frames() -> bool:
    """Whether Dynamo would be shown a function that is called now, as it is after a graph break."""
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


def is_traced(*tensors: Tensor | None) -> bool:
    """Whether a compiler, a tracer or a tensor subclass must see this call as a registered operator.

    A tensor that is still wrapped by a finished `torch.func` transform counts too: the dispatcher unwraps it.
    """
    if _is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _ORDINARY or _is_functorch_wrapper(tensor)):
            return True
    return False


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is active. Both need torch's own operations."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_eager(*tensors: Tensor | None) -> bool:
    """Whether the call is neither traced nor transformed, so that its tensors can be read and kept."""
    return not (is_traced(*tensors) or is_transformed())


def _dynamo_translator() -> Any:
    """What is tracing this thread's Python code, or None."""
    state = getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None)
    return getattr(state, "current_tx", None)


@constant_when_compiled
def _dynamo_has(setting: str) -> bool:
    """Whether Dynamo is tracing, with this setting on.

    After a graph break Dynamo compiles any function that names `torch`, constant or not, so this names none.
    """
    return bool(getattr(_dynamo_translator(), setting, False))


@constant_when_compiled
def is_exporting() -> bool:
    """In older releases, `torch.compiler.is_exporting()` is also true where `torch.compile` traces it."""
    return torch.compiler.is_exporting() or _dynamo_has("export")


@constant_when_compiled
def should_break_graph() -> bool:
    """Whether Dynamo is tracing and allows a graph break, for a backend other than ours, which fuses."""
    translator = _dynamo_translator()
    forbidding = ("one_graph", "export", "error_on_graph_break")
    if translator is None or any(getattr(translator, name, False) for name in forbidding):
        return False
    return getattr(translator.output.compiler_fn, "_compiler_name", None) != "fastgat"


def is_recorded() -> bool:
    """Whether a tracer follows this eager call, which then must not depend on values."""
    modes = torch._C._TorchDispatchModeKey
    if torch._C._len_torch_dispatch_stack() and any(
        map(torch._C._get_dispatch_mode, (modes.FAKE, modes.PROXY))
    ):
        return True
    return torch._C._is_tracing()


def is_equal(first: int, second: int) -> bool:
    """Whether two sizes are equal, with a guard in compiled code. Dynamo cannot follow `bool(a == b)`."""
    return True if first == second else False  # noqa: SIM210


def is_known_equal(first: int, second: int) -> bool:
    """Whether two sizes are equal in every call, which adds no guard. Before 2.8 Dynamo has to guard."""
    if _BEFORE_2_8 and torch.compiler.is_dynamo_compiling():
        return is_equal(first, second)
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(first == second)


def new_dynamic_size() -> torch.SymInt:
    """In a fake kernel, a size that depends on data. `fullgraph=True` allows one, as it does from 2.10 on."""
    context = torch.library.get_ctx()
    shapes = context._shape_env
    if _BEFORE_2_10 and shapes is not None and _dynamo_has("one_graph"):
        shapes.settings = dataclasses.replace(shapes.settings, allow_dynamic_output_shape_ops=True)
    return context.new_dynamic_size()


def may_have_saved_tensor_hooks() -> bool:
    """Whether saved-tensor hooks are active. Before 2.8 torch does not tell, so the answer is always yes."""
    return _top_saved_tensor_hooks is None or _top_saved_tensor_hooks(False) is not None


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the 8 µs that it spends on the wrappers of `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def current_cuda_stream(device: int) -> int:
    """`torch.cuda.current_stream` builds an object, which takes as long as a launch."""
    return torch._C._cuda_getCurrentRawStream(device)


def with_autograd() -> Any:
    """A context in which autograd records again, inside an operator's kernel."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether it is one of the zeros without memory that autograd makes."""
    return tensor._is_zerotensor()


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a call of `module` would run a hook, of its own or one for all modules."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def global_hooks() -> tuple[int, ...]:
    """The ids of the hooks that all modules run."""
    forward = *torch_module._global_forward_hooks, *torch_module._global_forward_pre_hooks
    return *forward, *torch_module._global_backward_hooks, *torch_module._global_backward_pre_hooks


def ends_a_repetition(error: BaseException) -> bool:
    """Whether a checkpoint raised `error` to stop its repeated forward, having all that backward needs."""
    return type(error).__name__ == "_StopRecomputationError"


def enclosing_checkpoints() -> Iterator[tuple[Any, bool]]:
    """Torch's record of each activation checkpoint around the caller, innermost first, and whether it is
    repeating its forward. Torch keeps no list of them, so they are read from the Python stack.
    """
    found: list[tuple[Any, bool]] = []
    frame: Any = sys._getframe()
    module = getattr(sys.modules.get("torch.utils.checkpoint"), "__dict__", None)
    while module and (frame := frame.f_back):
        if frame.f_globals is module:
            function, names = frame.f_code.co_name, frame.f_locals
            if function in ("forward", "backward") and "ctx" in names:  # the reentrant mode
                found.append((names["ctx"], function == "backward"))
            elif function == "unpack_hook" and "frame" in names:
                found.append((names["frame"], True))
            elif "gen" in names and names["gen"].gi_frame and "new_frame" in names["gen"].gi_frame.f_locals:
                found.append((names["gen"].gi_frame.f_locals["new_frame"], False))
    # The checkpoint of `torch.distributed` is entered by a module's hook, and shows in the saving hooks only.
    hooks = _top_saved_tensor_hooks and _top_saved_tensor_hooks(False)
    if hooks and getattr(hooks[0], "__qualname__", "").startswith("_checkpoint_hook."):
        cells = dict(zip(hooks[0].__code__.co_freevars, hooks[0].__closure__, strict=True))
        if all(record is not cells["frame"].cell_contents for record, _ in found):
            yield cells["frame"].cell_contents, False
    yield from found


def share_memory(first: Tensor, second: Tensor) -> bool:
    """Whether both are views of one block of memory. It holds for fake tensors and under `torch.func` too."""
    unwrap = torch.func.debug_unwrap
    return torch._C._is_alias_of(unwrap(first), unwrap(second))  # type: ignore[attr-defined]


# The method with which `DataParallel` makes a shallow copy of a module.
REPLICATE = "_replicate_for_data_parallel"


class Replicable(torch.nn.Module):
    """A module that can adjust the shallow copies that `DataParallel` makes of it."""

    def _adjust_replica(self, replica: Any, children: dict[str, Any]) -> None:
        """`children` holds this module's own submodules for now, and their replicas by the first call."""
        raise NotImplementedError

    def _replicate_for_data_parallel(self) -> Any:
        replica = super()._replicate_for_data_parallel()
        self._adjust_replica(replica, replica._modules)
        return replica


def stored_coo(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a COO tensor as they are stored, whether it is coalesced or not."""
    return matrix._indices(), matrix._values()


def recording_context() -> tuple[bool, Any]:
    """A value that changes on entering a checkpoint, or the `forward` of a custom autograd Function."""
    if _top_saved_tensor_hooks is None:
        return torch._C._is_fwd_grad_enabled(), next(enclosing_checkpoints(), (None,))[0]
    return torch._C._is_fwd_grad_enabled(), _top_saved_tensor_hooks(False)
