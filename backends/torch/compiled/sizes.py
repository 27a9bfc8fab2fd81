"""The sizes of a compiled graph's tensors, which may be formulas of its inputs' sizes."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from slimskip.backends.torch import internals

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def is_symbol(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), SYMBOLS)


def is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


def depends_on_data(node: fx.Node) -> bool:
    """Whether it is, or has as a size, a number that only the data can tell."""
    for value in internals.tree_leaves(node.meta.get("val")):
        numbers = value.shape if isinstance(value, Tensor) else [value]
        if any(isinstance(each, SYMBOLS) and each.node.hint is None for each in numbers):
            return True
    return False


class Sizes:
    """Those of one call, or without arguments those of the call that was traced.

    A size that depends on the data counts as 1.
    """

    def __init__(self, inputs: Sequence[fx.Node] = (), arguments: Sequence[Any] = ()) -> None:
        given = zip((each.meta.get("val") for each in inputs), arguments, strict=True)
        self._given = {x.node.expr: number for x, number in given if isinstance(x, torch.SymInt)}
        self._numbers: dict[Any, Any] = {}
        self._examples: dict[Any, Tensor] = {}

    def number(self, size: Any) -> Any:
        if not isinstance(size, SYMBOLS):
            return size
        formula = size.node.expr
        if formula not in self._numbers:
            value = formula.subs(self._given) if self._given else formula
            hint = 1 if size.node.hint is None else size.node.hint
            self._numbers[formula] = int(value) if value.is_Integer else hint
        return self._numbers[formula]

    def bytes_of(self, value: Any) -> int:
        if not isinstance(value, Tensor):
            return 0
        count = value.itemsize
        for size in value.shape:
            count *= self.number(size)
        return count

    def example(self, value: Any) -> Any:
        """`value` with numbers in place of its formulas. A tensor is a fake one."""
        if isinstance(value, tuple | list):
            return [self.example(each) for each in value]
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            return self.number(value)
        layout = tuple(map(self.number, value.shape)), tuple(map(self.number, value.stride()))
        key = layout, value.dtype, value.device
        if key not in self._examples:
            with getattr(value, "fake_mode", contextlib.nullcontext()):
                example = torch.empty_strided(*layout, dtype=value.dtype, device=value.device)
            self._examples[key] = example
        return self._examples[key]
