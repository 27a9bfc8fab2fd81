"""What the skip algorithms need from a framework, and from the layers that hold the weights."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from slimskip.backends.protocols.dense import Moments
from slimskip.backends.protocols.types import Shape, Tensor

# What passes between the primitives: a tensor, or a framework's wrapper round one. Only the
# functions given to `keep` and `recompute` compute with tensors.
Value = Any
# How a device multiplies float64 matrices. "slow" is a 32nd of its float32 speed, or less.
Float64 = Literal["fast", "slow", "missing"]


@dataclass(frozen=True)
class FoldWeights:
    """An adapter's tensors: `matrix` is [out, in] and the others are [out]."""

    matrix: Tensor
    bias: Tensor | None = None
    gamma: Tensor | None = None
    beta: Tensor | None = None
    running_mean: Tensor | None = None
    running_variance: Tensor | None = None


@dataclass(frozen=True)
class Fold:
    """An adapter that is a 1x1 convolution with, optionally, a batch norm and an average pool."""

    rank: int
    axis: int
    in_channels: int
    out_channels: int
    read: Callable[[], FoldWeights]
    norm: Any = None
    epsilon: float | None = None  # None: no norm
    # Given the batch's moments and their count. None: the norm uses its running statistics.
    update: Callable[[Moments, int | None], None] | None = None
    pool: Any = None
    pool_key: Hashable = None  # equal for pools that compute the same
    norm_follows_pool: bool = False
    dtype: str | None = None  # of the result, if the adapter fixes it
    channels_last: bool = False  # torch's memory format, if the kernel imposes it
    float64: Float64 = "fast"  # on the adapter's device


@dataclass(frozen=True)
class UserLayer:
    """A user's layer, ready to be called on one tensor."""

    original: Any
    run: Callable[[Tensor], Tensor]
    parts: Callable[[], Iterable[Any]]  # the layer and all those inside it
    may_write_input: bool = False
    fold: Fold | None = None
    # `run` in two parts: up to the first costly op, and the rest.
    halves: tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]] | None = None


class Collector(Protocol):
    """A concatenation that is filled one piece at a time."""

    def append(self, piece: Value) -> Value:
        """Add `piece`, and return an equal value that costs no memory besides the collector."""

    def finish(self) -> Value: ...


class SkipOps(Protocol):
    """Differentiable primitives. An instance serves one forward pass."""

    def shape(self, value: Value) -> Shape | None:
        """None while tracing for export. Raises TypeError if `value` is not a tensor."""

    def keep(self, function: Callable[..., Any], layers: Sequence[Any], *inputs: Value) -> Any:
        """`function(*inputs)`, whose activations may be kept. It calls only `layers`."""

    def recompute(self, function: Callable[..., Any], layers: Sequence[Any], *inputs: Value) -> Any:
        """The same, keeping only `inputs` for backward."""

    def forget(
        self, function: Callable[..., Value], layers: Sequence[Any], *inputs: Value
    ) -> Value:
        """`recompute` for a function that is made of these primitives and is given values."""

    def total(self, terms: Iterable[tuple[Value, Value | None]]) -> Value:
        """A new sum of (term, gate) pairs, each term having passed through `gated`."""

    def collector(
        self, axis: int, widths: list[int | None], reverse: bool, reread: bool
    ) -> Collector:
        """`widths` is a guess, which is corrected in place. `reread`: pieces are read again."""

    # The rest work on tensors.

    def gated(self, term: Tensor, gate: Tensor) -> Tensor:
        """The first half of gate * term; `total` is the second, and may do the multiplying."""

    def scaled(self, term: Tensor, gate: Tensor) -> Tensor: ...

    def private(self, tensor: Tensor) -> Tensor:
        """An equal tensor that may be overwritten."""

    def concatenate(self, pieces: Sequence[Tensor], axis: int) -> Tensor: ...


class FoldOps(SkipOps, Protocol):
    """The further primitives of the folded path."""

    def can_fold(self, value: Value) -> bool: ...

    def derive(self, layer: Any, x: Value) -> Value:
        """`layer(x)`, for a cheap layer without state: backward makes the result again, once."""

    def moments(self, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """The channels' mean [C], in float32 at least, and biased covariance [C, C] in float64."""

    def widened(self, tensor: Tensor, like: Tensor) -> Tensor:
        """`tensor` in float32, or in float64 if `like` is."""

    def ones(self, count: int, like: Tensor) -> Tensor:
        """In the dtype that `widened` gives, on the device of `like`."""

    def output_moments(
        self, matrix: Tensor, mean: Tensor, covariance: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Wμ, which need not be differentiable, and diag(WΣWᵀ), found in float64; `widened`."""

    def project(
        self,
        fold: Fold,
        x: Tensor,
        matrix: Tensor,
        scale: Tensor,
        offset: Tensor,
        centre: Tensor = None,
    ) -> Tensor:
        """scale * matrix · (x − centre) + offset along the channels, in the adapter's precision."""


# (ops, mode, inputs) -> outputs
SkipPass = Callable[[SkipOps, str, list[Value]], list[Value]]


class SkipRunner(Protocol):
    def __call__(
        self, forward: SkipPass, mode: str, layers: Sequence[Any], inputs: list[Value], dtype: str
    ) -> list[Value] | None:
        """Run `forward`, which calls `layers`, on the backend's ops. None leaves it to Keras's."""
