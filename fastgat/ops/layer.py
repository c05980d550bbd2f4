"""A whole attention layer as one operator. backends/layer.py has its formula, layer_steps.py its steps."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from fastgat._runtime import addressable
from fastgat._torch import is_exporting, is_traced, is_transformed
from fastgat.backends import gpu_layer, plan, selection
from fastgat.backends.cpu import layer as native
from fastgat.backends.layer import LayerCall, LayerInputs, LayerOptions, LayerSpec, UnsortedEdges
from fastgat.backends.scores import SCORES
from fastgat.backends.self_check import layer as layer_trials
from fastgat.graph import Graph, as_graph
from fastgat.graph.edge_order import check_edge_order
from fastgat.graph.graph import mask_graph
from fastgat.graph.mask import Mask
from fastgat.graph.structure import MAX_COUNT, sort_edges
from fastgat.ops.differentiable import Operation, bind, needs_gradients, without_gradients
from fastgat.ops.edge_rows import means_on_loops
from fastgat.ops.layer_steps import Attend, EdgeTerms, by_steps, finish, projected
from fastgat.ops.projection import project_large
from fastgat.ops.registry import register


def layer(
    inputs: LayerInputs,
    graph: Any,
    spec: LayerSpec,
    num_dst: int | None = None,
    *,
    terms: EdgeTerms | None = None,
    attend: Attend | None = None,
    alters_sums: bool = False,
    name: str = "graph",
) -> Any:
    """The output [..., N_dst, H * D], or [..., N_dst, D] if the heads are averaged.

    A call that `backends.plan` accepts is one step of autograd: one native call on the CPU, and a few
    operations on a GPU. Any other runs step by step on the attention operators, which also raise the errors.

    Args:
        graph: anything that `as_graph` takes. Errors call it `name`.
        num_dst: the number of targets, if `inputs.x_dst` is None and they are not as many as the sources.
        terms: further inputs with a row for each edge.
        attend: runs attention in the layer's place. The result is then (output, what else it returned).
        alters_sums: whether the sums that `attend` gives are other than attention's.
    """
    num_src = (inputs.value_rows if inputs.x_src is None else inputs.x_src).shape[-2]  # type: ignore[union-attr]
    if num_dst is None:
        num_dst = num_src if inputs.x_dst is None else inputs.x_dst.shape[-2]
    is_compiled = torch.compiler.is_dynamo_compiling()
    # An exported program may move to any device, and the other tracers and transforms follow the steps.
    is_followed = is_exporting() if is_compiled else is_traced(*inputs)
    may_be_native = terms is None and not (alters_sums or is_followed or is_transformed())
    if may_be_native and attend is None and not is_compiled and _is_small_list(graph, num_src, num_dst):
        if found := _planned(inputs, spec, (num_src, num_dst, graph.shape[1])):
            return _on_unsorted_edges(*found, graph, num_src, num_dst)
        may_be_native = False

    given, graph = graph, as_graph(graph, num_src, num_dst, self_loops=spec.self_loops, name=name)
    if spec.self_loops and (graph is None or graph is given or graph.is_dense):
        spec = _without_loops(spec)  # no edge input needs rows for them
    if attend is None:
        out = _on_graph(inputs, graph, spec, num_src, num_dst) if may_be_native else None
        return by_steps(inputs, graph, spec, num_dst, terms)[0] if out is None else out
    # Asking for the weights should not change the output, and the steps round differently. So the backend's
    # own layer gives the output's values.
    known = None
    if may_be_native and not (is_compiled or spec.dropout or spec.value_dropout):
        with torch.no_grad():
            known = _on_graph(inputs, graph, spec, num_src, num_dst)
    return by_steps(inputs, graph, spec, num_dst, terms, attend, known=known)


def _on_unsorted_edges(
    inputs: LayerInputs, options: LayerOptions, edge_index: Tensor, num_src: int, num_dst: int
) -> Any:
    ids = addressable(edge_index).contiguous()
    if not needs_gradients(inputs):
        call = LayerCall(inputs, UnsortedEdges(ids, num_src, num_dst), options, _seed(options))
        return without_gradients(LAYER, call)[0]
    inputs = _safe_from_edits(inputs, options, torch.is_autocast_enabled("cpu"))
    # Backward sorts the edges again, and the caller may have edited them by then.
    call = LayerCall(inputs, UnsortedEdges(ids.clone(), num_src, num_dst), options, _seed(options))
    return LAYER.apply(LAYER, call, *inputs)[0]


def _on_graph(inputs: LayerInputs, graph: Any, spec: LayerSpec, num_src: int, num_dst: int) -> Tensor | None:
    """The output of the backend's own layer, or None if that does not take this call."""
    is_compiled = torch.compiler.is_compiling()
    # Shards exchange rows between the steps.
    if type(graph) is not Graph or (not is_compiled and is_traced(graph._given)):
        return None
    if graph.is_dense and (is_compiled or graph.batch_shape or inputs.edge_attr is not None):
        return None
    rows = 0 if graph.is_dense else graph.num_given_edges if spec.self_loops else graph.num_edges
    backend = selection.select("cpu" if graph._given.is_cpu else graph.device.type, graph.is_dense)
    if backend != "cpu":
        # A compiler fuses the steps' small operations itself.
        is_ours = backend != "reference" and not is_compiled
        return _on_gpu(inputs, graph, spec, (num_src, num_dst, rows), backend) if is_ours else None
    if graph.is_dense and plan.is_worth_tiling(graph.num_edges, num_dst * num_src):
        return None
    if not (found := _planned(inputs, spec, (num_src, num_dst, rows))):
        return None
    if inputs.edge_attr is not None:
        check_edge_order(graph, inputs.edge_attr, "edge_attr", -2)
    inputs, options = found
    if needs_gradients(inputs) and not is_compiled:
        inputs = _safe_from_edits(inputs, options, torch.is_autocast_enabled("cpu"))
    return bind(LAYER, LayerCall(inputs, graph._structure, options, _seed(options)))()[0]


