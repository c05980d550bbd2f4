"""Which calls of a layer a backend's own layer takes, and the sizes at which a call changes its way.

`plan_layer` decides once for each kind of call. The numbers of nodes and edges are no part of the kind.
The sizes were measured on CPUs, and apply to CPU tensors alone.
"""

import functools
import math
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastgat._runtime import cpu_module
from fastgat.backends.interface import sum_dtype
from fastgat.backends.layer import LayerInputs, LayerOptions, LayerSpec
from fastgat.backends.native import DTYPES
from fastgat.backends.scores import ADDITIVE, DOT, GATV2, SCORES

# The general CPU kernels load whole vectors from inside a head, so narrower heads are padded.
MIN_WIDTH = 8

# Up to here, sorting the edges in each call takes less time than finding them in the cache.
MAX_UNSORTED_EDGES = 1 << 13

# Below this share of pairs, listing a new mask's edges and running the sparse kernels beats the tiles, and
# torch's fused attention.
SPARSE_DENSITY = 0.15
# A listed edge takes the memory of 200 pairs, so many edges are listed only at a far lower density.
_MANY_EDGES, _LOW_DENSITY = 1 << 22, 0.01
# The sparse kernels take a mask for each sample in a call each, which needs this many pairs to pay.
MIN_SAMPLE_PAIRS = 1 << 20

# Torch's matrix library is slow on AMD's processors, where our tiles win if they have AVX2. On others it is
# left the products of at least this many multiplications, which hide its start and a step of autograd.
OWNS_LARGE_PRODUCTS = bool(cpu_module and cpu_module.is_amd() and cpu_module.instruction_set() != "baseline")
_MIN_LIBRARY_PRODUCT = 1 << 23
# A product on its own repays our step of autograd from this many multiplications on, if our tiles run it. The
# library gains only huge pages for its results, which must be this large to hold a whole one for certain.
_MIN_LONE_PRODUCT, _MIN_PAGED_ELEMENTS = 1 << 22, 1 << 20

# Listing the non-zeros of a dense matrix pays if it is this large and wide, and at most this share of it is
# not zero. A dense product takes longer for each output, so the share grows with them, up to a limit.
MIN_LISTED_ELEMENTS, MIN_LISTED_COLUMNS = 1 << 18, 128
_LEAST_DENSITY, _DENSITY_PER_OUTPUT, _MAX_DENSITY = 0.03, 0.002, 0.12

# With fewer elements in their messages, PyG's own layers are faster than these drop-ins.
MIN_POOLED_ELEMENTS = 1 << 18  # AttentionalAggregation
MIN_MESSAGE_ELEMENTS = 40_000  # GENConv
MIN_ELEMENTS_OF_A_RELATION = 1 << 14  # HANConv
MIN_GATHERED_WEIGHTS = 1 << 18  # RGATConv


def is_worth_tiling(edges: float, pairs: int) -> bool:
    """For one sample's mask, on the CPU."""
    return edges > pairs * (SPARSE_DENSITY if edges < _MANY_EDGES else _LOW_DENSITY)


def listed_density(outputs: int) -> float:
    """The largest share of non-zeros at which a product with so many outputs should skip the zeros."""
    return min(max(_LEAST_DENSITY, _DENSITY_PER_OUTPUT * outputs), _MAX_DENSITY)


def projects_on_edges(spec: LayerSpec, features: int, num_dst: int, num_edges: int) -> bool:
    """Whether a dot product's edge features are so wide that each edge should get its own key and value."""
    if spec.score != DOT.name or torch.compiler.is_compiling():
        return False
    # On the targets they take F numbers for each head, and on the edges D. With more than a few edges for
    # each target, the edges also take more multiplications.
    return num_dst * features > num_edges * spec.width * (1 if num_edges <= 3 * num_dst else 2)


class LayerPlan(NamedTuple):
    """For a kind of call that the backend's own layer takes."""

    options: LayerOptions
    dtype: torch.dtype  # of the projections
    is_x_unread: bool  # whether x_src or x_dst is given, though no weight multiplies it
    # On the CPU, from this many rows on, x_src and x_dst may be better projected beforehand.
    many_rows: float


_CPU = torch.device("cpu")
_ORDINARY = (Tensor, torch.nn.Parameter)
# For each input, the count that its first axis has: 1 for sources, 2 for targets, 3 for edges, or 0.
_ROWS = dict.fromkeys(("x_src", "value_rows", "key_rows"), 1) | {"edge_attr": 3}
_ROWS |= dict.fromkeys(("x_dst", "query_rows", "skip_rows"), 2)
_COUNTED = tuple(_ROWS.get(name, 0) for name in LayerInputs._fields)


