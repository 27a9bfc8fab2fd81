"""Following a head on fake tensors, unseen by any tape, and with no trace left in a cache."""

import inspect
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from slimskip.backends.algorithms.loss.row_check import (
    Followed,
    Obstacle,
    Shape,
    is_trusted,
    spans_rows,
)
from slimskip.backends.algorithms.tracing.trace import TraceStep
from slimskip.backends.interrupts import InterruptDeferred, Undoing
from slimskip.backends.layers_seen import LayersSeen
from slimskip.backends.torch import internals
from slimskip.backends.torch.guards import traced
from slimskip.backends.torch.ops.operation import Operation, traced_in
from slimskip.backends.torch.ops.reach import name_of
from slimskip.backends.torch.replay.tracking import in_custom_function
from slimskip.backends.torch.tracing.constants import storage_or_self
from slimskip.backends.torch.tracing.proof import trace_of
from slimskip.backends.torch.tracing.recorder import OpRecorder, without_data


def has_values(features: Tensor) -> bool:
    """Without values there is no number to get wrong."""
    return not (traced() or features.is_meta or internals.is_fake(features))


def follow_head(like: Tensor, call: Callable[[Any], Any], shape: Shape, axis: int) -> Followed:
    # Under `parametrize.cached()` the real call would be given a fake weight.
    depth, parametrize = internals.parametrize_cache_depth, nn.utils.parametrize
    layers, stand_ins = LayersSeen(), _StandIns(shape)
    with (
        InterruptDeferred(),
        Undoing(partial(depth.set, parametrize, depth(parametrize))),
        internals.without_dispatch_modes(),
        layers.watching(),
        without_data(),
        # Otherwise a scripted head's ops differ from call to call.
        torch.jit.optimized_execution(False),  # type: ignore[attr-defined]
    ):
        depth.set(parametrize, 0)
        recorder = OpRecorder(lambda: layers.current)
        blank = torch.empty(shape, dtype=like.dtype, device="meta")
        features = recorder.new_input(blank.requires_grad_(like.requires_grad), like.device)
        with recorder.recording(), stand_ins, _OwnGradients() as gradients:
            outputs = call(features)
        if gradients.has_found_one():
            stand_ins.obstacle = Obstacle.OWN_GRADIENT
        run = recorder.finish([outputs])
    obstacle = Obstacle.WRITES if any(map(_changes_state, run.operations)) else stand_ins.obstacle
    # A trace knows a weight only by its shape, and the head might choose one by the rows' number.
    read = traced_in([op.given for op in run.operations if op.name != "lift_fresh"])
    weights = [id(storage_or_self(each.real)) for each in read if each.real is not None]
    (trace := trace_of(run, [axis])).steps.append(TraceStep("the weights", weights, ()))
    return Followed(trace, obstacle, stand_ins.reads_values)


def _changes_state(op: Operation) -> bool:
    """bitsandbytes assigns a weight its own data in every call, which changes nothing."""
    is_idle = op.name == "copy_" and len({(x.memory, x.layout) for x in traced_in(op.given)}) == 1
    return not is_idle and any(each.memory.is_given for each in op.written)


class _StandIns(internals.dispatch_mode.get()):  # type: ignore[misc]
    """Replaces ops that no trace can follow with others that read the same rows.

    Noise becomes a constant, and picking rows by a mask picks them all.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self._shape = shape
        self.obstacle: Obstacle | None = None
        self.reads_values = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if any(map(internals.has_own_ops, types)):
            return NotImplemented  # a quantised weight turns it into ops on plain tensors
        if name in ("dropout", "dropout_") and args[1] and args[2]:
            return self._drawn(args[0].mul_(args[1]) if name == "dropout_" else args[0] * args[1])
        if name in ("rand", "randn", "rand_like", "randn_like"):
            make: Any = torch.zeros_like if name.endswith("like") else torch.zeros
            return self._drawn(make(args[0], **{x: kwargs.get(x) for x in ("dtype", "device")}))
        if name in ("index", "index_put_") and self._picks_rows(*args[:2]):
            return _on_all_rows(args[0], args[1][0], *args[2:3])
        result = func(*args, **kwargs)
        self.reads_values |= isinstance(result, bool | int | float)
        return result

    def _drawn(self, noise: Tensor) -> Tensor:
        if not spans_rows(noise.shape, self._shape):
            self.obstacle = Obstacle.SHARES_DRAWS
        return noise

    def _picks_rows(self, tensor: Tensor, indices: list[Tensor | None]) -> bool:
        mask = indices[0] if len(indices) == 1 else None
        is_mask = mask is not None and mask.dtype == torch.bool
        return is_mask and mask is not None and spans_rows([mask.numel()], self._shape)


class _OwnGradients(TorchFunctionMode):
    """Looks for hooks on tensors, and for custom autograd functions that are not a library's.

    The trace has no graph, so each new node of autograd is that of such a function.
    """

    def __init__(self) -> None:
        super().__init__()
        self._first_node, self._has_hook = internals.next_node_number(), False
        self._trusted: set[object] = set()

    def has_found_one(self) -> bool:
        nodes = internals.next_node_number() - self._first_node
        return torch.is_grad_enabled() and (self._has_hook or nodes > len(self._trusted))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if in_custom_function():
            self._note_function()
        if func is Tensor.register_hook and internals.is_fake(args[0]):
            self._has_hook = True
            return None
        # Code may ask this before it adds a hook.
        if func == Tensor.requires_grad.__get__ and internals.is_fake(args[0]):  # type: ignore[attr-defined]
            return torch.is_grad_enabled() and args[0].is_floating_point()
        return func(*args, **(kwargs or {}))

    def _note_function(self) -> None:
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            names = frame.f_locals if frame.f_code.co_name == "forward" else {}
            if isinstance(context := names.get("ctx"), BackwardCFunction):
                given = names.get("forward_fn")  # Keras's function is handed the user's
                if is_trusted(given.__module__ if given else frame.f_globals["__name__"]):
                    self._trusted.add(context)
                return


def _on_all_rows(tensor: Tensor, mask: Tensor, new: Tensor | None = None) -> Tensor:
    """`tensor[mask]`, or `tensor[mask] = new`. The result still depends on the mask."""
    row = tensor.shape[mask.ndim :]
    mask = mask.reshape(*mask.shape, *[1] * len(row))
    if new is None:
        return torch.where(mask, tensor, tensor).reshape(-1, *row)
    new = new.reshape(tensor.shape) if new.numel() == tensor.numel() else new
    return tensor.copy_(torch.where(mask, new, tensor))
