"""Any layers, connected densely or as a chain, with their outputs in one buffer."""

from collections.abc import Iterable

from torch import Tensor, fx, nn

from slimskip.backends.algorithms.skips import Concatenation, run_concat
from slimskip.backends.algorithms.step_checks import as_integer
from slimskip.backends.protocols.skips import SkipOps
from slimskip.backends.torch.skips.ops import run_pass
from slimskip.layers.checks import Mode, check_choice, check_flag, check_mode
from slimskip.layers.skip_options import CONNECTS, Connect, check_layers
from slimskip.layers.torch.user_layers import describe, guess_width


class SkipConcat(nn.Module):
    """The concatenation of the input and of every layer's output.

    Backward needs the result, so do not change it in place.

    Args:
        layers: modules that take one tensor and return one.
        connect: "dense" gives each layer everything so far; "chain" gives it the last output.
        keep_input: whether the input is part of the result.
        new_first: whether new features go before the old ones, in the result and in what the
            layers read.
        axis: the axis to concatenate along.
        mode: "lean" keeps only the result. "fast" recomputes only the work on concatenated
            features. "plain" uses ordinary ops.
    """

    def __init__(
        self,
        layers: Iterable[nn.Module],
        *,
        connect: Connect = "dense",
        keep_input: bool = True,
        new_first: bool = False,
        axis: int = 1,
        mode: Mode = "lean",
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(check_layers("layers", layers, nn.Module, optional=False))
        self.connect = check_choice("connect", connect, CONNECTS)
        self.keep_input = check_flag("keep_input", keep_input)
        self.new_first = check_flag("new_first", new_first)
        self.axis = as_integer("axis", axis)
        self.mode = check_mode(mode)
        self._widths = [guess_width(layer) for layer in (*[None] * keep_input, *self.layers)]

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor | fx.Proxy):
            raise TypeError(f"SkipConcat takes one tensor. Received: {type(x).__name__}")
        options = Concatenation(self.connect == "dense", self.keep_input, self.new_first, self.axis)

        def forward(ops: SkipOps, mode: str) -> Tensor:
            described = [describe(layer, mode) for layer in self.layers]
            return run_concat(ops, mode, options, described, self._widths, x)  # type: ignore[no-any-return]

        return run_pass(forward, check_mode(self.mode))

    def extra_repr(self) -> str:
        return (
            f"connect={self.connect!r}, keep_input={self.keep_input}, new_first={self.new_first}, "
            f"axis={self.axis}, mode={self.mode!r}"
        )
