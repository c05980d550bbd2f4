"""How labels pass backwards through views and broadcasting."""

from collections.abc import Sequence

from fastgat.program.ir import Axes, Label, Size, flat
from fastgat.program.sizes import quotient, same
from fastgat.program.trace import RESHAPES, Value


class Opaque(Exception):
    """A traced operation cannot be read as a term."""


class Split(Exception):
    """A view has split a label, so what was read with it must be read again."""


def new_axis(size: Size) -> tuple[Label, ...]:
    return () if size == 1 else (Label(size),)


def broadcast(axes: Axes, shape: Sequence[Size]) -> Axes:
    """The axes of an operand of that shape, in a result that has `axes`."""
    own = axes[len(axes) - len(shape) :]
    return tuple(() if size == 1 else group for group, size in zip(own, shape, strict=True))


def regrouped(labels: Sequence[Label], shape: Sequence[Size]) -> Axes:
    """The same labels in the same order, as the axes of another shape."""
    pending, axes = list(labels), []
    for size in shape:
        group = []
        while size != 1:
            if not pending:
                raise Opaque(shape)
            label = pending.pop(0)
            if (rest := 1 if same(size, label.size) else quotient(size, label.size)) is None:
                if (inner := quotient(label.size, size)) is None:
                    raise Opaque(shape)
                label.parts = Label(size), Label(inner)
                raise Split
            group.append(label)
            size = rest
        axes.append(tuple(group))
    if pending:
        raise Opaque(shape)
    return tuple(axes)


def through_view(value: Value, axes: Axes) -> Axes:
    """The axes of the tensor that `value` rearranges."""
    name, (source, *args) = value.name, value.args
    if name in RESHAPES or name == "detach":
        if source.dtype != value.dtype:
            raise Opaque(value)
        return axes if source.shape == value.shape else regrouped(flat(axes), source.shape)
    if name == "expand":
        return broadcast(axes, source.shape)
    if name == "repeat":
        first = len(axes) - len(source.shape)
        triples = zip(axes[first:], args[0][first:], value.shape[first:], source.shape, strict=True)
        return tuple(regrouped(group, [quotient(size, own), own])[1] for group, _, size, own in triples)
    if name == "permute":
        return tuple(axes[[dim % len(axes) for dim in args[0]].index(k)] for k in range(len(axes)))
    swapped, (first, second) = list(axes), args or (0, -1)
    if swapped:
        swapped[first], swapped[second] = swapped[second], swapped[first]
    return tuple(swapped)
