"""The four axes of every block in the sparse kernels: HEAD, ROW, EDGE and COLUMN.

A row's edges should stay in one thread's registers, where their sums need no shuffle. Triton hands a warp's
threads to the contiguous axis first, which is COLUMN, and then to the others: from the left in Triton 3.6,
and from the right since 3.7. EDGE is put where it is served last. Only the speed depends on that.
"""

import triton
import triton.language as tl

from fastgat.backends.triton.arguments import Shape
from fastgat.backends.triton.support import triton_version

HEAD, ROW, EDGE, COLUMN = map(tl.constexpr, (0, 1, 2, 3) if triton_version() < (3, 7) else (2, 1, 0, 3))


@triton.jit
def along(size: tl.constexpr, axis: tl.constexpr) -> tl.tensor:
    """0 to size - 1 along one axis, in a block whose other axes have size 1."""
    index = tl.arange(0, size)
    if axis == 0:
        return index[:, None, None, None]
    elif axis == 1:
        return index[None, :, None, None]
    elif axis == 2:
        return index[None, None, :, None]
    else:
        return index[None, None, None, :]


@triton.jit
def full(
    number: tl.constexpr, edges: tl.constexpr, columns: tl.constexpr, dtype: tl.constexpr, shape: Shape
) -> tl.tensor:
    """A block of one number, with so many edges and columns for each of a program's heads and rows."""
    if EDGE == 0:
        return tl.full((edges, shape.rows, shape.head_block, columns), number, dtype)
    else:
        return tl.full((shape.head_block, shape.rows, edges, columns), number, dtype)


@triton.jit
def over_edges(block: tl.tensor) -> tl.tensor:
    return tl.sum(block, EDGE, keep_dims=True)


@triton.jit
def over_columns(block: tl.tensor) -> tl.tensor:
    return tl.sum(block, COLUMN, keep_dims=True)
