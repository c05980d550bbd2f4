"""Whether a call's tensors fit each other. A recorded program skips `checks`, and may be run on anything."""

from fastgat.backends.interface import AggregateCall, Call
from fastgat.backends.scores import SCORES
from fastgat.graph.mask import Mask


def fits_attention(call: Call) -> bool:
    value, src, dst, att, term, bias, weight, attr, edge_key, edge_value = call.inputs
    structure = call.structure
    *batch, num_src, heads, _ = value.shape
    has_channels = SCORES[call.options.score].has_channels
    channels = src.shape[-1:] if has_channels and src is not None else ()
    edges = call.num_edge_ids()
    return (
        num_src == structure.num_src
        and (not isinstance(structure, Mask) or structure.fits(batch))
        and (att is None or att.shape == (heads, *channels))
        and (src is None or src.shape == (*batch, num_src, heads, *channels))
        and (dst is None or dst.shape == (*batch, structure.num_dst, heads, *channels))
        and (term is None or term.shape[-2 - has_channels] == edges)
        and (term is None or not has_channels or term.shape[-1:] == channels)
        and all(t is None or t.shape[-2] == edges for t in (bias, weight, attr))
        and (edge_key is None or (attr is not None and edge_key.shape == (heads, *channels, attr.shape[-1])))
        and (
            edge_value is None
            or (attr is not None and edge_value.shape == (*value.shape[-2:], attr.shape[-1]))
        )
        and (not has_channels or all(t is None or t.dtype == value.dtype for t in (src, dst, term)))
    )


def fits_aggregate(call: AggregateCall) -> bool:
    (value, weight), structure = call.inputs, call.structure
    *batch, num_src, _ = value.shape
    edges = structure.num_dst * num_src if isinstance(structure, Mask) else structure.num_edges
    return (
        num_src == structure.num_src
        and len(batch) < 2
        and (not isinstance(structure, Mask) or structure.fits(batch))
        and (weight is None or weight.shape in ((edges,), (*batch, edges)))
    )
