"""`with recompute():` inside a compiled function.

If the compiler traces the whole statement, that claims the graph as a converted model does. A graph
break inside makes it run as Python. It then starts a tape, and what it calls is compiled for that.
"""

import inspect
from collections.abc import Callable
from typing import Any, Self, cast

import torch

from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.torch import guards, internals
from slimskip.backends.torch.compiled.callbacks import callback_for_now, set_callback
from slimskip.conversion.goals import check_goal
from slimskip.conversion.torch.compiling import Claim, begin_claim, end_claim, name_of

Options = tuple[str, float | str | None, bool]


def is_compiler_on() -> bool:
    if torch.compiler.is_dynamo_compiling():
        return True
    set_callback(callback := set_callback(None))
    return bool(callback)


class InCompiledCode:
    """Stands for what `recompute(*options)` returns elsewhere, which `make_block` makes."""

    def __init__(self, make_block: Callable[..., Any], options: Options, subject: str) -> None:
        self._make_block, self._options, self._subject = make_block, options, subject
        self._block: Any = None
        self._callback = None

    @property
    def plan(self) -> Summary | None:
        """None if the statement was traced, since its graph is planned only afterwards."""
        return None if self._block is None else cast(Summary | None, self._block.plan)

    def _claims(self) -> bool:
        is_lean = self._options[0] != "plain"
        return is_lean and torch.is_grad_enabled() and not internals.under_export()

    def _name(self) -> str:
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        mode, max_bytes, bitwise = self._options
        if isinstance(max_bytes, (int, float)):  # the compiler makes a symbol of one that changes
            max_bytes = guard_scalar(max_bytes)
        return _name_of((mode, max_bytes, bitwise), self._subject)

    def __enter__(self) -> Self:
        if torch.compiler.is_dynamo_compiling():
            if self._claims() and not begin_claim(self._name()):
                guards.uncompiled(is_compiler_on)()  # only to break the graph
            return self
        self._callback = set_callback(None)
        try:
            caller = inspect.currentframe().f_back  # type: ignore[union-attr]
            self._block = self._make_block(check_goal(*self._options), caller)
            self._block.__enter__()
        finally:
            set_callback(callback_for_now(self._callback))
        return self

    def __exit__(self, *error: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            if self._claims():
                end_claim()
            return
        set_callback(None)
        try:
            self._block.__exit__(*error)
        finally:
            set_callback(self._callback)


def _name_of(options: Options, subject: str) -> str:
    return name_of(Claim(check_goal(*options), subject, "model"))


internals.run_while_compiling(_name_of)
for _function in (is_compiler_on, InCompiledCode.__enter__, InCompiledCode.__exit__):
    internals.skip_own_frame(_function)
