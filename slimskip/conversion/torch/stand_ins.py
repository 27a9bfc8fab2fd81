"""Modules of the original that a converted model still reaches, through a helper object.

Such an object cannot be copied safely. So while the converted model runs, each of those modules
has the attributes of its copy: its `training` flag, its hooks and its children.
"""

import contextlib
from typing import Any

from torch import nn

from slimskip.backends.interrupts import Temporary

_PAIRS = "_slimskip_stand_ins"


def remember(model: nn.Module, pairs: list[tuple[nn.Module, nn.Module]]) -> None:
    """Each pair is a module of the original and its copy in `model`."""
    if pairs:
        vars(model)[_PAIRS] = [*vars(model).get(_PAIRS, ()), *pairs]


def standing_in(model: nn.Module) -> contextlib.AbstractContextManager[object]:
    pairs = vars(model).get(_PAIRS)
    return _StandingIn(pairs) if pairs else contextlib.nullcontext()


class _StandingIn(Temporary):
    def __init__(self, pairs: list[tuple[nn.Module, nn.Module]]) -> None:
        self._changes = [(x, vars(x), vars(copy)) for x, copy in pairs if vars(x) is not vars(copy)]

    def begin(self) -> None:
        for original, _, borrowed in self._changes:
            _give(original, borrowed)

    def end(self, failed: bool) -> None:
        for original, own, _ in self._changes:
            _give(original, own)


def _give(module: nn.Module, attributes: dict[str, Any]) -> None:
    object.__setattr__(module, "__dict__", attributes)
