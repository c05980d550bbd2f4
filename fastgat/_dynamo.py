"""Every private name of Dynamo, FX and fake tensors that fastgat uses. Importing it loads the compiler."""

import contextlib
import io
import itertools
import logging
import operator
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

import sympy
import torch
import torch._dynamo
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode

from fastgat._torch import global_hooks, pytree

SYMBOLIC = (torch.SymInt, torch.SymFloat)
# These settings hold only while we capture, so the user's own `torch.compile` never sees them.
_SETTINGS = {
    "capture_scalar_outputs": True,
    "capture_dynamic_output_shape_ops": True,
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later would be ignored
    "skip_tensor_guards_with_matching_dict_tags": False,  # or a cast or unfrozen parameter would be missed
    "do_not_emit_runtime_asserts": True,  # the operations themselves run, and check their sizes
    "trace_numpy": False,  # NumPy keeps its own results and generator
    "optimize_ddp": False,
    "allow_rnn": True,
    "suppress_errors": False,
    "error_on_recompile": False,
    "compiled_autograd": False,
    "automatic_dynamic_local_pgo": False,
}
_OUR_SUMS = ("attention", "aggregate", "layer")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
without_dispatch_modes = _disable_current_modes
_entries, _lock = itertools.count(), threading.RLock()
# Torch 2.7's guards miss a method that is set on an instance. Those of 2.13 see it.
_MISSES_METHODS = torch.__version__ < "2.13"


def _entry(module: Any, forward: Any, args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        raise RuntimeError("the compiler is turned off")
    torch.empty(0)  # Dynamo would run a function without operations, and not show it to the backend
    return forward(module, *args, **kwargs)


class _Captured(Exception):
    """Raised in place of running the graph, so that capturing has no effect."""


class Capture:
    """A function of (module, forward, args, kwargs), captured as one graph for the calls that `fits` accepts.

    It has a code object of its own, so it shares no cache and no limit with the user's `torch.compile`. Its
    guards and its new code are called directly, so the user's frames are never handed to the compiler.
    """

    def __init__(
        self,
        backend: Callable[[fx.GraphModule], Callable[..., Any]],
        call: dict[str, Any],
        free_floats: bool,
        free_ints: Sequence[str],
    ) -> None:
        """With `free_floats`, floats are inputs and not constants. So are int attributes in `free_ints`."""
        name = f"captured_{next(_entries)}"
        self._globals = {"__name__": __name__, "__builtins__": __builtins__, "torch": torch}
        self._code = _entry.__code__.replace(co_name=name)
        graphs: list[Callable[..., Any]] = []

        def compiler(graph: fx.GraphModule, inputs: Any) -> Callable[..., Any]:
            graphs.append(backend(graph))
            return _stop

        sources = ",".join(rf".*\W{re.escape(name)}('\])?$" for name in free_ints)
        with _lock, contextlib.ExitStack() as stack:
            stack.enter_context(_quiet())
            stack.enter_context(_unnamed_if_not_imported(call["module"]))
            known = {key: value for key, value in _SETTINGS.items() if hasattr(torch._dynamo.config, key)}
            stack.enter_context(torch._dynamo.config.patch(known | {"specialize_float": not free_floats}))
            # Sizes that are equal by chance in this call may differ in the next.
            stack.enter_context(shape_config.patch(use_duck_shape=False))  # type: ignore[attr-defined]
            stack.enter_context(_with_free_ints(free_ints, sources))
            stack.enter_context(contextlib.suppress(_Captured))
            stack.enter_context(without_dispatch_modes())
            # A checkpoint around the call would count the fake tensors that are saved for backward.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t))
            # A profile is to show what the model computes, and not the operations on fake tensors.
            torch.autograd._enable_record_function(False)
            stack.callback(torch.autograd._enable_record_function, True)
            entry = FunctionType(self._code, self._globals)
            torch.compile(entry, backend=compiler, fullgraph=True, dynamic=True)(**call)
        (found,) = _debug_get_cache_entry_list(self._code)
        # Dynamo wraps the graph to turn itself off, but it will not be on.
        self._globals.update({key: graphs[0] for key in self._globals if key.startswith("__compiled_fn")})
        self.run = FunctionType(found.code, self._globals)
        self._hooks = global_hooks()  # Dynamo does not guard the hooks that all modules run
        self._methods, self._kinds = _methods(call["module"]), _kinds(call["module"])

    def fits(self, call: dict[str, Any]) -> bool:
        if _get_current_dispatch_mode() is not None:  # the guards were made without modes, and would fail
            with without_dispatch_modes():
                return self.fits(call)
        entries = _debug_get_cache_entry_list(self._code)  # `torch.compiler.reset` empties it
        if not (entries and entries[0].guard_manager.check(call)) or global_hooks() != self._hooks:
            return False
        for kind, read, methods in self._methods:
            if read(kind) != methods:
                return False
        return not _MISSES_METHODS or _kinds(call["module"]) == self._kinds


def _modules(subject: Any) -> list[torch.nn.Module]:
    return list(subject.modules()) if isinstance(subject, torch.nn.Module) else []


def _kinds(subject: Any) -> list[tuple[type, list[str]]]:
    """For each module, its class and the names of the functions that are set on the instance."""
    return [(type(own), [k for k, v in vars(own).items() if callable(v)]) for own in _modules(subject)]


def _methods(subject: Any) -> list[tuple[type, Any, Any]]:
    """Dynamo does not guard a class's methods. So for each class: a getter of them, and its result now."""
    found = []
    for kind in {base for own in _modules(subject) for base in type(own).__mro__[:-1]}:
        bases = [base for base in kind.__mro__[:-1] if not base.__module__.startswith("torch.")]
        names = [name for base in bases for name, own in vars(base).items() if isinstance(own, FunctionType)]
        if issubclass(kind, torch.nn.Module) and kind is not torch.nn.Module:
            read = operator.attrgetter("forward", *{name for name in names if not name.startswith("__")})
            found.append((kind, read, read(kind)))
    return found


def _stop(*inputs: Any) -> Any:
    raise _Captured


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The user has not asked for a compiler, and is told in our own words what it could not capture."""
    with contextlib.ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        if torch.__version__ < "2.8":  # it prints the graph that it could not finish
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        yield


@contextlib.contextmanager
def _unnamed_if_not_imported(subject: Any) -> Iterator[None]:
    """Hides the `__name__` of code that `exec` or `runpy` ran, since Dynamo would try to import it."""
    functions = [type(own).forward for own in _modules(subject)] or [getattr(subject, "func", subject)]
    with contextlib.ExitStack() as stack:
        for scope in [getattr(function, "__globals__", {}) for function in functions]:
            if (
                "__name__" in scope
                and getattr(sys.modules.get(scope["__name__"]), "__dict__", None) is not scope
            ):
                stack.callback(scope.__setitem__, "__name__", scope.pop("__name__"))
        yield


@contextlib.contextmanager
def _with_free_ints(names: Sequence[str], sources: str) -> Iterator[None]:
    if not names:
        yield
    elif torch.__version__ < "2.8":  # it takes no patterns
        with torch._dynamo.config.patch(allow_unspec_int_on_nn_module=True):
            yield
    else:
        with torch.compiler.config.patch(dynamic_sources=sources):  # type: ignore[attr-defined]
            yield


def failure_of(error: BaseException) -> tuple[str, str]:
    """What Dynamo could not capture, and the user's line."""
    cause = getattr(error, "inner_exception", error)
    lines = str(getattr(cause, "msg", cause)).strip().splitlines()
    stack = getattr(error, "real_stack", None) or ()
    lines = ["a size depends on data"] if "data-dependent expression" in " ".join(lines[:2]) else lines
    return lines[0][:120] if lines else type(cause).__name__, _place([(f.filename, f.lineno) for f in stack])


def line_of(node: fx.Node) -> str:
    """The line of the user's code that made a node."""
    return _place(re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or ""))


