"""Edge features in keys and values, with no E×H×D tensor. The projections move to the targets:

    query_i · (edge_key @ attr_ij)      = (query_i @ edge_key) · attr_ij
    sum_j a_ij (edge_value @ attr_ij)   = edge_value @ (sum_j a_ij attr_ij)

So the kernels see F more numbers for each target and head, as `interface.Projected` describes.
"""

import dataclasses
import functools

from torch import Tensor

from fastgat.backends import memory
from fastgat.backends.edge_features.products import as_rows, by_head, sum_outer_products
from fastgat.backends.interface import Call, Inputs, Kernels, Projected


@functools.cache
def projecting(kernels: Kernels) -> Kernels:
    """Kernels for `edge_attr`, `edge_key` and `edge_value`, from ones that read `call.projected`."""

    def prepared(call: Call) -> tuple[Inputs, Tensor]:
        """The inputs, with `edge_attr` padded for the CPU's vectors, and scale * query @ edge_key as wide."""
        inputs = call.inputs
        assert inputs.edge_attr is not None and inputs.dst is not None
        attr = inputs.edge_attr
        attr = memory.feature_rows(kernels, attr) if call.options.backend == "cpu" else attr
        query = _onto_features(inputs.dst, inputs.edge_key, attr, call.options.scale)
        return inputs._replace(edge_attr=attr), query

    def forward(call: Call, out: Tensor) -> None:
        inputs, query = prepared(call)
        assert call.attr_sums is not None
        is_padded = call.attr_sums.shape != query.shape
        sums = memory.allocate(query, query.shape, query.dtype) if is_padded else call.attr_sums
        kernels.forward(call._replace(inputs=inputs, projected=Projected(query, sums)), out)
        if is_padded:
            call.attr_sums.copy_(sums[..., : call.attr_sums.shape[-1]])
        _add_from_features(out, sums, inputs.edge_value)

    def weights(call: Call, attention: Tensor) -> None:
        inputs, query = prepared(call)
        kernels.weights(call._replace(inputs=inputs, projected=Projected(query)), attention)

    def backward(call: Call, d_out: Tensor, d_attention: Tensor | None, grads: Inputs) -> None:
        inputs, query = prepared(call)
        attr, d_attr, scale = inputs.edge_attr, grads.edge_attr, call.options.scale
        assert attr is not None and inputs.dst is not None and grads.dst is not None
        if d_attr is not None and d_attr.shape != attr.shape:
            d_attr = memory.allocate(attr, attr.shape, attr.dtype, zeroed=call.options.is_dense)
        d_query = memory.allocate(query, query.shape, query.dtype)
        projected = Projected(query, None, _onto_features(d_out, inputs.edge_value, attr), d_query)
        call = call._replace(inputs=inputs, projected=projected)
        kernels.backward(call, d_out, d_attention, grads._replace(edge_attr=d_attr))

        if d_attr is not None and grads.edge_attr is not None and d_attr is not grads.edge_attr:
            grads.edge_attr.copy_(d_attr[..., : grads.edge_attr.shape[-1]])
        _add_from_features(grads.dst, d_query, inputs.edge_key, scale)
        if grads.edge_key is not None:
            _weight_gradient(call, inputs.dst, d_query, grads.edge_key, scale)
        if grads.edge_value is not None:
            assert call.attr_sums is not None
            _weight_gradient(call, d_out, call.attr_sums, grads.edge_value)

    return dataclasses.replace(kernels, forward=forward, weights=weights, backward=backward)


def _onto_features(x: Tensor, weight: Tensor | None, attr: Tensor, scale: float = 1.0) -> Tensor:
    """scale * x [..., H, C] times weight [H, C, F], as wide as `attr`. Without a weight, zeros."""
    shape = (*x.shape[:-1], attr.shape[-1])
    if weight is None:
        return attr.new_zeros(shape)
    result = memory.allocate(attr, shape, attr.dtype)
    by_head(
        as_rows(x, weight.shape[1], attr.dtype), memory.pad(weight, shape[-1]), result.flatten(0, -3), scale
    )
    return result


def _add_from_features(total: Tensor, sums: Tensor, weight: Tensor | None, scale: float = 1.0) -> None:
    """total [..., H, C] += scale * weight [H, C, F] times sums [..., H, F]."""
    if weight is not None:
        _, width, features = weight.shape
        rows = total.flatten(0, -3)[..., :width]
        wide = rows.to(sums.dtype)  # the same tensor, unless it holds halves
        by_head(as_rows(sums, features, sums.dtype), weight.mT, wide, scale, adds=True)
        if wide is not rows:
            rows.copy_(wide)


def _weight_gradient(call: Call, x: Tensor, sums: Tensor, total: Tensor, scale: float = 1.0) -> None:
    """`sum_outer_products` over the targets with edges. The others have sums of 0, but x may be NaN."""
    # The CPU can look at a result without waiting, and so spares itself the copy of x unless it matters.
    if not (x.is_cpu and sum_outer_products(x, sums, total, scale).isfinite().all()):
        assert call.stats is not None
        sum_outer_products(x.masked_fill(call.stats[..., 1, :, None] == 0, 0), sums, total, scale)
