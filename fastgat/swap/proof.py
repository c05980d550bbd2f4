"""Decide whether a hand-written layer may be swapped, and for which calls."""

import contextlib
import inspect
import io
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fastgat.swap.dropout import prove_dropout
from fastgat.swap.identify import identify
from fastgat.swap.plan import SHAPES, Entry, Kind, Plan, Rule
from fastgat.swap.reach import PLAIN, Path, Reach, original_class, spell
from fastgat.swap.recipe import Rates, Recipe
from fastgat.swap.sandbox import isolated
from fastgat.swap.spy import Refusal, Spy
from fastgat.swap.subject import Failure, Subject, agree
from fastgat.swap.watch import Watch, is_intercepted

# Sizes of the features, and so of the scores. The large ones show a clamp, or a fill that is too small.
_SCALES = (1e-2, 30.0, 1e3, 1e5)
_SHARED = 1e6
# A weight, an attention vector for each side and their biases: more shapes than this make a whole model.
_MAX_SHAPES = 8
# The copy holds its weights and their gradients in float64.
_MAX_WEIGHTS = 1 << 26
# Above the sizes at which layers switch to another method. Only meta tensors are this large.
_MANY_NODES = 1_000_003
_CLAMPS = {"clamp", "clamp_min", "clamp_max", "clip", "hardtanh", "relu6", "threshold"}
_DTYPES = ("float", "bool", "int")


def entries(layer: nn.Module) -> list[Entry]:
    """The ways in which `layer` might take features and an adjacency."""
    parameters = list(inspect.signature(original_class(layer).forward).parameters.values())[1:]  # type: ignore[attr-defined]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    positional = tuple(p.name for p in named if p.kind != p.KEYWORD_ONLY)
    required = [p.name for p in named if p.default is p.empty]

    def entry(x: str, adj: str | None, held: Path | None = None) -> Entry:
        others = [p for p in named if p.name not in (x, adj) and isinstance(p.default, PLAIN)]
        return Entry(positional, tuple((p.name, p.default) for p in others), x, adj, held)

    if len(required) == 2:
        return [entry(x, adj) for x, adj in itertools.permutations(required)]
    if len(required) != 1:
        return []
    held = [
        path
        for path, t in Reach(layer).owned(Tensor).items()
        if t.dim() >= 2
        and t.shape[-1] == t.shape[-2] > 1
        and t.layout == torch.strided
        and not t.requires_grad
    ]
    optional = [entry(required[0], p.name) for p in named if p.default is None]
    return [entry(required[0], None, path) for path in held] + optional


def prove(layer: nn.Module) -> Plan:
    """The plan for `layer`, or a `Refusal` with the reason that there is none."""
    reasons: list[str] = []
    with _noting(reasons), isolated(torch.float64) as printed:
        _check_eligible(layer)
        for subject, kinds in _openings(layer, printed):
            for index, kind in enumerate(kinds):
                with _noting(reasons):
                    return _prove(layer, subject, kind, kinds[index + 1 :])
    raise Refusal(reasons[0] if reasons else "does not map features and a dense adjacency to features")


@contextlib.contextmanager
def _noting(reasons: list[str]) -> Iterator[None]:
    """Turn whatever stops a proof, also in the user's code, into a reason."""
    try:
        yield
    except Refusal as refusal:
        reasons.append(str(refusal))
    except Exception as error:
        reasons.append(f"fails on a small test graph ({_first_line(error)})")


def _first_line(error: Exception) -> str:
    return (
        str(error) if isinstance(error, Failure) else f"{type(error).__name__}: {error}".splitlines()[0][:70]
    )


