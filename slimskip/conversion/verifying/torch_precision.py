"""How finely torch really computes in float32, given its flags, the device and the ops that run.

A flag only permits a shortcut such as TF32. cuDNN's two are on by default, and mean nothing to a
model that has no convolution or recurrent layer, or on a card that lacks TF32.
"""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from slimskip.backends.torch import internals
from slimskip.conversion.verifying.trials import card_takes_tf32

_SHORTCUTS = {"tf32": 2.0**-10, "bf16": 2.0**-7}  # what may stand in for float32, by its spacing
_CONVOLUTION, _RECURRENT = re.compile("aten::.*convolution"), re.compile("aten::.*(rnn|lstm|gru)")
_PROBE_ERROR = 1e-5  # float32 stays well below it, and TF32 well above

_backends: Any = torch.backends


class TorchPrecision:
    """For a model whose tensors are on `devices`."""

    def __init__(self, devices: Collection[torch.device]) -> None:
        self._kinds = {"cpu", *(each.type for each in devices if each.type != "meta")}
        cards = (torch.cuda.get_device_capability(x) for x in devices if x.type == "cuda")
        self._has_tf32 = any(map(card_takes_tf32, cards))
        self._on_cpu = not devices or torch.device("cpu") in devices
        self._ops: set[str] | None = None

    @contextlib.contextmanager
    def noting_ops(self) -> Iterator[None]:
        """Learn from the first step which ops the model runs. A profiler changes none of them."""
        if self._ops is not None or not self._has_tf32 or internals.is_profiling():
            yield
            return
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints three lines a run
        profiler: Any = torch.autograd.profiler.profile(use_kineto=True)
        with profiler:
            yield
        self._ops = {event.name() for event in profiler.kineto_results.events()}

    def spacing_of_float32(self) -> float:
        """Of the coarsest floats that autocast or a shortcut puts in its place."""
        casting = filter(torch.is_autocast_enabled, self._kinds)
        dtypes = [torch.float32, *map(torch.get_autocast_dtype, casting)]
        shortcuts = (_SHORTCUTS.get(each.fp32_precision, 0) for each in self._flags_in_force())
        return max([*(torch.finfo(dtype).eps for dtype in dtypes), *shortcuts])

    def _flags_in_force(self) -> Iterator[Any]:
        if self._has_tf32:
            yield _backends.cuda.matmul  # products also hide inside other ops and compiled kernels
            cudnn = _backends.cudnn
            for flag, kind in ((cudnn.conv, _CONVOLUTION), (cudnn.rnn, _RECURRENT)):
                if cudnn.enabled and (self._ops is None or any(map(kind.match, self._ops))):
                    yield flag
        onednn = _backends.mkldnn
        for flag, op in ((onednn.conv, functional.conv2d), (onednn.matmul, torch.matmul)):
            if self._on_cpu and flag.fp32_precision in _SHORTCUTS and _cpu_cuts_short(op):
                yield flag

    @contextlib.contextmanager
    def in_full(self) -> Iterator[None]:
        cudnn, onednn = _backends.cudnn, _backends.mkldnn
        leaves = [cudnn.conv, cudnn.rnn, _backends.cuda.matmul, onednn.conv, onednn.matmul]
        with contextlib.ExitStack() as stack:
            for kind in filter(torch.is_autocast_enabled, self._kinds):
                stack.enter_context(torch.autocast(kind, enabled=False))
            # A flag that was never set shows its parent's value, and cannot be unset again.
            # So the parents come first, and only what still differs is written to.
            if any(each.fp32_precision in _SHORTCUTS for each in self._flags_in_force()):
                for flag in (_backends, cudnn, *leaves):
                    if flag is _backends or flag.fp32_precision in _SHORTCUTS:
                        stack.callback(setattr, flag, "fp32_precision", flag.fp32_precision)
                        flag.fp32_precision = "ieee"
            yield


def _cpu_cuts_short(op: Callable[[Tensor, Tensor], Tensor]) -> bool:
    """Whether this CPU really multiplies in lower precision. Most ignore the flag."""
    own = torch.Generator().manual_seed(0)
    x = torch.randn(2, 32, 32, 32, generator=own, dtype=torch.float32, device="cpu")
    with torch.autocast("cpu", enabled=False):
        found, exact = op(x, x), op(x.double(), x.double())
    return bool((found - exact).norm() > _PROBE_ERROR * exact.norm())
