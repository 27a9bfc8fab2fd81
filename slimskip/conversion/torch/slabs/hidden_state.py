"""Generators and NumPy's arrays, which a model can change without any op.

A call that is made later than the model made it would miss such a change.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slimskip.backends.torch import internals
from slimskip.backends.torch.checksums import checksum
from slimskip.backends.torch.replay.conditions import default_generator
from slimskip.conversion.torch.slabs.trial import real_tensors


class HiddenState:
    """Each method takes the arguments of a call, or else looks at all that have been seen."""

    def __init__(self, device: torch.device, first_states: dict[Any, Tensor]) -> None:
        self._defaults = list(filter(None, map(default_generator, {device, torch.device("cpu")})))
        self._first_states = first_states
        self._latest: dict[int, tuple[Any, object]] = {}

    def find_change(self, given: Iterable[Any] | None = None) -> str:
        """Since `note`, as a clause. It is empty if there is none."""
        change = ""
        for source in self._among(given):
            is_generator = hasattr(source, "get_state")
            if is_generator and source not in self._first_states:
                self._first_states[source] = source.get_state()
            if id(source) in self._latest and self._latest[id(source)][1] != _state_of(source):
                change = "it seeds a generator" if is_generator else "it changes an array"
        return change and f"{change} that torch reads in the same step"

    def note(self, given: Iterable[Any] | None = None) -> None:
        self._latest |= {id(source): (source, _state_of(source)) for source in self._among(given)}

    def forget_arrays(self) -> None:
        self._latest.clear()

    def move_generators(self) -> None:
        """A fake draw moves none, so `fork_rng` could put one back unnoticed."""
        for each in self._first_states:
            with internals.without_dispatch_modes():
                own = each if isinstance(each, torch.Generator) else None
                torch.rand(1, generator=own, device=each.device)
        self.note(self._first_states)

    def put_generators_back(self) -> None:
        for generator, state in self._first_states.items():
            generator.set_state(state)
        self.note(self._first_states)

    def _among(self, given: Iterable[Any] | None) -> list[Any]:
        if given is None:
            return [source for source, _ in self._latest.values()]
        return [*self._defaults, *filter(_is_source, given)]


def _is_source(leaf: Any) -> bool:
    if not torch.is_tensor(leaf):
        return isinstance(leaf, np.ndarray | torch.Generator)
    with internals.without_functions():  # a storage that NumPy shares cannot be resized
        return any(not each.untyped_storage().resizable() for each in real_tensors(leaf))


def _state_of(source: Any) -> object:
    if isinstance(source, np.ndarray):
        return hash(source.tobytes())
    with internals.without_dispatch():
        return checksum(source if torch.is_tensor(source) else source.get_state()).tolist()
