"""torch as the backend of Keras."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.interface import Backend, Planning
from slimskip.backends.protocols.skips import SkipPass
from slimskip.backends.torch import guards, internals, memory
from slimskip.backends.torch.decoder.ops import TorchDecoderOps, can_read_weights
from slimskip.backends.torch.decoder.step_buffer import StepBufferBase
from slimskip.backends.torch.decoder.whole_segments import TorchRecurrence
from slimskip.backends.torch.dense import bridge
from slimskip.backends.torch.loss.following import follow_head, has_values
from slimskip.backends.torch.replay.admission import between_graphs, can_plan
from slimskip.backends.torch.replay.regions import recompute
from slimskip.backends.torch.replay.watching.writes import watching_writes
from slimskip.backends.torch.rows.tape import tape_for
from slimskip.backends.torch.skips.fold_ops import float64_of
from slimskip.backends.torch.skips.ops import run_pass


# Keras finds shapes by calling a model on the meta device.
def _recompute(function: Callable[..., Any], layers: Sequence[Any], *inputs: Tensor) -> Any:
    if inputs[0].is_meta:
        return function(*inputs)
    return guards.uncompiled(recompute)(function, layers, *inputs)


def _plan(function: Callable[[], Any], planning: Planning, layer: Any) -> Any:
    if not can_plan(planning.planner.goal.mode, planning.subject, True):
        with watching_writes():
            return function()
    with tape_for(planning.planner, layer, planning.on_plan):
        return function()


def _skips(forward: SkipPass, mode: str, layers: Any, inputs: list[Tensor], dtype: str) -> Any:
    mode = "plain" if inputs[0].is_meta else mode
    return run_pass(lambda ops, mode: forward(ops, mode, inputs), mode, getattr(torch, dtype))


def _decoder(step: Any, head: Any, mode: str, length: int | None, training: bool) -> Any:
    mode = guards.usable_mode(mode, "LinearCrossEntropy" if step is None else "Decoder")
    return TorchDecoderOps(step, head, mode, length), mode != "plain" and can_read_weights(head)


BACKEND = Backend(
    "torch",
    dense=bridge,
    recompute=_recompute,
    plan=_plan,
    memory=memory,
    skips=_skips,
    decoder=_decoder,
    recurrence=TorchRecurrence(),
    step_buffer=StepBufferBase,
    follow_head=follow_head,
    has_values=has_values,
    index_dtype="int64",
    mutable_tensors=True,
    keeps_activations=True,
    trains_in_slabs=True,
    exporting=guards.exporting,
    is_hooked=lambda layer: internals.has_global_hooks() or guards.is_intercepted(layer),
    uncompiled=guards.uncompiled,
    between_graphs=between_graphs,
    own_layout=lambda kernel: kernel.movedim((-1, -2), (0, 1)),
    float64_of=lambda weight: float64_of(weight.device),
)