def _on_gpu(
    inputs: LayerInputs, graph: Graph, spec: LayerSpec, counts: tuple[int, int, int], backend: str
) -> Tensor | None:
    """Casts, the loops' features and a gate are steps of their own, around backends/gpu_layer.py."""
    found = None if spec.value_dropout else plan.plan_layer(inputs, spec, counts, backend, graph.device)
    if found is None or found.options.on_edges:
        return None
    given, options = inputs, found.options
    if counts[0] != counts[1] and inputs.x_dst is None and plan.reads_x(inputs)[1]:
        given = inputs = inputs._replace(x_dst=inputs.x_src[: counts[1]])  # type: ignore[index]
    if (attr := inputs.edge_attr) is not None:
        check_edge_order(graph, attr, "edge_attr", -2)
        if spec.self_loops:
            inputs, options = (
                inputs._replace(edge_attr=means_on_loops(attr, graph)),
                options._replace(self_loops=False),
            )
    if given.gate is not None:
        inputs = inputs._replace(skip_weight=None, skip_bias=None, skip_rows=None, gate=None, bias=None)
    if inputs is not given or found.is_x_unread or inputs.x_dst is not None:
        inputs = _without_unread(inputs)
    if torch.is_autocast_enabled(graph.device.type):
        rows = {name: getattr(inputs, name) for name in _NODE_ROWS}
        inputs = inputs._replace(**{name: t.to(found.dtype) for name, t in rows.items() if t is not None})
    if needs_gradients(inputs):
        inputs = _safe_from_edits(inputs, options, is_cast=False)
    call = LayerCall(inputs, graph._structure, options, _seed(options, graph.device))
    out: Any = bind(GPU_LAYER, call)()[0]
    if given.gate is None:
        return out
    x_dst = given.x_src if given.x_dst is None else given.x_dst
    skip = projected(x_dst, given.skip_weight, given.skip_bias, given.skip_rows)
    return finish(out.unflatten(1, (-1, spec.width)), skip, given, spec)


def _safe_from_edits(inputs: LayerInputs, options: LayerOptions, is_cast: bool) -> LayerInputs:
    """With a copy of each input that the steps would not save, as in `x += layer(x)` with frozen weights.

    A product saves its input only for its weight's gradient, and under autocast it saves a cast. New loops
    make a copy of the edges' features.
    """
    x_src, x_dst, attr, weight = inputs.x_src, inputs.x_dst, inputs.edge_attr, inputs.value_weight
    copies: dict[str, Any] = {}
    if is_cast or weight is None or not weight.requires_grad:
        copies.update(x_src=x_src, x_dst=x_dst, skip_rows=inputs.skip_rows)
    elif x_dst is not None and not (inputs.query_weight is not None and inputs.query_weight.requires_grad):
        copies.update(x_dst=x_dst)
    if attr is not None and (is_cast or options.self_loops or not inputs.edge_matrix.requires_grad):  # type: ignore[union-attr]
        copies.update(edge_attr=attr)
    copies = {name: tensor.clone() for name, tensor in copies.items() if tensor is not None}
    return inputs._replace(**copies) if copies else inputs


def _without_loops(spec: LayerSpec) -> LayerSpec:
    """`spec._replace(self_loops=False)`, which torch 2.7 cannot trace."""
    score, heads, width, _, *rest = spec
    return LayerSpec(score, heads, width, False, *rest)  # type: ignore[arg-type]


