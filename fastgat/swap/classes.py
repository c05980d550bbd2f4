"""The class that an accelerated module is given.

Changing `__class__` reaches every reference to the module, also those in plain lists, and leaves its
parameters and hooks where they are.
"""

import copyreg
import functools
from typing import Any

from torch import nn

from fastgat.compat.drop_in import disguised
from fastgat.compat.tally import TALLY, Tally
from fastgat.swap.calls import call
from fastgat.swap.stored import migrate

_ORIGINAL = "_fastgat_original"


def original_class(layer: Any) -> type:
    kind = type(layer)
    return kind.__dict__.get(_ORIGINAL, kind)


@functools.cache
def _fused_class(original: Any) -> type:
    run = call  # `disguised` takes this module's globals away

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return run(self, original.forward, args, kwargs)

    def reduce(self: nn.Module, protocol: int) -> Any:
        # This class has no name to be imported by, so a pickle names the original.
        make, arguments, *state = original.__reduce_ex__(self, max(protocol, 2))
        if make is copyreg.__newobj__:  # type: ignore[attr-defined]
            return _new, (original, *arguments[1:]), *state
        return make, tuple(original if argument is type(self) else argument for argument in arguments), *state

    def set_state(self: nn.Module, state: Any) -> None:
        # PyG generates code for a layer's class here, and the subclass is to inherit it.
        kind, self.__class__ = type(self), original
        original.__setstate__(self, state)
        self.__class__ = kind
        migrate(self)

    namespace = {
        "forward": disguised(forward, original.forward),
        "__reduce_ex__": reduce,
        _ORIGINAL: original,
    }
    # `torch.fx` keeps a layer whole only if its home is torch. Else it would fix a dropout's mode for good.
    home = original.__module__ if original.__module__.startswith("torch.nn.") else __name__
    namespace |= {"__setstate__": set_state, "__module__": home, "__doc__": original.__doc__}
    return type(original)(original.__name__, (original,), namespace)


def _new(original: type, *arguments: Any) -> Any:
    """Named in pickles."""
    fused: Any = _fused_class(original)
    return fused.__new__(fused, *arguments)


def install(layer: nn.Module, tally: Tally) -> None:
    layer.__class__ = _fused_class(original_class(layer))
    vars(layer)[TALLY] = tally


def uninstall(layer: nn.Module) -> None:
    if original_class(layer) is not type(layer):
        layer.__class__ = original_class(layer)
    vars(layer).pop(TALLY, None)
