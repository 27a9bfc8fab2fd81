"""Turning a recorded op into a function that runs it on a slab."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.algorithms.slabs.program import NodePart
from slimskip.backends.structures import flatten, map_leaves, rebuild
from slimskip.backends.torch import internals
from slimskip.backends.torch.layouts import dense_in, order_in
from slimskip.backends.torch.ops import reach
from slimskip.backends.torch.ops.operation import Operation, Traced

Run = Callable[[list[Tensor], NodePart], Tensor]

_RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")


def blank_like(tensor: Traced, dtype: torch.dtype | None = None) -> Tensor:
    """An empty tensor with the same order in memory, which decides who gets which draw."""
    return torch.empty_like(tensor.on_meta(), dtype=dtype, device=tensor.device)


def run_of(op: Operation, number: int) -> Run:
    """For result `number`. It takes the op's tensors in order, and changes none of them."""
    func, name, given, first = op.func, op.name, dict(op.given), op.first
    if name in _RESHAPES and "dtype" not in given:
        return lambda inputs, part: inputs[0].reshape(part.shape)
    if name == "expand":
        return lambda inputs, part: inputs[0].expand(part.shape)
    if name in ("clone", "alias", "lift_fresh"):
        return lambda inputs, _: inputs[0]
    if name == "slice":
        return _slice(op.arguments)
    key, dtype, is_blank = next(iter(given), ""), op.results[number].dtype, op.reads_only_layout
    twin = _twin_of(op) if op.written else None
    copies = (op.written and not twin) or (op.is_random and isinstance(first, Traced))
    if is_blank:
        del given[key]
    leaves, keeps_layouts = flatten(given), not op.takes_any_layout
    holes = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Traced)]
    resizes = name.lstrip("_").startswith("upsample") and given.get("output_size") is not None

    def run(inputs: list[Tensor], part: NodePart) -> Tensor:
        filled = leaves.copy()
        for at, tensor in zip(holes, inputs, strict=True):
            filled[at] = _laid_out_as(leaves[at], tensor) if keeps_layouts else tensor
        named = rebuild(given, iter(filled))
        if name.startswith("new_"):
            named[key] = torch.empty(0, dtype=first.dtype, device=first.device)
        elif is_blank:
            named[key] = blank_like(first)
        elif copies:
            is_all = named[key].shape == first.shape
            room = blank_like(first) if is_all else torch.empty_like(named[key])
            named[key] = room.copy_(named[key])
        if resizes:
            named["output_size"] = part.shape[2:]
        result = (twin or func)(**named)
        return (result if type(result) is Tensor else flatten(result)[number]).to(dtype)

    return run


def _laid_out_as(traced: Traced, tensor: Tensor) -> Tensor:
    """For a tensor or a slab of it. A pending conjugation is applied too."""
    if traced.is_contiguous:
        tensor = tensor.contiguous()
    elif traced.strides and tensor.stride() != traced.strides:
        unexpanded = tuple(slice(None if stride else 1) for stride in traced.strides)
        tensor = dense_in(order_in(traced), tensor[unexpanded]).expand(tensor.shape)
    return tensor.resolve_conj().resolve_neg()


def _twin_of(op: Operation) -> Any:
    """The same op out of place, which spares a copy. None unless its gradient is the same too."""
    if op.rule is reach.elementwise and op.name != "copy_":  # `copy` has no gradient
        with contextlib.suppress(AttributeError, RuntimeError):
            overloads = getattr(torch.ops.aten, op.name.removesuffix("_"))
            twin = getattr(overloads, internals.schema(op.func).overload_name or "default")
            blanks = map_leaves(lambda x: x.on_meta() if isinstance(x, Traced) else x, op.given)
            if twin(**blanks).dtype != torch.bool:
                return twin
    return None


def _slice(arguments: dict[str, Any]) -> Run:
    dim = arguments["dim"] % arguments["self"].ndim
    wanted = slice(arguments["start"], arguments["end"], arguments["step"])
    start, _, step = wanted.indices(arguments["self"].shape[dim])

    def run(inputs: list[Tensor], part: NodePart) -> Tensor:
        stop = start + part.shape[dim] * step
        return inputs[0][(slice(None),) * dim + (slice(start, stop, step),)]

    return run