def plan_layer(
    inputs: LayerInputs,
    spec: LayerSpec,
    counts: tuple[int, int, int],
    backend: str = "cpu",
    device: torch.device = _CPU,
) -> LayerPlan | None:
    """None unless the backend's own layer takes the call. `counts` are of sources, targets and edges."""
    num_src, num_dst, num_edges = counts
    if num_dst < 1 or (kinds := _kinds(inputs, counts, device)) is None:
        return None
    attr = inputs.edge_attr
    on_edges = attr is not None and projects_on_edges(spec, attr.shape[1], num_dst, num_edges)
    device_type = "cpu" if backend == "cpu" else device.type
    cast = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
    has_more_targets = True if inputs.x_dst is None and num_dst > num_src else False  # noqa: SIM210
    decide = _decide if torch.compiler.is_compiling() else _decided
    return decide(spec, kinds, cast, has_more_targets, on_edges, backend)


def _kinds(inputs: LayerInputs, counts: tuple[int, int, int], device: torch.device) -> Any:
    """Each input's shape without an axis of nodes or edges, its dtype and layout. None if one is unfit."""
    kinds: list[Any] = []
    for tensor, counted in zip(inputs, _COUNTED):  # noqa: B905
        if tensor is None:
            kinds.append(None)
        elif type(tensor) not in _ORDINARY or tensor.device != device or tensor.is_nested:
            return None
        elif not counted:
            kinds.append((tensor.shape, tensor.dtype, tensor.layout))
        elif len(shape := tensor.shape) != 2 or shape[0] != counts[counted - 1] or shape[0] == 0:
            return None
        else:
            kinds.append(((shape[1],), tensor.dtype, tensor.layout))
    return tuple(kinds)


def _decide(
    spec: LayerSpec,
    kinds: Any,
    cast: torch.dtype | None,
    has_more_targets: bool,
    on_edges: bool,
    backend: str,
) -> LayerPlan | None:
    sizes: Any = [kind and tuple(kind[0]) for kind in kinds]
    shapes: Any = LayerInputs(*sizes)
    dtypes: Any = LayerInputs(*[kind and kind[1] for kind in kinds])
    present = [kind[1] for kind in kinds if kind]
    if not all(dtype in DTYPES for dtype in present) or not _are_constants_valid(spec):
        return None
    # Autocast lets the narrower types mix, and leaves float64 alone.
    is_cast = cast is not None and torch.float64 not in present
    if not is_cast and any(dtype != present[0] for dtype in present):
        return None
    if any(kind and kind[2] != torch.strided for kind in kinds):
        return None
    in_src, features = _columns(shapes.x_src), _columns(shapes.edge_attr)
    in_dst = in_src if shapes.x_dst is None else _columns(shapes.x_dst)
    if not (_have_right_shapes(shapes, spec, in_src, in_dst, features) and _suit_the_score(shapes, spec)):
        return None
    reads_x_src, reads_x_dst = reads_x(shapes)
    shares_values = shapes.query_weight is None and shapes.query_rows is None
    shares_values = shares_values and (spec.score != ADDITIVE.name or shapes.att_dst is not None)
    if shares_values and (has_more_targets or shapes.x_dst is not None):
        return None
    if has_more_targets and reads_x_dst:
        return None

    dtype: Any = (
        dtypes.value_rows if shapes.value_weight is None else cast if is_cast else dtypes.value_weight
    )
    # Dropout numbers the values without the padding.
    is_padded = spec.width < MIN_WIDTH and (spec.score != ADDITIVE.name or dtype == torch.float64)
    if is_padded and spec.value_dropout:
        return None
    out_dtype = torch.promote_types(dtype, dtypes.att) if spec.promotes else dtype
    # The widths come from the weights, whose sizes a compiler knows.
    in_src = _columns(shapes.value_weight or shapes.key_weight)
    in_dst = _columns(shapes.query_weight or shapes.skip_weight)
    in_src = in_src or (in_dst if shapes.x_dst is None else 0)
    options = LayerOptions(
        dtype=DTYPES[sum_dtype(dtype)],
        score=list(SCORES).index(spec.score),
        heads=spec.heads,
        width=spec.width,
        in_src=in_src,
        in_dst=in_dst,
        features=_columns(shapes.edge_matrix),
        averages=bool(spec.averages),
        slope_above=float(spec.slope_above),
        slope_below=float(spec.slope_below),
        scale=float(spec.scale),
        on_edges=on_edges,
        self_loops=bool(spec.self_loops),
        dropout=float(spec.dropout),
        value_dropout=float(spec.value_dropout),
        out_dtype=DTYPES[out_dtype],
        backend=backend,
    )
    is_x_unread = any(
        x is not None and not is_read
        for x, is_read in ((shapes.x_src, reads_x_src), (shapes.x_dst, reads_x_dst))
    )
    widest = max(in_src, in_dst)
    many_rows = MIN_LISTED_ELEMENTS / widest if widest >= MIN_LISTED_COLUMNS else math.inf
    if widest and not OWNS_LARGE_PRODUCTS:
        many_rows = min(many_rows, _MIN_LIBRARY_PRODUCT / (widest * spec.heads * spec.width))
    return LayerPlan(options, dtype, is_x_unread, many_rows)


