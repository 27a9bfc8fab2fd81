"""A trial run of a kernel, which stops before anything that must not happen twice."""

import pickle
from functools import partial
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.algorithms.random_streams import GLOBAL_GENERATORS, stream_of
from slimskip.backends.interrupts import Undoing
from slimskip.backends.torch import internals
from slimskip.backends.torch.ops.traits import Traits, argument
from slimskip.backends.torch.replay import conditions
from slimskip.backends.torch.replay.storages import storage_of
from slimskip.backends.torch.replay.values import results_of
from slimskip.backends.torch.replay.watching.watcher import Watcher

DRAWS = "draws random numbers"
WRITES = "writes to a tensor that it did not make"


class Impure(BaseException):
    """Its argument says what the kernel does. No `except Exception` on the way may catch this."""


class Inspector(Watcher):
    """Sees the ops that a kernel calls, and raises `Impure` in place of one that has an effect."""

    def __init__(self) -> None:
        super().__init__()
        self._own: set[int] = set()  # the ids of the storages that the kernel has made

    def watch(self, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        if traits.writes_all:
            raise Impure("calls a collective")
        if conditions.draws(traits, args, kwargs):
            raise Impure(DRAWS)
        if traits.is_view:
            return traits.run(*args, **kwargs)
        written = [argument(place, args, kwargs) for place in (*traits.writes, *traits.statistics)]
        if not _storages_in(written) <= self._own:
            raise Impure(WRITES)
        run = traits.run if traits.pure_op is None else self._looking_inside(traits)
        result = run(*args, **kwargs)
        self._own |= _storages_in(result)
        return result

    def _looking_inside(self, traits: Traits) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            with Undoing(internals.pop_mode_of_user):
                internals.push_mode(self)
                return internals.run_kernel(traits.pure_op, args, kwargs)

        return partial(conditions.under_autocast, internals.autocast_inside(traits.called_as), run)


def _storages_in(nest: Any) -> set[int]:
    return {id(storage_of(each)) for each in results_of(nest) if isinstance(each, Tensor)}


def random_state(device: torch.device, with_python: bool) -> object:
    """It changes with each draw from the device's generator, and if asked, Python's or NumPy's."""
    generator = conditions.default_generator(device)
    with internals.without_dispatch():
        state = generator and internals.bytes_of(generator.get_state())
    return state, with_python and pickle.dumps([stream_of(x).before for x in GLOBAL_GENERATORS])
