"""The backend that `use_backend` has asked for, as the attribute `name` of this module.

Activation checkpointing repeats a forward during backward: on any thread, and in any block or none. So a call
in a checkpoint notes the request that held at the checkpoint's entry on torch's own record of it, which lives
just as long as the forward can be repeated. The repetition starts from that note.
"""

import contextlib
import threading
from collections.abc import Iterator

from torch.compiler import is_compiling

from fastgat._torch import enclosing_checkpoints, graph_task_id

_NOTE = "_fastgat_backend"


class _State(threading.local):
    # A thread-local and not a ContextVar, which torch.compile cannot read.
    def __init__(self) -> None:
        # The open blocks, outermost first: how many checkpoints enclose each, and its backend.
        self.blocks: tuple[tuple[int, str], ...] = ()
        self.traced: str | None = None  # the innermost block within the code that is being compiled


state = _State()


@contextlib.contextmanager
def block(name: str) -> Iterator[None]:
    if is_compiling():
        traced, state.traced = state.traced, name
        try:
            yield
        finally:
            state.traced = traced
    else:
        blocks = state.blocks
        state.blocks = (*blocks, (len(list(enclosing_checkpoints())), name))
        try:
            yield
        finally:
            state.blocks = blocks


def current() -> str | None:
    """The innermost block's backend or, in a forward that is being repeated, the one noted the first time."""
    blocks = state.blocks
    if not blocks and graph_task_id() < 0:
        return None
    innermost, name = dict(blocks), None
    checkpoints = list(enclosing_checkpoints())
    for depth, (record, is_repeating) in enumerate(reversed(checkpoints)):
        name = innermost.get(depth, name)
        if is_repeating:
            name = getattr(record, _NOTE, None)
        else:
            setattr(record, _NOTE, name)
    return blocks[-1][1] if blocks and blocks[-1][0] >= len(checkpoints) else name


def __getattr__(attribute: str) -> str | None:
    # Compiled code reads `request.name`. torch.compile does not trace into this function, but calls it again
    # before every run. So compiled code follows `use_backend` too, and notes it on the checkpoints around it.
    if attribute == "name":
        return current()
    raise AttributeError(f"module {__name__!r} has no attribute {attribute!r}")
