"""What a dense pass is given, whichever primitives run it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from slimskip.backends.protocols.dense import DenseOps, StageSpec


@dataclass(frozen=True)  # torch 2.9 cannot compile the properties of a named tuple
class PassConfig:
    """All that is not a tensor. A transition is one layer of one stage, which pools."""

    layers: tuple[tuple[StageSpec, ...], ...]
    mask_scales: tuple[float, ...]
    frozen_kernels: tuple[bool, ...]
    channel_axis: int
    adjacent: bool  # the result's channels lie side by side in memory
    keep_input: bool
    keep_bottlenecks: bool

    @property
    def is_transition(self) -> bool:
        return self.layers[0][0].pool

    @property
    def in_channels(self) -> int:
        return self.layers[0][0].in_channels

    @property
    def measures_store(self) -> bool:
        return any(specs[0].batch_statistics for specs in self.layers)


class Operands(NamedTuple):
    """Tensors, or a recording's stand-ins for them."""

    features: Sequence[Any]  # channels last; the first is the store's data
    moments: Sequence[Any]  # pairs of a mean and a variance
    weights: Sequence[Any]  # each stage's `StageWeights`, end to end
    masks: Sequence[Any]  # one for each layer, or None

    def flat(self) -> list[Any]:
        return [*self.features, *self.moments, *self.weights, *self.masks]


# It touches its operands only through the primitives, so it can be recorded.
Pass: TypeAlias = Callable[[DenseOps, PassConfig, Operands], list[Any]]
