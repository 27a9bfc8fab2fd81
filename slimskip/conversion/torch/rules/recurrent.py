"""The rule for `nn.LSTM`, `nn.GRU` and `nn.RNN`.

The module's own `forward` runs, with its checks and whatever a subclass adds. Only its one call of
torch's fused function is replaced, by a scan for each layer and direction.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from slimskip.backends.interrupts import Undoing
from slimskip.backends.protocols.decoder import Named
from slimskip.backends.torch import guards
from slimskip.backends.torch.decoder import whole_segments
from slimskip.conversion.findings import Path
from slimskip.conversion.policy import why_not_in_segments
from slimskip.conversion.torch.rules.rule import Rule, run_original
from slimskip.layers.checks import Mode

_FUSED = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_LARGE_WEIGHTS = "its activations are too small beside its weights for segments to lower the peak"

State = list[Tensor]  # the hidden state, and an LSTM's cell state

_latest_reasons = weakref.WeakKeyDictionary[nn.Module, str | None]()


class RecurrentRule(Rule):
    kind = "recurrent layer"
    runs_own_forward = True
    runs_all_children = False

    def run(self, module: Any, mode: Mode, /, *args: Any, **kwargs: Any) -> Any:
        # `torch.compile` leaves these modules to eager mode anyway.
        return guards.uncompiled(_run)(module, *args, **kwargs)

    def explain(self, module: Any, mode: Mode) -> tuple[Path, str]:
        reason = _obstacle(module, list(module.parameters()), None) or _latest_reasons.get(module)
        return ("planned", reason) if reason else ("segmented", "")


def _run(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    segmenting = _InSegments(module)
    with Undoing(segmenting.switch_off), segmenting:
        return run_original(module, *args, **kwargs)


def _obstacle(module: Any, tensors: Sequence[Tensor], steps: int | None) -> str | None:
    if obstacle := whole_segments.obstacle(tensors):
        return obstacle
    is_fused = any(not x.is_cpu and (torch.backends.cudnn.enabled or x.is_mps) for x in tensors)
    if is_fused and module.training and module.dropout and module.num_layers > 1:
        return "cuDNN draws its dropout in a way that no other code can"
    return why_not_in_segments(module._slimskip_goal, steps, has_cudnn=is_fused)


class _InSegments(TorchFunctionMode):
    def __init__(self, module: Any) -> None:
        super().__init__()
        self._module = module

    def switch_off(self) -> None:
        """An interrupt may leave it on torch's stack, where it must reach no other module."""
        self._module = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _FUSED or kwargs or self._module is None:
            return func(*args, **kwargs or {})
        is_packed = not isinstance(args[3], bool)
        if is_packed:
            x, batch_sizes, state, weights, has_bias, *options = args
            batch_first = False
        else:
            x, state, weights, has_bias, *options, batch_first = args
        state = list(state) if func is torch.lstm else [state]
        tensors = [x, *state, *weights]
        if not x.numel() or not whole_segments.will_differentiate(tensors):
            return func(*args)
        steps = len(batch_sizes) if is_packed else x.shape[batch_first]
        reason = _obstacle(self._module, tensors, steps)
        # A plan sees the other kinds step by step, which is slower than even a single segment.
        if not reason and func is torch.lstm:
            length = whole_segments.segment_length(steps, weights, state, [x])
            reason = _LARGE_WEIGHTS if 2 * length > steps else None
        _latest_reasons[self._module] = reason
        if reason:
            return func(*args)
        layer = _Packed(func, has_bias, batch_sizes) if is_packed else _Layer(func, has_bias)
        x, state = _stack(layer, x.transpose(0, 1) if batch_first else x, state, weights, *options)
        return x.transpose(0, 1) if batch_first else x, *state


def _stack(
    layer: "_Layer",
    x: Tensor,
    state: State,
    weights: Sequence[Tensor],
    depth: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
) -> tuple[Tensor, State]:
    """What torch's function does with its layers and directions."""
    directions, finals = 1 + bidirectional, list[State]()
    count = len(weights) // (depth * directions)
    for level in range(depth):
        if level and dropout and training:
            x = torch.dropout(x, dropout, True)
        outputs = []
        for at in range(level * directions, (level + 1) * directions):
            turn = layer.reversed if at % directions else lambda x: x
            first = [each[at : at + 1] for each in state]
            y, last = layer.scan(turn(x), first, list(weights[at * count : (at + 1) * count]))
            outputs.append(turn(y))
            finals.append(last)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return x, [torch.cat(each) for each in zip(*finals, strict=True)]


class _Layer:
    """One layer in one direction, over [steps, batch, width]."""

    def __init__(self, fused: Any, has_bias: bool) -> None:
        self._fused, self._has_bias = fused, has_bias

    def reversed(self, x: Tensor) -> Tensor:
        return x.flip(0)

    def scan(self, x: Tensor, state: State, weights: list[Tensor]) -> tuple[Tensor, State]:
        columns = {"tokens": x.transpose(0, 1)}
        state, outputs = whole_segments.scan(self._advance, state, (weights, None), columns)
        return outputs["features"].transpose(0, 1), state

    def _advance(self, state: State, context: Any, columns: Named) -> tuple[State, Named]:
        x = columns["tokens"].transpose(0, 1)
        y, *state = self._fused(x, *self._arguments(state, context[0]), False)
        return state, {"features": y.transpose(0, 1)}

    def _arguments(self, state: State, weights: list[Tensor]) -> tuple[Any, ...]:
        """A single layer has no dropout, so its `train` only has cuDNN prepare for backward."""
        given = state if self._fused is torch.lstm else state[0]
        return given, weights, self._has_bias, 1, 0.0, torch.is_grad_enabled(), False


class _Packed(_Layer):
    """The same over a packed sequence: each step has a row for each sequence that is still on."""

    def __init__(self, fused: Any, has_bias: bool, batch_sizes: Tensor) -> None:
        super().__init__(fused, has_bias)
        self._sizes, self._starts = batch_sizes, batch_sizes.cumsum(0) - batch_sizes

    @functools.cached_property
    def _mirror(self) -> Tensor:
        """For each row, that of the same sequence which is as far from its other end."""
        steps = torch.repeat_interleave(self._sizes)
        sequences = torch.arange(len(steps), device="cpu") - self._starts[steps]
        return self._starts[torch.bincount(sequences)[sequences] - 1 - steps] + sequences

    def reversed(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._mirror.to(x.device))

    def scan(self, x: Tensor, state: State, weights: list[Tensor]) -> tuple[Tensor, State]:
        columns = {"tokens": self._starts[None], "sizes": self._sizes[None]}
        state, outputs = whole_segments.scan(self._advance, state, (weights, x), columns)
        return outputs["features"][0], state

    def _advance(self, state: State, context: Any, columns: Named) -> tuple[State, Named]:
        (weights, x), sizes = context, columns["sizes"][0]
        rows, running = x.narrow(0, int(columns["tokens"][0, 0]), int(sizes.sum())), int(sizes[0])
        first = [each[:, :running] for each in state]
        y, *last = self._fused(rows, sizes, *self._arguments(first, weights))
        pairs = zip(last, state, strict=True)
        return [torch.cat([new, old[:, running:]], 1) for new, old in pairs], {"features": y[None]}
