"""Turning an op that was seen on fake tensors into a function that runs it on a slab."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.algorithms.slabs.program import Node, Part, Scratch
from slimskip.backends.structures import flatten, rebuild
from slimskip.backends.torch import internals
from slimskip.backends.torch.ops import reach
from slimskip.backends.torch.tracing.following import Call
from slimskip.backends.torch.tracing.layouts import restorer

Run = Callable[[list[Tensor], Part], Tensor]

_RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
_PRODUCTS = ("linear", "matmul", "einsum")
_INDEX_BYTES = 8


def is_random(call: Call) -> bool:
    a = call.arguments
    draws = a.get("train", a.get("training", True)) and a.get("p", a.get("dropout_p", 1))
    is_seeded = torch.Tag.nondeterministic_seeded in call.func.tags or "dropout" in call.op
    return is_seeded and (bool(draws) or "dropout" not in call.op + "".join(a))


def reads_only_layout(call: Call) -> bool:
    """Whether `self` gives no more than a shape, a dtype and a device."""
    return call.op.startswith("new_") or (call.op.endswith("_like") and call.rule is None)


def takes_any_layout(call: Call) -> bool:
    """Stages skip `contiguous()`, and hold tensors in whichever layout is the fastest.

    Only the ops that have a rule are known to allow that. Another may be a kernel that reads
    memory as its caller has arranged it, like oneDNN's LSTM.
    """
    has_rule = call.rule not in (None, reach.refuse) and call.func.namespace == "aten"
    return has_rule and not (call.op == "view" and "dtype" in call.arguments)


def given_arguments(call: Call) -> dict[str, Any]:
    names = (argument.name for argument in internals.schema(call.func).arguments)
    return dict(zip(names, call.args, strict=False)) | call.kwargs


def blank_like(tensor: Tensor) -> Callable[..., Tensor]:
    """Makes empty tensors in the same order in memory, which decides who gets which draw."""
    shape, strides, own, device = tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device

    def make(dtype: torch.dtype = own) -> Tensor:
        pattern = torch.empty_strided(shape, strides, device="meta")
        return torch.empty_like(pattern, dtype=dtype, device=device)

    return make


def run_of(call: Call, number: int) -> Run:
    """For result `number`. It takes the op's tensors in order, and changes none of them."""
    func, op, given = call.func, call.op, given_arguments(call)
    if op in _RESHAPES and "dtype" not in given:
        return lambda inputs, part: inputs[0].reshape(part.shape)
    if op == "expand":
        return lambda inputs, part: inputs[0].expand(part.shape)
    if op in ("clone", "alias", "lift_fresh"):
        return lambda inputs, _: inputs[0]
    if op == "slice":
        return _slice(call.arguments)
    first, dtype = next(iter(given), ""), call.tensors[number].dtype
    is_blank, copies = reads_only_layout(call), bool(call.written)
    blank = blank_like(given[first]) if torch.is_tensor(given.get(first)) else None
    if is_blank:
        is_small, device = op.startswith("new_"), (model := given.pop(first)).device
        kind = model.dtype
        blank = (lambda: torch.empty(0, dtype=kind, device=device)) if is_small else blank
    if copies and (twin := _twin_of(call)) is not None:
        func, copies = twin, False
    copies |= is_random(call) and blank is not None and not is_blank
    leaves = flatten(given)
    holes = [at for at, leaf in enumerate(leaves) if torch.is_tensor(leaf)]
    restorers = {} if takes_any_layout(call) else {at: restorer(leaves[at]) for at in holes}
    template = rebuild(given, iter(range(len(leaves))))
    constants = [None if torch.is_tensor(leaf) else leaf for leaf in leaves]
    resizes = op.lstrip("_").startswith("upsample") and given.get("output_size") is not None

    def run(inputs: list[Tensor], part: Part) -> Tensor:
        filled = constants.copy()
        for at, tensor in zip(holes, inputs, strict=True):
            filled[at] = restorers[at](tensor) if restorers else tensor
        named = rebuild(template, iter(filled))
        if blank is not None and (is_blank or copies):
            is_all = is_blank or named[first].shape == call_shape
            room = blank() if is_all else torch.empty_like(named[first])
            named[first] = room if is_blank else room.copy_(named[first])
        if resizes:
            named["output_size"] = part.shape[2:]
        result = func(**named)
        return (result if type(result) is Tensor else flatten(result)[number]).to(dtype)

    call_shape = tuple(call.args[0].shape) if copies else None
    return run


def _twin_of(call: Call) -> Any:
    """The same op out of place, which spares a copy. None unless its gradient is the same too."""
    if call.rule is reach.elementwise and call.op != "copy_":  # `copy` has no gradient
        with contextlib.suppress(AttributeError, RuntimeError):
            overloads = getattr(torch.ops.aten, call.op.removesuffix("_"))
            twin = getattr(overloads, internals.schema(call.func).overload_name or "default")
            if twin(**given_arguments(call)).dtype != torch.bool:
                return twin
    return None


def _slice(arguments: dict[str, Any]) -> Run:
    dim = arguments["dim"] % arguments["self"].ndim
    wanted = slice(arguments["start"], arguments["end"], arguments["step"])
    start, _, step = wanted.indices(arguments["self"].shape[dim])

    def run(inputs: list[Tensor], part: Part) -> Tensor:
        stop = start + part.shape[dim] * step
        return inputs[0][(slice(None),) * dim + (slice(start, stop, step),)]

    return run


def estimate(node: Node, call: Call, inputs: Sequence[Node]) -> None:
    if call.op in _PRODUCTS:
        node.work = 2 * inputs[0].shape[-1]
    if "attention" in call.op and call.args[0].ndim != 4:  # no fused kernel takes it
        query, key = inputs[:2]
        node.scratch = Scratch(1, fixed=3 * query.nbytes // query.shape[-1] * key.shape[-2])
    elif call.rule is not reach.elementwise or any(x.dtype != node.dtype for x in inputs):
        is_free = call.func.is_view or call.op == "cat"
        node.scratch = Scratch(not is_free, _INDEX_BYTES * call.op.startswith("max_pool"))
    operands = filter(torch.is_tensor, flatten(call.arguments))
    if not takes_any_layout(call) and not all(map(Tensor.is_contiguous, operands)):
        # The op may copy what was first copied into that layout.
        node.scratch = node.scratch._replace(copies=node.scratch.copies + 1)