def _place(stack: Sequence[tuple[str, Any]]) -> str:
    """The innermost frame outside the libraries, or else outside torch and fastgat."""
    for libraries in (("torch", "fastgat", "torch_geometric", "dgl"), ("torch", "fastgat")):
        folders = tuple(sys.modules[name].__path__[0] + os.sep for name in libraries if name in sys.modules)
        for file, line in reversed(stack):
            # PyG writes each layer's `propagate` into a temporary file.
            if not (file.startswith(folders) or re.search(r"_(propagate|edge_updater)_\w+\.py$", file)):
                return f"{file}:{line}"
    return ""


def modules_around(node: fx.Node) -> list[str]:
    """The submodules in whose calls a node was made, outermost first, as expressions like `L['module'].a`."""
    return [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


@contextlib.contextmanager
def faking(graph: fx.Graph) -> Iterator[None]:
    """A context in which a graph's nodes can run again on its fake tensors, and leave no guard or state."""
    examples = pytree.tree_leaves([example_of(node) for node in graph.nodes])
    mode = (
        next((fake.fake_mode for fake in examples if isinstance(fake, FakeTensor)), None) or FakeTensorMode()
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        # Autocast caches its casts of weights. A hit would skip the cast, and hide which weight it came from.
        torch.clear_autocast_cache()
        stack.enter_context(mode)
        stack.enter_context(enable_python_dispatcher())
        if mode.shape_env is not None:
            stack.enter_context(mode.shape_env.suppress_guards())
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        yield


def expression(number: Any) -> Any:
    """A symbolic number as SymPy, and any other as it is."""
    return number.node.shape_env.simplify(number.node.expr) if isinstance(number, SYMBOLIC) else number


def present_value(size: Any) -> int | None:
    """A size's value in the call that is being captured, or None if it depends on data."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def guard_equal(first: Any, second: Any) -> bool:
    """Whether two sizes are equal in this call. If so, the capture fits only calls in which they are."""
    if any(isinstance(size, torch.SymInt) and not size.node.has_hint() for size in (first, second)):
        return False
    return bool(first == second)


def fixed(size: Any) -> dict[Any, Any]:
    """The present values of a size's symbols, if they are known. The capture then fits only those values."""
    if not (isinstance(size, torch.SymInt) and size.node.has_hint()):
        return {}
    return {own: size.node.shape_env.evaluate_expr(own) for own in expression(size).free_symbols}


def has_new_sizes(result: Any, example: Any) -> bool:
    """Whether `result` has sizes that depend on data, under other names than `example`."""

    def unbacked(thing: Any) -> set[Any]:
        leaves = [leaf for leaf in pytree.tree_leaves(thing) if isinstance(leaf, (Tensor, *SYMBOLIC))]
        return {symbol for leaf in leaves for symbol in free_unbacked_symbols(leaf)}

    return result is not example and example is not None and not unbacked(result) <= unbacked(example)


def name_of(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", str(node.target))


def is_check(node: fx.Node) -> bool:
    return name_of(node).startswith(("_assert", "_check", "sym_constrain"))


def is_assertion(node: fx.Node) -> bool:
    """Whether Dynamo made it of the user's `assert` on a tensor."""
    return node.target is torch._assert_async


def reads_data(node: fx.Node) -> bool:
    is_attribute = node.target is getattr and node.args[1] == "data"
    return is_attribute or name_of(node) == "_get_data_attr"


def is_region(node: fx.Node) -> bool:
    """Whether it runs a graph of its own, as a custom autograd Function or a checkpoint does."""
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def is_python_random(node: fx.Node) -> bool:
    """Whether it is an input that the new code draws from Python's generator."""
    return "Random" in repr(getattr(node.meta.get("grapharg"), "source", None))


def memory_of(fake: Tensor) -> int:
    """A number that a tensor shares with its views."""
    return fake.untyped_storage()._cdata if fake.layout == torch.strided else id(fake)


def constant_of(fake: Any) -> Any:
    """The number in a `torch.tensor(number)`."""
    real = getattr(fake, "constant", None)
    if real is None or real.numel() != 1:
        return None
    with without_dispatch_modes():
        return real.item()


def all_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], list[Tensor]]:
    """An operator's arguments in its schema's order with the defaults filled in, and the tensors it edits."""
    schema = op._schema.arguments
    given = [*args, *[kwargs.get(slot.name, slot.default_value) for slot in schema[len(args) :]]]
    written = [
        v for v, slot in zip(given, schema, strict=True) if slot.alias_info and slot.alias_info.is_write
    ]
    return given, [leaf for leaf in pytree.tree_leaves(written) if torch.is_tensor(leaf)]


def decomposed(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result by the simpler operators that autograd would see, or NotImplemented."""
    is_composite = op.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(
        op.name(), _COMPOSITE
    )
    return op.decompose(*args, **kwargs) if is_composite else NotImplemented


def fix_floats(graph: fx.Graph, is_fixed: Callable[[float], bool]) -> None:
    """Makes constants of those float inputs whose present value `is_fixed` accepts."""
    for node in graph.nodes:
        number = example_of(node)
        is_input = node.target == "item" and isinstance(number, torch.SymFloat) and number.node.has_hint()
        if is_input and is_fixed(value := number.node.hint) and number == value:  # the comparison is a guard
            number.node.shape_env.replacements[number.node.expr] = sympy.Float(value)


def keywords_of(op: Any) -> list[str]:
    """The names of its last arguments, which cannot be passed by position."""
    return [slot.name for slot in op._schema.arguments if slot.kwarg_only]


def without_edits(op: Any) -> tuple[str, Any]:
    """The name of an aten operator and, for one that works in place, the twin that does not. Else None."""
    if op.namespace != "aten":
        return "fastgat" if op.namespace == "fastgat" and op._opname in _OUR_SUMS else "", None
    name = op._opname
    if not name.endswith("_") or name.endswith("__"):
        return name, op
    twins = getattr(torch.ops.aten, name[:-1], None)
    overloads = [getattr(twins, own) for own in twins.overloads()] if twins else []
    return name[:-1], next((own for own in overloads if _slots(own) == _slots(op)), None)


def _slots(op: Any) -> list[tuple[str, str]]:
    return [(slot.name, str(slot.type)) for slot in op._schema.arguments]


def inductor() -> Callable[..., Any]:
    return torch._dynamo.lookup_backend("inductor")
