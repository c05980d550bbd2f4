"""How far a deferred tensor is on the way to attention, and when it is time to fuse."""

import math

from torch import Tensor

from fastgat.swap.deferral.nodes import Node, Pairs, Stage, Unfusable

# What may be done to a sum over pairs on its way to becoming the divisor of a softmax.
_ON_SUMS = ("add", "clamp_min", "reciprocal", "cast", "isnan")


def classify(node: Node, parents: list[Node], has_exp: bool) -> bool:
    """Fills in the node's stage. True if it is the weighted sum of the values.

    `has_exp` says that the layer may have computed a softmax on real tensors.
    """
    node.stage, node.is_wide = max(p.stage for p in parents), any(p.is_wide for p in parents)
    listed = [parent.pairs for parent in parents if parent.pairs.is_listed]
    sizes = frozenset().union(*(parent.pairs.sizes for parent in parents))
    node.pairs = listed[0] if listed else Pairs(sizes, min(parent.pairs.total for parent in parents))
    sums = [parent for parent in parents if parent.is_reduced]
    if node.kind == "pointwise":
        return _pointwise(node, parents, sums)
    if node.kind in ("view", "repeat", "gather"):
        node.is_reduced = (
            bool(sums) and node.kind != "gather" and math.prod(node.shape) == math.prod(sums[0].shape)
        )
    elif sums:
        raise Unfusable("a sum over pairs is used for something other than a softmax")
    elif node.kind == "softmax":
        if node.shape[node.detail] not in sizes or listed:
            raise Unfusable("the softmax runs over an axis other than the nodes")
        node.stage = Stage.WEIGHTS
    elif node.kind == "max":
        if not any(parents[0].shape[axis] in sizes for axis in node.detail[0]):
            raise Unfusable("`max` runs over an axis other than the nodes")
        node.is_reduced = True
    elif node.kind in ("contract", "scatter"):
        return _sum(node, has_exp)
    return False


def _pointwise(node: Node, parents: list[Node], sums: list[Node]) -> bool:
    name, elements = node.detail, math.prod(node.shape)
    is_product = name in ("div", "mul")
    if sums and len(sums) == len(parents):
        if is_product and len(sums) == 2:
            node.stage = Stage.WEIGHTS
            return True  # the weighted sum came first, and is now divided by the sum of the weights
        node.is_reduced = name in _ON_SUMS or name == "rdiv"
        node.is_reduced &= all(
            not isinstance(t, Tensor) or t.numel() <= math.prod(sums[0].shape) for t in node.operands
        )
        if not node.is_reduced or (sums[0].is_wide and name != "isnan"):
            raise Unfusable("a sum over pairs is used for something other than a softmax")
    elif any(parent.is_wide for parent in sums):
        raise Unfusable("a sum over pairs is used for something other than a softmax")
    if name == "exp":
        node.stage = max(node.stage, Stage.MASS)
    elif is_product and sum(parent.stage >= Stage.MASS for parent in parents) == 2:
        node.stage = Stage.WEIGHTS
    if name == "mul":
        node.is_wide |= any(
            p.stage >= Stage.MASS and not p.is_reduced and math.prod(p.shape) < elements for p in parents
        )
    return False


def _sum(node: Node, has_exp: bool) -> bool:
    pairs = node.pairs
    if node.kind == "contract":
        if pairs.sizes.isdisjoint(node.detail.summed.values()):
            return False  # over channels
        if node.stage < Stage.MASS and math.prod(node.shape) >= pairs.total:
            return False  # over channels that happen to be as many as the nodes
        node.is_wide |= len(node.detail.inputs) > 1
    node.is_reduced = True
    if node.kind == "scatter" and node.detail[1] != "sum":
        return False
    if node.stage == Stage.MASS or (node.stage == Stage.WEIGHTS and not node.is_wide):
        return False  # a divisor, or a sum that waits for one
    if node.stage < Stage.WEIGHTS and not (pairs.is_listed and node.kind == "scatter" and has_exp):
        raise Unfusable("a sum over pairs comes before any softmax")
    return True