def _check_eligible(layer: nn.Module) -> None:
    reach = Reach(layer)
    tensors = reach.owned(Tensor).values()
    if not entries(layer):
        raise Refusal("forward does not take just features and an adjacency")
    if any(nn.parameter.is_lazy(tensor) for tensor in tensors):
        raise Refusal("has lazy parameters: call the model once first")
    shapes = [tensor.shape for tensor in tensors if tensor.requires_grad]
    if len(set(shapes)) > _MAX_SHAPES or sum(shape.numel() for shape in shapes) > _MAX_WEIGHTS:
        raise Refusal("has more parameters than an attention layer")
    if "forward" in vars(layer):
        raise Refusal("its forward has been replaced on the instance")
    for path, module in reach.owned(nn.Module).items():
        if path and is_intercepted(module):
            raise Refusal(f"has a hook on {spell(path)}, which would not be called")


def _openings(layer: nn.Module, printed: io.StringIO) -> Iterator[tuple[Subject, list[Kind]]]:
    """Each way to call a copy of the layer that gives features for every node, with the kinds that do."""
    sizes = [path for path, size in Reach(layer).owned(int).items() if len(path) == 1 and size > 1]
    for size in (None, *sizes):
        found = False
        for entry in entries(layer):
            try:
                subject = Subject(layer, entry._replace(size=size), printed)
            except Exception as error:
                raise Refusal(f"cannot be copied ({_first_line(error)})") from None
            for features in sorted(subject.dimensions, reverse=True):
                subject.features = features
                # A layer that takes a float adjacency must be right for weighted ones.
                options = ([Kind(x, adj, dtype) for dtype in _DTYPES[:2]] for x, adj in SHAPES)
                firsts = (next((kind for kind in kinds if _runs(subject, kind)), None) for kinds in options)
                if kinds := [kind for kind in firsts if kind is not None]:
                    found = True
                    yield subject, kinds
        if found:
            return


def _runs(subject: Subject, kind: Kind) -> bool:
    x, adj = subject.inputs(kind, "binary")
    try:
        return subject.run(x, adj).out.shape[:-1] == x.shape[:-1]
    except Failure:
        return False


def _prove(layer: nn.Module, subject: Subject, first: Kind, others: list[Kind]) -> Plan:
    recipe = identify(subject, first)
    subject.randomise()  # not the weights that the recipe was found with
    rules = _prove_shapes(subject, recipe, first)
    for kind in others:
        with _noting([]):  # if it fails, such calls run the original code
            rules += _prove_shapes(subject, recipe, kind)
    autocast = _prove_autocast(subject, recipe, rules[0])
    return Plan(
        subject.entry, recipe, tuple(rules), subject.casts, autocast, Watch.of(layer, subject.entry.held)
    )


def _prove_shapes(subject: Subject, recipe: Recipe, kind: Kind) -> list[Rule]:
    """The rules for one pair of shapes: for this type of adjacency, and for any others that hold."""
    rule = _prove_kind(subject, recipe, kind)
    for training in (False, True):
        if not _matches(subject, recipe, rule, _graph_for(rule), training, gradients=True):
            raise Refusal("its gradients are not those of its output")
        subject.check_nothing_is_kept(kind, training)
        subject.check_size_is_irrelevant(kind, training, _MANY_NODES)
        if not all(_matches(subject, recipe, rule, "weighted", training, scale) for scale in _SCALES):
            raise Refusal("computes something else when scores are very large or very small")
    # Features that all nodes share give every score one sign, so one of the two brings them near the fill.
    shared = _SHARED * subject.normal(subject.features)
    if not all(_matches(subject, recipe, rule, "weighted", False, 1e3, shift=s) for s in (shared, -shared)):
        raise Refusal("computes something else when scores are very large or very small")
    subject.check_size_is_irrelevant(kind, False, 2)
    with subject.scaled(recipe.scoring.vectors, 1 / _SCALES[-1]):
        if not _matches(subject, recipe, rule, "weighted", True, _SCALES[-1], gradients=True):
            raise Refusal("computes something else when features are very large")
    rules = [rule]
    for dtype in _DTYPES[_DTYPES.index(kind.dtype) + 1 :]:
        with _noting([]):
            rules.append(_prove_kind(subject, recipe, kind._replace(dtype=dtype)))
    return rules