def _is_small_list(graph: Any, num_src: int, num_dst: int) -> bool:
    if type(graph) is not Tensor or graph.dtype not in (torch.int64, torch.int32) or is_traced(graph):
        return False
    if not graph.is_cpu or graph.layout is not torch.strided or graph.is_nested:
        return False
    shape = graph.shape
    is_small = len(shape) == 2 and shape[0] == 2 and 0 < shape[1] <= plan.MAX_UNSORTED_EDGES
    fits = is_small and num_dst > 0 and max(num_src, num_dst) + shape[1] <= MAX_COUNT
    return fits and selection.select("cpu") == "cpu"


def _planned(
    inputs: LayerInputs, spec: LayerSpec, counts: tuple[int, int, int]
) -> tuple[LayerInputs, LayerOptions] | None:
    """The native call's inputs and options, or None if it does not take this one."""
    found = plan.plan_layer(inputs, spec, counts)
    x_src = inputs.x_src
    is_sparse = found is None and x_src is not None and x_src.layout != torch.strided and x_src.is_cpu
    if not (found or is_sparse):
        return None
    if found and not torch.compiler.is_compiling() and max(counts[0], counts[1]) < found.many_rows:
        return _without_unread(inputs) if found.is_x_unread else inputs, found.options
    inputs = _without_unread(project_large(inputs, spec, counts[1]))
    again = plan.plan_layer(inputs, spec, counts)
    if again and found and again.options.out_dtype != found.options.out_dtype:
        # Under autocast, a product that skips zeros keeps its precision, as the native ones do.
        return inputs, again.options._replace(out_dtype=found.options.out_dtype)
    return again and (inputs, again.options)


def _without_unread(inputs: LayerInputs) -> LayerInputs:
    """An input that no weight multiplies would be saved for nothing, and get a gradient of zeros."""
    x_src, x_dst, *rest = inputs
    reads_sources, reads_targets = plan.reads_x(inputs)
    return LayerInputs(x_src if reads_sources else None, x_dst if reads_targets else None, *rest)


def _seed(options: LayerOptions, device: torch.device | str = "cpu") -> Tensor | None:
    """The numbers that the steps would draw."""
    count = (options.dropout > 0) + (options.value_dropout > 0)
    return torch.randint(2**62, (count,), device=device) if count else None


def _spec_of(options: LayerOptions) -> LayerSpec:
    shared = {name: getattr(options, name) for name in LayerSpec._fields if name in options._fields}
    return LayerSpec(**shared)._replace(score=list(SCORES)[options.score])


def _reference(call: LayerCall) -> tuple[Tensor]:
    """The steps, at the native call's precision."""
    given, structure, options, seed = call
    inputs = LayerInputs._make(t if t is None else t.to(native.DTYPES[options.dtype]) for t in given)
    if isinstance(structure, Mask):
        graph = mask_graph(structure)
    else:
        if isinstance(structure, UnsortedEdges):
            structure = sort_edges(*structure, options.self_loops)
        rows = 0 if inputs.edge_attr is None else inputs.edge_attr.shape[0]
        graph = Graph(structure, structure.by_dst.ptr.new_empty((rows, 0)), options.self_loops, False, False)
    with torch.autocast(graph.device.type, enabled=False):
        out, _ = by_steps(inputs, graph, _spec_of(options), structure.num_dst, seed=seed)
    return (out.to(native.DTYPES[options.out_dtype]),)


def _fits(call: LayerCall) -> bool:
    """Compiled code has guarded the shapes. This is for whoever calls `torch.ops.fastgat.layer` otherwise."""
    (inputs, structure, options, seed), attr = call, call.inputs.edge_attr
    if isinstance(structure, Mask) or (options.self_loops and structure.origin is None):
        return False
    if (0 if seed is None else seed.numel()) != (options.dropout > 0) + (options.value_dropout > 0):
        return False
    rows = attr.shape[0] if attr is not None and options.self_loops else structure.num_edges
    return plan.fits_options(inputs, _spec_of(options), (structure.num_src, structure.num_dst, rows), options)


_NODE_ROWS = "x_src", "x_dst", "value_rows", "key_rows", "query_rows", "skip_rows"
# Backward finds the scores again from these. All else of a score is in the workspace.
_EXACT = "value_rows", "key_rows", "query_rows", "att", "att_edge", "edge_attr", "edge_matrix"
LAYER = register(
    Operation(
        "layer",
        LayerCall,
        LayerInputs,
        option_type=LayerOptions,
        num_results=1,
        num_saved=1,
        reference=_reference,
        forward=native.forward,
        backward=native.backward,
        shapes=native.shapes,
        fits=_fits,
        exact=tuple(map(LayerInputs._fields.index, _EXACT)),
    )
)
GPU_LAYER = dataclasses.replace(
    LAYER,
    num_saved=gpu_layer.NUM_SAVED,
    forward=gpu_layer.forward,
    backward=gpu_layer.backward,
    miniature=layer_trials.LAYER,
)
