"""Opening models that were accelerated and pickled when each layer held the plan of a proof.

The plan is read into nothing, and the layer is then accelerated as any other is.
"""

import sys
import types
from typing import Any

from torch import nn

from fastgat.compat.tally import TALLY, Tally
from fastgat.swap.hints import hints_of

_PLAN = "_fastgat_plan"
_CLASSES = {
    "plan": "Plan Entry Rule Kind",
    "recipe": "Recipe Projection Scoring Ending Rates",
    "watch": "Watch",
}


class _Discarded:
    def __new__(cls, *_: Any) -> "_Discarded":
        return super().__new__(cls)


for _name, _classes in _CLASSES.items():
    _module = sys.modules[f"{__package__}.{_name}"] = types.ModuleType(f"{__package__}.{_name}")
    vars(_module).update(dict.fromkeys(_classes.split(), _Discarded))


def migrate(layer: nn.Module) -> None:
    if vars(layer).pop(_PLAN, None) is not None:
        vars(layer)[TALLY] = Tally(False, True, hints_of(layer).tests_for_nan)
