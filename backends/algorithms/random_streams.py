"""Python's and NumPy's random generators, so that a trial run can give back its draws."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

GLOBAL_GENERATORS = (random, np.random)


class Stream:
    """A source of random numbers, and its state before the run."""

    def __init__(self, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        self.put, self.before = put, get()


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
