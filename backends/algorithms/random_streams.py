"""Python's and NumPy's random generators, so that a trial run can give back its draws."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

GLOBAL_GENERATORS = (random, np.random)


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return all(_same(value, second[key]) for key, value in first.items())
    if isinstance(first, np.ndarray):
        return bool(first.tobytes() == second.tobytes())
    return bool(first == second)


class Stream:
    """A source of random numbers, and its state before the run."""

    def __init__(
        self,
        get: Callable[[], Any],
        put: Callable[[Any], object],
        same: Callable[[Any, Any], bool] = _same,
    ) -> None:
        self.get, self.put, self._same = get, put, same
        self.before = get()

    def is_at(self, state: Any) -> bool:
        return self._same(self.get(), state)


def is_generator(value: object) -> bool:
    kinds = (random.Random, np.random.RandomState, np.random.Generator)
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def stream_of(generator: Any) -> Stream:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return Stream(lambda: bits.state, partial(setattr, bits, "state"))
    if generator is random or isinstance(generator, random.Random):
        return Stream(generator.getstate, generator.setstate)
    return Stream(partial(generator.get_state, legacy=False), generator.set_state)
