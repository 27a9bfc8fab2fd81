"""One call of an op as a trace saw it, with descriptions in place of its tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from slimskip.backends.structures import flatten
from slimskip.backends.torch.lifetimes import StorageReference
from slimskip.backends.torch.ops import reach
from slimskip.backends.torch.ops.traits import Traits


@dataclass(eq=False)
class Memory:
    """Stands for a storage. One that `is_given` is a real tensor's, such as a weight's."""

    storage: StorageReference
    number: int  # as a value of the run's graph
    is_given: bool


@dataclass(eq=False, frozen=True)
class Traced:
    """Stands for one tensor for as long as that keeps its memory and its layout.

    `strides` is None for a sparse tensor. `real` is the tensor itself, unless it is fake.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    offset: int
    dtype: torch.dtype
    device: torch.device
    is_contiguous: bool
    memory: Memory
    real: Tensor | None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def layout(self) -> object:
        return self.shape, self.strides, self.offset, self.dtype

    def on_meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides or (), dtype=self.dtype, device="meta")


def traced_in(nest: Any) -> list[Traced]:
    return [leaf for leaf in flatten(nest) if isinstance(leaf, Traced)]


class Operation(NamedTuple):
    """An op as users call it: `linear`, `pad` and the norms are not yet taken apart.

    Attributes:
        given: its arguments by name, as they were passed. `arguments` also has the defaults.
        results: its tensors, with all that it has `written`.
        layer: the layer that called it.
        tracks: whether gradients were on.
    """

    func: Any
    traits: Traits
    rule: reach.Rule | None
    given: dict[str, Any]
    arguments: dict[str, Any]
    results: Sequence[Traced]
    written: Sequence[Traced]
    layer: str
    tracks: bool

    @property
    def name(self) -> str:
        return reach.name_of(self.func)

    @property
    def where(self) -> str:
        return f"{self.layer}: `{self.name}`"

    @property
    def first(self) -> Any:
        return next(iter(self.given.values()), None)

    @property
    def is_random(self) -> bool:
        """Dropout and attention draw only in training, and with a chance above zero."""
        a = self.arguments
        if "dropout" not in self.name + "".join(a):
            return self.traits.draws
        is_on = a.get("train", a.get("training", True)) and a.get("p", a.get("dropout_p", 1))
        return bool(is_on) and (self.traits.draws or "dropout" in self.name)

    @property
    def reads_only_layout(self) -> bool:
        """Whether `first` gives no more than a shape, a dtype and a device."""
        return self.name.startswith("new_") or (self.name.endswith("_like") and self.rule is None)

    @property
    def passes_gradient(self) -> bool:
        is_cut = self.name.startswith(("detach", "new_")) or self.name.endswith("_like")
        return self.tracks and not is_cut

    @property
    def takes_any_layout(self) -> bool:
        """Stages skip `contiguous()`, and hold tensors in whichever layout is the fastest.

        Only the ops that have a rule are known to allow that. Another may be a kernel that reads
        memory as its caller has arranged it, like oneDNN's LSTM.
        """
        has_rule = self.rule not in (None, reach.refuse) and not self.traits.is_foreign
        return has_rule and not (self.name == "view" and "dtype" in self.arguments)
