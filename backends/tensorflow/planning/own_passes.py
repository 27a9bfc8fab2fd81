"""Loops with a backward pass of their own. A plan counts each as one op, of a stated size."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from slimskip.backends.protocols.types import Tensor
from slimskip.backends.tensorflow.values import is_numeric

_MARK = "_slimskip_own_pass"  # an attribute of an op, so that it goes with its graph

ShapeOf = Callable[[Tensor], Sequence[int]]  # which guesses the sizes that a trace leaves open


class Footprint(NamedTuple):
    """In bytes, besides the pass's inputs, its results and their gradients."""

    held: int  # from forward to backward
    scratch: int
    backward_scratch: int
    spared: int  # what plain code would keep
    kinds: Collection[str]  # of its ops, some of which take scratch of a fixed size
    repeats: int = 1  # how many times backward does the forward pass's work again


class Declaration(NamedTuple):
    """In a graph, the op of a pass's custom gradient stands for the `inner` ops."""

    inner: Collection[Any]
    results: int  # how many; the op hands on those, and then the pass's arguments
    footprint: Callable[[ShapeOf], Footprint]


def declare(op: Any, declaration: Declaration) -> None:
    setattr(op, _MARK, declaration)


def declaration_of(op: Any) -> Declaration | None:
    return getattr(op, _MARK, None)


def without_inner_ops(ops: Sequence[Any]) -> list[Any]:
    inner = {each for found in map(declaration_of, ops) if found for each in found.inner}
    return [op for op in ops if op not in inner]


def bytes_of(tensors: Iterable[Tensor], shape_of: ShapeOf = lambda x: x.shape) -> int:
    return sum(math.prod(shape_of(x)) * x.dtype.size for x in tensors if is_numeric(x.dtype))
