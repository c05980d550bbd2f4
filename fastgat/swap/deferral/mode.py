"""The mode under which a layer's own code runs: it defers, fuses, or lets each operation through."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastgat._torch import as_plain_tensors, has_own_memory, recording_context
from fastgat.compat.routing import ROUTED, routed
from fastgat.swap.deferral import nans, operations, sparse, starts
from fastgat.swap.deferral.edits import Guard
from fastgat.swap.deferral.nodes import Cell, Node, Site, Stage, Unfusable, autocast_of, user_site
from fastgat.swap.deferral.operations import OUT_OF_PLACE, RULES, SOFTMAXES, functions
from fastgat.swap.deferral.stages import classify
from fastgat.swap.deferral.tensor import (
    METADATA,
    ON_GRADIENTS,
    Deferred,
    on_real_tensors,
    replaced,
    value_of,
    wrap,
)
from fastgat.swap.fusion.kernels import fuse

_ORDINARY = (Tensor, nn.Parameter, Deferred)
_EXPS = frozenset(functions("exp exp_"))
_TAKE_A_SHAPE = frozenset(functions("expand_as view_as reshape_as type_as to"))
_TAKE_A_TYPE = frozenset(functions("new_zeros new_ones new_full new_empty new_tensor"))
_PRODUCTS = frozenset(functions("mm matmul __matmul__"))
_LIKES = frozenset(functions("zeros_like ones_like full_like"))
# From this many elements on, faster dropout, ELU and projections of features gain more than the mode costs.
_MIN_FEATURES = 1 << 17
_HIDDEN = "it runs inside a checkpoint, a custom autograd Function or saved-tensor hooks"


def _at(reason: object, site: Site | None) -> str:
    return f"{reason}, at {site}" if site else str(reason)


def _name(func: Any) -> str:
    name = getattr(func, "__name__", str(func))
    return getattr(getattr(func, "__self__", None), "__name__", name) if name == "__get__" else name


class Deferral(TorchFunctionMode):
    """It lasts for the outermost call of an accelerated layer.

    With `is_mending`, the call is being repeated as it gave NaN: all sizes are fused, and empty rows give 0.
    """

    def __init__(self, limits: starts.Limits, is_mending: bool = False) -> None:
        super().__init__()
        self.limits, self.is_mending = limits, is_mending
        self.visit: Any = None  # the `Visit` of the innermost layer that is running
        self.guard = Guard()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not args and "input" in kwargs:
            args = (kwargs.pop("input"),)
        if func is torch.broadcast_tensors and len(args) > 1:
            shape = torch.broadcast_shapes(*[tensor.shape for tensor in args])
            return tuple(self.__torch_function__(Tensor.expand, (type(t),), (t, shape)) for t in args)
        if Deferred in types or (func is torch.sparse_coo_tensor and Deferred in map(type, args)):
            with as_plain_tensors():
                return self._on_deferred(func, args, kwargs)
        return func(*args, **kwargs) if func in METADATA else self._on_real(func, args, kwargs)

    def _on_real(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        visit = self.visit
        if -math.inf in [arg for arg in (*args, *kwargs.values()) if type(arg) is float]:
            visit.may_give_nan = True
        if (start := starts.STARTS.get(func)) and not kwargs.get("inplace") and "out" not in kwargs:
            node = _described(func, args, kwargs, start[0])
            if node is not None and (found := start[1](node)) and self._starts(node, found):
                return self._deferred(func, node, None)
        if func in SOFTMAXES or func in _EXPS:
            self._see_real_softmax(func, args[0])
            if self.is_mending and func in SOFTMAXES:
                return nans.softmax_without_nan(func, args, kwargs)
        elif (
            func in ROUTED
            and self._may_route(args[0], kwargs)
            and (out := routed(func, args, kwargs)) is not None
        ):
            visit.needs_mode = True
            return out
        elif func in _PRODUCTS and not kwargs and _is_narrow_projection(*args):
            # The same product. The weight's gradient takes a much faster path if its features are adjacent.
            return func(args[0], args[1].t().contiguous().t())
        self.guard.before(func, args, kwargs)
        return func(*args, **kwargs)

    def _starts(self, node: Node, start: starts.Start) -> bool:
        if not starts.is_large(node, start.pairs, self.limits):
            self.visit.has_small_pairs |= start.stage == Stage.SCORES
        elif recording_context() != self.visit.context:
            self.visit.obstacle = _at(_HIDDEN, user_site())
        elif user_site() is not None:
            node.pairs, node.stage = start
            return True
        return False

    def _see_real_softmax(self, func: Any, scores: Tensor) -> None:
        visit = self.visit
        visit.has_exp = True
        if visit.obstacle and func in SOFTMAXES and starts.is_square(scores.shape):
            self._refuse(visit.obstacle)
        elif visit.has_small_pairs and not visit.obstacle:
            visit.has_small_attention = True
            visit.may_give_nan |= func in _EXPS and not nans.is_in_library()

    def _may_route(self, x: Tensor, kwargs: dict[str, Any]) -> bool:
        if x.is_nested or x.numel() < _MIN_FEATURES or kwargs.get("inplace"):
            return False
        is_unfused = self.visit.obstacle or self.visit.refusal or starts.is_square(x.shape)
        return not is_unfused and recording_context() == self.visit.context

    def _refuse(self, reason: str) -> None:
        self.visit.refusal = self.visit.refusal or reason

    def _on_deferred(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in METADATA:
            return on_real_tensors(func, args, kwargs)
        if func in _TAKE_A_TYPE or (func in _LIKES and type(args[0]) is Deferred and args[0].node.is_reduced):
            return func(*replaced(args[:1], _stand_in), *replaced(args[1:], value_of), **kwargs)
        if func in _TAKE_A_SHAPE and type(args[0]) is not Deferred:
            return self._on_real(func, replaced(args, _stand_in), kwargs)
        if (out := sparse.handle(self, func, args, kwargs)) is not None:
            return out
        if (out := nans.answer(func, args, kwargs)) is not None:
            return out
        context = recording_context()

        def current(wrapper: Deferred) -> Tensor:
            node = wrapper.node
            if node.value is None and node.context == context and node.visit is not None:
                owner = self.visit.around(node.visit)
                if owner is not None and owner.context == context and node.kind != "sparse":
                    pending.append(wrapper)
                    return wrapper
            return self._computed(wrapper, _HIDDEN)

        pending: list[Deferred] = []
        given = replaced((args, kwargs), current)
        if not pending and func not in ON_GRADIENTS:
            out = self._on_real(func, *given)
            return args[0] if args and out is given[0][0] else out
        reason = _HIDDEN
        if pending and context == self.visit.context:
            try:
                return self._continued(func, *given)
            except Unfusable as refusal:
                reason = _at(refusal, refusal.site) if refusal.site else str(refusal)
        replaced((args, kwargs), lambda wrapper: self._computed(wrapper, reason))
        given = replaced((args, kwargs), value_of)
        if func in SOFTMAXES or func in _EXPS:
            self._see_real_softmax(func, given[0][0])
        self.guard.before(func, *given)
        return on_real_tensors(func, args, kwargs)

    def _computed(self, wrapper: Deferred, reason: str) -> Tensor:
        """The tensor's values, with a note of why they were needed."""
        node, visit = wrapper.node, self.visit
        if node.value is None and node.stage > Stage.GIVEN and not node.is_spent:
            visit.obstacle = reason if ", at " in reason else _at(reason, user_site())
            history = node.ancestry()
            weights = [part for part in history if part.stage == Stage.WEIGHTS]
            is_softmax = weights or (
                node.stage == Stage.MASS and (reason is _HIDDEN or any(n.is_reduced for n in history))
            )
            if is_softmax and not any(part.is_spent for part in weights):
                # Weights on listed edges are small, and the sum under them may still be fused.
                if node.pairs.is_listed and not node.is_wide:
                    visit.unless_fused = visit.obstacle
                else:
                    self._refuse(visit.obstacle)
        return value_of(wrapper)

    def _continued(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, target = _name(func), None
        if func is Tensor.__setitem__ and getattr(args[1], "dtype", None) == torch.bool:
            func = Tensor.masked_fill_ if args[1].shape == args[0].shape else func
        if func is Tensor.masked_fill_ and (owner := _owner_of_data(*args)) is not None:
            # Behind a fill of -inf no gradient flows, so it does not matter that autograd is not told of it.
            alias = args[0].node
            alias.aliases[:] = [ref for ref in alias.aliases if ref is not alias.wrapper]
            try:
                self._continued(func, (owner, *args[1:]), kwargs)
            finally:
                owner.node.aliases.append(alias.wrapper)
            args[0].node = replace(alias, operands=[owner.node], aliases=owner.node.aliases)
            return args[0]
        if func in OUT_OF_PLACE or kwargs.get("inplace"):
            func, target = OUT_OF_PLACE.get(func, func), args[0]
            kwargs = {**kwargs, "inplace": False} if "inplace" in kwargs else kwargs
        node = None if "out" in kwargs else _described(func, args, kwargs)
        if node is None:
            raise Unfusable(f"`{name}` needs the whole tensor")
        parents = [operand.node for operand in node.operands if type(operand) is Deferred]
        if not parents:  # the deferred tensor only lent its dtype
            return on_real_tensors(func, args, kwargs)
        if node.kind == "view" and node.run is operations.itself:
            return args[0]
        if not classify(node, parents, self.visit.has_exp):
            if target is not None and not _may_become(target, node):
                raise Unfusable(
                    f"`{name}` edits a tensor that is real, has views, or is hidden from autograd"
                )
            return self._deferred(func, node, target)
        self.record(func, node)
        out = self._fused(node)
        if target is None:
            return out
        target = value_of(target) if type(target) is Deferred else target
        self.guard.protect(target)
        target.copy_(out)
        return args[0]

    def record(self, func: Any, node: Node) -> Sequence[Any]:
        """Fills in what the node must remember. Returns its operands as they were given."""
        given, owner = node.operands, self.visit
        node.operands = [
            t.node if type(t) is Deferred else self.guard.cell(t) if isinstance(t, Tensor) else t
            for t in given
        ]
        for operand, tensor in zip(node.operands, given, strict=True):
            if type(operand) in (Node, Cell):
                node.requires_grad |= operand.requires_grad
                if node.device is None or tensor.dim():
                    node.device = tensor.device
                owner = owner.around(operand.visit) if type(operand) is Node else owner
            elif operand == -math.inf:
                self.visit.may_give_nan = True
        node.is_detached = func in operations.DETACHES
        is_cut = node.is_detached or node.kind == "constant" or not node.dtype.is_floating_point
        node.requires_grad &= torch.is_grad_enabled() and not is_cut
        node.autocast, node.context = autocast_of(node.device), self.visit.context
        node.site, node.visit = user_site(), owner
        if node.stage >= Stage.MASS:
            self.visit.has_exp = owner.needs_mode = True
        if node.kind == "view":
            node.aliases = node.operands[0].aliases if type(node.operands[0]) is Node else [None]
        return given

    def _deferred(self, func: Any, node: Node, target: Tensor | None) -> Any:
        given = self.record(func, node)
        if node.kind == "max" and node.detail[2]:
            both = node.run
            places = replace(
                node, kind="other", run=lambda t: both(t)[1], dtype=torch.int64, requires_grad=False
            )
            node.run, places.aliases = lambda t: both(t)[0], []
            return torch.return_types.max((self._wrapped(node, given), self._wrapped(places, given)))
        return self._wrapped(node, given, target)

    def _wrapped(self, node: Node, given: Sequence[Any], target: Tensor | None = None) -> Deferred:
        wrapper = wrap(node, given, target)
        self.guard.wrappers.append(node.wrapper)
        return wrapper

    def _gives_zero_for_nan(self) -> bool:
        self.visit.may_give_nan = True
        return self.is_mending or not nans.is_tested()

    def _fused(self, node: Node) -> Tensor:
        visit, nodes = self.visit, node.ancestry()
        node.visit.needs_mode = True
        try:
            out, spared = fuse(node, self._gives_zero_for_nan)
        except Unfusable as refusal:
            # A further sum under fused attention, or one without a softmax, is no fault of the layer.
            if node.stage >= Stage.MASS and not any(n.is_spent and n.stage == Stage.WEIGHTS for n in nodes):
                earlier = visit.obstacle if refusal.site is None else None
                self._refuse(earlier or _at(refusal, refusal.site or node.site))
            raise
        # Tensors as large as those that were spared may have been computed on the way.
        if node.pairs.is_listed and visit.largest >= spared:
            self._refuse(visit.obstacle or _at("the softmax is written in an unknown way", node.site))
        elif not node.pairs.is_listed and visit.obstacle and visit.largest >= node.pairs.total:
            self._refuse(visit.obstacle)
        else:
            visit.fused += 1
        for part in nodes[1:]:
            part.is_spent = True
            wrapper = part.wrapper and part.wrapper()
            if wrapper is not None and part.requires_grad and out.grad_fn is not None:
                wrapper.uses += ((node, out.grad_fn),)
        return out


def _is_narrow_projection(x: Any, weight: Any) -> bool:
    if type(x) is not Tensor or type(weight) is not nn.Parameter or weight.dim() != 2:
        return False
    is_large = x.is_cpu and x.layout == torch.strided and x.numel() >= _MIN_FEATURES
    return is_large and weight.requires_grad and weight.shape[1] <= 16


def _owner_of_data(target: Tensor, mask: Any = None, fill: Any = None) -> Deferred | None:
    """`scores`, in `scores.data.masked_fill_(mask, -inf)`."""
    if type(target) is not Deferred or not target.node.is_detached or type(fill) is not float:
        return None
    source = target.node.operands[0]
    owner = source.wrapper and source.wrapper()
    return owner if fill == -math.inf and type(owner) is Deferred and owner.node is source else None


def _may_become(target: Tensor, node: Node) -> bool:
    """Whether an edit of `target` can be deferred, since nothing else shows its memory."""
    if (tuple(node.shape), node.dtype) != (target.shape, target.dtype):
        return False
    if type(target) is Deferred:
        is_tracked = torch.is_grad_enabled() or not target.node.requires_grad
        return is_tracked and all(ref and (ref() is None or ref() is target) for ref in target.node.aliases)
    is_fresh = type(target) is Tensor and not target.requires_grad
    return node.kind == "scatter" and is_fresh and has_own_memory(target)


def _stand_in(wrapper: Deferred) -> Tensor:
    return torch.empty((), dtype=wrapper.node.dtype, device=wrapper.node.device).expand(wrapper.node.shape)


def _described(func: Any, args: Any, kwargs: dict[str, Any], is_worth_it: Any = bool) -> Node | None:
    """None also for a call that is wrong, which then runs and gives torch's own error."""
    node = None
    with contextlib.suppress(TypeError, ValueError, IndexError, AttributeError, RuntimeError):
        node = RULES[func](func, args, kwargs) if func in RULES and is_worth_it(args) else None
    for operand in node.operands if node else ():
        if isinstance(operand, Tensor) and (
            type(operand) not in _ORDINARY or operand.layout != torch.strided
        ):
            return None
    return node if node and not node.dtype.is_complex and all(node.shape) else None
