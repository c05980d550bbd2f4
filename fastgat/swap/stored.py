"""Opening models that earlier releases pickled while they were accelerated.

Those pickles name modules that are gone. What they stored there is dropped, and each module is watched anew.
"""

import sys
import types
from typing import Any

from torch import nn

from fastgat.ops.tally import TALLY, Tally
from fastgat.swap import install
from fastgat.swap.api import watch


class _Discarded:
    def __new__(cls, *_: Any) -> "_Discarded":
        return super().__new__(cls)


def _migrate(module: nn.Module) -> None:
    has_plan = vars(module).pop("_fastgat_plan", None) is not None
    tally = vars(module).pop(TALLY, Tally(is_layer=has_plan))
    watch(module, tally.is_strict, not tally.is_layer)


_NAMES: dict[str, dict[str, Any]] = {
    "swap.classes": {"_new": lambda *arguments: install.new(*arguments, then=_migrate)},
    "compat.tally": {"Tally": lambda is_strict, is_layer, *_: Tally(is_strict, is_layer)},
    "swap.plan": dict.fromkeys(("Plan", "Entry", "Rule", "Kind"), _Discarded),
    "swap.recipe": dict.fromkeys(("Recipe", "Projection", "Scoring", "Ending", "Rates"), _Discarded),
    "swap.watch": {"Watch": _Discarded},
}
for _name, _members in _NAMES.items():
    _module = sys.modules[f"fastgat.{_name}"] = types.ModuleType(f"fastgat.{_name}")
    vars(_module).update(_members)