def _graph_for(rule: Rule) -> str:
    return "empty" if rule.empty == "all" else "weighted"


def _prove_kind(subject: Subject, recipe: Recipe, kind: Kind) -> Rule:
    rule = Rule(kind, True, "other", (Rates(), Rates()))
    for positive in (True, False):
        rule = rule._replace(positive=positive)
        if _matches(subject, recipe, rule, "weighted", False):
            break
    else:
        raise Refusal("uses the adjacency's values, or a mask other than adj > 0 or adj != 0")
    if not _matches(subject, recipe, rule, "weighted", True):
        raise Refusal("computes something else in training")
    for empty in ("all", "none"):
        trial = rule._replace(empty=empty)
        if all(_matches(subject, recipe, trial, "empty", training) for training in (False, True)):
            rule = trial
            break
    return rule._replace(
        rates=(prove_dropout(subject, recipe, rule, False), prove_dropout(subject, recipe, rule, True))
    )


def _matches(
    subject: Subject,
    recipe: Recipe,
    rule: Rule,
    graph: str,
    training: bool,
    scale: float = 3.0,
    gradients: bool = False,
    shift: Tensor | float = 0.0,
) -> bool:
    """Whether the fused layer gives the original's output and gradients, with dropout keeping everything.

    The original is excused where its exponential overflows, and for the NaN of a row without edges.
    """
    x, adj = subject.inputs(rule.kind, graph, scale, which=int(training))
    x += shift
    excused = graph == "empty" and rule.empty == "none"
    with torch.set_grad_enabled(gradients):
        try:
            expected, spy = subject.run(x.requires_grad_(), adj, training)
        except Failure as failure:
            return bool(failure.spy.answers) and (excused or _overflowed(failure.spy, None))
        if _overflowed(spy, expected):
            return True
        fused_graph = rule.graph(adj, x.shape[-2])
        actual = recipe.fused(subject.layer, x, fused_graph, rule.empty == "all", Rates())
    if excused and expected.shape == actual.shape and expected.isnan().any():
        undefined = (fused_graph.in_degree == 0).unsqueeze(-1) & expected.isnan()
        return agree(torch.where(undefined, actual, expected), actual)
    if not agree(expected, actual):
        return False
    if not gradients:
        return True
    upstream = subject.normal(*actual.shape)
    pairs = list(zip(*(subject.gradients(out, upstream, x) for out in (expected, actual)), strict=True))
    # A gradient that is 0 in theory is rounding error in practice, and is judged beside the others.
    floor = 1e-3 * max(float(ours.abs().max()) for _, ours in pairs if ours is not None)
    for theirs, ours in pairs:
        if theirs is None or ours is None:
            if theirs is not ours:
                return False
        elif not agree(theirs, ours, 1e-8, floor):
            return False
    return True


def _overflowed(spy: Spy, out: Tensor | None) -> bool:
    """Whether the original had no right answer to give. A clamp could hide behind that."""
    lost = spy.overflows or (spy.underflows and (out is None or not out.isfinite().all()))
    return lost and _CLAMPS.isdisjoint(spy.calls)


def _prove_autocast(subject: Subject, recipe: Recipe, rule: Rule) -> bool:
    """Whether both give the same type under autocast, and the same numbers as far as bfloat16 can tell."""
    x, adj = subject.inputs(rule.kind, "binary", scale=1.0)
    adj = adj.float() if adj.is_floating_point() else adj
    subject.narrow()
    try:
        with isolated(torch.float32), torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            expected = subject.run(x.float(), adj).out
            actual = recipe.fused(subject.layer, x.float(), rule.graph(adj, x.shape[-2]), False, Rates())
    except (Refusal, Exception):
        return False
    return agree(expected, actual, 0.05)
