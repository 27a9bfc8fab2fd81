"""What an op's result depends on besides its arguments: a generator, and global settings."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from slimskip.backends.torch.replay.traits import Traits, argument

# Threads share the generators, so reading a state and drawing from it must be one step.
_drawing = threading.RLock()

_cudnn, _cuda, _mkldnn = torch.backends.cudnn, torch.backends.cuda, torch.backends.mkldnn
_CPU_FLAGS = ((_mkldnn, "enabled"),)
_CUDA_FLAGS = (
    *((_cudnn, name) for name in ("enabled", "deterministic", "benchmark")),
    *((owner, "fp32_precision") for owner in (_cudnn.conv, _cuda.matmul)),  # type: ignore[attr-defined]
)
Flags = list[tuple[Any, str, Any]]


def product_flags(traits: Traits, on_cpu: bool) -> Flags | None:
    if on_cpu and "convolution" not in traits.name:
        return None
    return [(o, name, getattr(o, name)) for o, name in (_CPU_FLAGS if on_cpu else _CUDA_FLAGS)]


def flags_hold(flags: Flags) -> bool:
    return all(getattr(owner, name) == value for owner, name, value in flags)


@contextlib.contextmanager
def settings_as(dtype: torch.dtype, flags: Flags) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(dtype)
        for owner, name, value in flags:
            if (now := getattr(owner, name)) != value:
                stack.callback(setattr, owner, name, now)
                setattr(owner, name, value)
        yield


def drawing(traits: Traits, args: Any, kwargs: dict[str, Any]) -> tuple[Any, str | None]:
    """What runs a random op such that it can run again, or else an obstacle."""
    if traits.dropout is not None and not argument(traits.dropout, args, kwargs):
        return traits.run, None
    if (generator := _generator_of(traits, args, kwargs)) is None:
        return traits.run, "its random generator cannot be read"
    return Draw(traits, generator), None


def _generator_of(traits: Traits, args: Any, kwargs: dict[str, Any]) -> torch.Generator | None:
    """The generator that a random op will draw from, if its state can be read now."""
    tensors = (each.device for each in args if isinstance(each, torch.Tensor))
    device = torch.device(kwargs.get("device") or next(tensors, "cpu"))
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return None
    if given := traits.generator and argument(traits.generator, args, kwargs):
        return given  # type: ignore[no-any-return]
    if device.type == "cuda":
        torch.cuda.init()
        index = torch.cuda.current_device() if device.index is None else device.index
        return torch.cuda.default_generators[index]
    return torch.default_generator if device.type == "cpu" else None


class Draw:
    """One call of a random op. Its first run notes the generator's state, and later ones use it."""

    def __init__(self, traits: Traits, generator: torch.Generator) -> None:
        self.run: Callable[..., Any] = traits.run
        self.place, self.generator = traits.generator, generator
        self.states: list[torch.Tensor] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _drawing:
            first, present = not self.states, self.generator.get_state()
            if first:
                self.states.append(present)
            if self.place is None:
                return self._from_shared(first, present, args, kwargs)
            # With a generator of its own, no other thread can come between.
            own = torch.Generator(self.generator.device).set_state(self.states[0])
            at, name = self.place
            if at < len(args):
                result = self.run(*args[:at], own, *args[at + 1 :], **kwargs)
            else:
                result = self.run(*args, **kwargs | {name: own})
            if first:
                self.generator.set_state(own.get_state())
            return result

    def _from_shared(self, first: bool, present: torch.Tensor, args: Any, kwargs: Any) -> Any:
        if first:
            result = self.run(*args, **kwargs)
            self.states.append(self.generator.get_state())
            return result
        try:
            self.generator.set_state(self.states[0])
            result = self.run(*args, **kwargs)
            if not torch.equal(self.generator.get_state(), self.states[1]):
                raise RuntimeError(
                    "Another thread drew from torch's generator while a random op ran, so backward "
                    "cannot draw the same numbers. Give that thread a `torch.Generator` of its own."
                )
            return result
        finally:
            self.generator.set_state(present)
