"""The backends, and the one rule that picks among them."""

from fastgat.backends.selection import (
    SELECTION_RULE,
    available_backends,
    backend_status,
    default_backend,
    use_backend,
)

__all__ = ["SELECTION_RULE", "available_backends", "backend_status", "default_backend", "use_backend"]
