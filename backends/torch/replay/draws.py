"""One call of a random op, which gives the same numbers each time that it runs."""

import threading
from functools import partial
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.interrupts import Undoing
from slimskip.backends.torch.ops.traits import Traits

UNREADABLE = "its random generator cannot be read, as in the capture of a CUDA graph"

# Threads share the generators, so reading a state and drawing from it must be one step.
_drawing = threading.RLock()


class Draw:
    """Its first run notes the generator's state, and later ones start from a copy of that.

    The state of CUDA's generator is never set, as cuDNN's recurrent layers would then draw a new
    seed for their dropout.
    """

    def __init__(self, traits: Traits, generator: Any) -> None:
        self._run, self._generator = traits.run, generator
        self._place = traits.generator if hasattr(generator, "clone_state") else None
        self._start: Tensor | None = None
        self._end: Tensor | None = None  # if another thread could have come between

    @property
    def held_bytes(self) -> int:
        return _bytes_of((self._start, self._end))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _drawing:
            if self._start is None:
                return self._first(args, kwargs)
            result, end = self._from_start(args, kwargs)
        if self._end is not None and not torch.equal(end, self._end):
            raise RuntimeError(
                "Another thread drew from torch's generator while a random op ran, so backward "
                "cannot draw the same numbers. Give that thread a `torch.Generator` of its own."
            )
        return result

    def _first(self, args: Any, kwargs: dict[str, Any]) -> Any:
        self._start = self._generator.get_state()
        if self._place is not None and self._generator.device.type == "cpu":
            # Threads that load data may draw from it too, but cannot reach a copy of it.
            result, end = self._from_start(args, kwargs)
            self._generator.set_state(end)
            return result
        result = self._run(*args, **kwargs)
        self._end = self._generator.get_state()
        return result

    def _from_start(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Tensor]:
        """The op's result, and the state in which it ends."""
        if self._place is None:
            return self._rewound(args, kwargs)
        (at, name), copy = self._place, self._copy()
        if at < len(args):
            return self._run(*args[:at], copy, *args[at + 1 :], **kwargs), copy.get_state()
        return self._run(*args, **kwargs | {name: copy}), copy.get_state()

    def _copy(self) -> Any:
        return self._generator.clone_state().set_state(self._start)

    def _rewound(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Tensor]:
        """For an op that takes no generator, and so draws from its device's."""
        generator = self._generator
        if generator.device.type == "cuda":
            install = generator.graphsafe_set_state
            present, start = generator.graphsafe_get_state(), self._copy()
        else:
            install, present, start = generator.set_state, generator.get_state(), self._start
        with Undoing(partial(install, present)):
            install(start)
            return self._run(*args, **kwargs), generator.get_state()


class KeptDraw:
    """Holds a copy of its results. So a step has the same ops and plan as it has with a `Draw`."""

    def __init__(self, traits: Traits) -> None:
        self._run, self._in_place = traits.run, bool(traits.writes)
        self._results: Any = None

    @property
    def held_bytes(self) -> int:
        return _bytes_of(self._results)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._results is not None:
            return args[0].copy_(self._results) if self._in_place else _copied(self._results)
        result = self._run(*args, **kwargs)
        self._results = _copied(result)
        return result


def _copied(results: Any) -> Any:
    """Later ops may write to the results, in the forward pass and in a replay."""
    if isinstance(results, tuple | list):
        return type(results)(map(_copied, results))
    return results.clone() if isinstance(results, Tensor) else results


def _bytes_of(results: Any) -> int:
    if isinstance(results, tuple | list):
        return sum(map(_bytes_of, results))
    return results.nbytes if isinstance(results, Tensor) else 0