_decided = functools.lru_cache(1024)(_decide)


def reads_x(inputs: LayerInputs) -> tuple[bool, bool]:
    """Whether a weight multiplies x_src, and whether one multiplies the targets' features."""
    of_targets = inputs.query_weight is not None or inputs.skip_weight is not None
    of_sources = inputs.value_weight is not None or inputs.key_weight is not None
    return of_sources or (of_targets and inputs.x_dst is None), of_targets


def fits_options(inputs: LayerInputs, spec: LayerSpec, counts: Any, options: LayerOptions) -> bool:
    """Whether a plan for these inputs, with or without autocast, could have had these options."""
    kinds, has_more_targets = _kinds(inputs, counts, _CPU), inputs.x_dst is None and counts[1] > counts[0]
    found = kinds and _decide(spec, kinds, torch.float32, has_more_targets, False, "cpu")
    return bool(found) and found.options._replace(out_dtype=options.out_dtype) == options  # type: ignore[union-attr]


def is_for_the_library(rows: int, weight: Tensor) -> bool:
    """Whether torch should multiply so many rows by this weight. Compiled code does not go by the size."""
    if OWNS_LARGE_PRODUCTS:
        return False
    return torch.compiler.is_compiling() or rows * weight.numel() >= _MIN_LIBRARY_PRODUCT


def is_large_product(rows: int, weight: Tensor) -> bool:
    """Whether `cpu.features.product` beats `F.linear` outside a native layer."""
    if OWNS_LARGE_PRODUCTS:
        return rows * weight.numel() >= _MIN_LONE_PRODUCT
    return rows * max(weight.shape) >= _MIN_PAGED_ELEMENTS


def _columns(shape: Any) -> int:
    return shape[-1] if shape else 0


def _are_constants_valid(spec: LayerSpec) -> bool:
    rates, others = (spec.dropout, spec.value_dropout), (spec.slope_above, spec.slope_below, spec.scale)
    if not all(isinstance(number, (float, int, Real)) for number in (*rates, *others)):
        return False
    are_finite = all(-math.inf < number < math.inf for number in others)
    return are_finite and all(0 <= rate <= 1 for rate in rates) and spec.heads > 0 and spec.width > 0


def _have_right_shapes(shapes: Any, spec: LayerSpec, in_src: int, in_dst: int, features: int) -> bool:
    row = spec.heads * spec.width
    out_row = spec.width if spec.averages else row
    for weight, bias, rows, inputs, outputs in (
        (shapes.value_weight, shapes.value_bias, shapes.value_rows, in_src, row),
        (shapes.key_weight, shapes.key_bias, shapes.key_rows, in_src, row),
        (shapes.query_weight, shapes.query_bias, shapes.query_rows, in_dst, row),
        (shapes.skip_weight, shapes.skip_bias, shapes.skip_rows, in_dst, out_row),
        (shapes.edge_matrix, None, None, features, row),
    ):
        if weight is None:
            if bias is not None or (rows is not None and rows != (outputs,)):
                return False
        elif (
            rows is not None
            or inputs == 0
            or weight != (outputs, inputs)
            or (bias is not None and bias != (outputs,))
        ):
            return False
    vectors = (shapes.att, row), (shapes.att_dst, row), (shapes.att_edge, row)
    return all(
        shape is None or math.prod(shape) == size
        for shape, size in (*vectors, (shapes.gate, 3 * out_row), (shapes.bias, out_row))
    )


def _suit_the_score(shapes: Any, spec: LayerSpec) -> bool:
    """Whether the layer has just the parts that its formula names, in forms that the native layer takes."""
    has_edges = shapes.edge_attr is not None
    if (shapes.value_weight or shapes.value_rows) is None or (shapes.edge_matrix is not None) != has_edges:
        return False
    if shapes.gate is not None and (shapes.skip_weight or shapes.skip_rows) is None:
        return False
    if spec.score == ADDITIVE.name:
        # The targets' scores come from the values, or from x_dst with att_dst folded into the weight.
        if shapes.key_weight or shapes.key_rows or shapes.query_bias or shapes.query_rows:
            return False
        has_dst = shapes.att_dst is not None or shapes.query_weight is None
        return shapes.att is not None and has_dst and (shapes.att_edge is not None) == has_edges
    if spec.score == GATV2.name:
        is_whole = shapes.att is not None and spec.slope_above == 1
    else:
        is_whole = spec.score == DOT.name and shapes.att is None and not spec.promotes
    return is_whole and shapes.att_dst is None and shapes.att_edge is None
