"""What differs between the versions of PyG. Importing this refuses those that are too old."""

import re
from typing import Any

import torch_geometric

VERSION = tuple(int(number) for number in re.findall(r"\d+", torch_geometric.__version__)[:2])
if VERSION < (2, 5):
    raise ImportError(
        f"fastgat's PyG layers need torch_geometric 2.5 or later, but {torch_geometric.__version__} is "
        "installed: pip install --upgrade torch_geometric"
    )


def wants_attention(flag: Any) -> bool:
    """How the GAT layers read `return_attention_weights`. Before 2.8, False returns the weights too."""
    return bool(flag) if VERSION >= (2, 8) else isinstance(flag, bool)
