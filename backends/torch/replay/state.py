"""Everything besides its inputs that a layer's forward depends on, saved and put back.

A replay swaps each module's whole `__dict__` for the one it had before the first run, with copies
of its buffers. So it sees the same weights (also under `functional_call`), flags and statistics,
and whatever it writes is thrown away.
"""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.modules import module as module_globals
from torch.nn.utils import parametrize

from slimskip.backends.algorithms import random_streams
from slimskip.backends.algorithms.random_streams import Stream
from slimskip.backends.torch import internals

# Larger buffers are mostly constants (masks, tables): their copies go if they did not change.
_SMALL_BUFFER = 1 << 14
_INERT = frozenset({bool, int, float, str, tuple, dict, set, OrderedDict, type(None)})


def stream_of(generator: torch.Generator) -> Stream:
    return Stream(generator.get_state, generator.set_state, torch.equal)


def stream_of_device(device: torch.device) -> Stream:
    backend = torch.get_device_module(device)
    return Stream(
        partial(backend.get_rng_state, device),
        lambda state: backend.set_rng_state(state, device),
        torch.equal,
    )


class _WatchedHook:
    """A user's hook, which fires again in a replay only if the result depends on it."""

    def __init__(self, hook: Callable[..., Any], streams: list[Stream], sets_weights: bool) -> None:
        self.hook = hook
        self.streams = streams
        self.sets_weights = sets_weights  # pruning and weight norm do, from a pre-hook
        self.matters = False
        self.muted_in: int | None = None

    def __call__(self, module: nn.Module, *arguments: Any) -> Any:
        if self.muted_in == threading.get_ident() and not self.matters:
            return None
        before = self._marks(module, arguments)
        states = [stream.get() for stream in self.streams]
        # What a hook saves is kept, so that a replay without the hook saves the same sequence.
        with saved_tensors_hooks(Tensor.detach, lambda kept: kept):
            result = self.hook(module, *arguments)
        self.matters |= (
            result is not None
            or before != self._marks(module, arguments)
            or not all(map(Stream.is_at, self.streams, states))
        )
        return result

    def _marks(self, module: nn.Module, arguments: object) -> list[object]:
        watched = internals.tree_leaves(arguments)
        if self.sets_weights:
            watched += [*vars(module).values(), *internals.buffers(module).values()]
        return [(id(item), version_of(item)) for item in watched if isinstance(item, Tensor)]


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else internals.version(tensor)


class Snapshot:
    """The state of `layers`, the generators and autocast, as of now."""

    def __init__(self, layers: Sequence[nn.Module], inputs: Sequence[Tensor]) -> None:
        self.obstacle: str | None = None
        self.initialising = False  # a lazy module's first call cannot be repeated
        self.drew_numbers = False
        self.copies: dict[int, tuple[Tensor, Tensor]] = {}
        self.weights: list[tuple[nn.Module, Tensor, int]] = []
        self.streams = [
            stream_of(torch.default_generator),
            *map(random_streams.stream_of, random_streams.GLOBAL_GENERATORS),
        ]
        self.hooks: list[tuple[dict[int, Any], int, _WatchedHook]] = []
        self.modules = [(module, self._describe(module)) for module in self.modules_of(layers)]
        self._wrap_hooks(internals.global_forward_pre_hooks(module_globals), sets_weights=True)
        self._wrap_hooks(internals.global_forward_hooks(module_globals), sets_weights=False)

        tensors = [*inputs, *(weight for _, weight, _ in self.weights)]
        devices = {tensor.device for tensor in tensors if tensor.device.type not in ("cpu", "meta")}
        self.streams += map(stream_of_device, devices)
        self.autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", *(device.type for device in devices)}
            if torch.amp.is_autocast_available(kind)
        ]

    def modules_of(self, layers: Sequence[nn.Module]) -> list[nn.Module]:
        return list({id(part): part for layer in layers for part in layer.modules()}.values())

    def copy_before_run(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            self.initialising = True
        elif id(tensor) not in self.copies and not tensor.requires_grad and not tensor.is_meta:
            self.copies[id(tensor)] = (tensor, tensor.clone())

    def _describe(self, module: nn.Module) -> dict[str, Any]:
        attributes = vars(module).copy()
        buffers = attributes[internals.buffers.name] = dict(internals.buffers(module).items())
        for value in buffers.values():
            self._note(value)
        if not _INERT.issuperset(map(type, attributes.values())):
            for value in attributes.values():
                if type(value) not in _INERT:
                    self._note(value)
        parameters = dict(internals.parameters(module).items())
        weights = [weight for weight in parameters.values() if weight is not None]
        special = [weight for weight in weights if type(weight) is not nn.Parameter]
        if any(map(nn.parameter.is_lazy, special)):
            self.initialising = True
        # FSDP's hooks gather a sharded weight into this very table, in a replay too.
        elif not any(hasattr(weight, "placements") for weight in special):
            attributes[internals.parameters.name] = parameters
            self.weights += [(module, weight, version_of(weight)) for weight in weights]
        if internals.caches_parametrisations(parametrize) and parametrize.is_parametrized(module):
            self.obstacle = f"`{type(module).__name__}` runs under `parametrize.cached()`"
        for hooks in (internals.forward_pre_hooks, internals.forward_hooks):
            table, options = hooks(module), f"{hooks.name}_with_kwargs"
            sets_weights = hooks is internals.forward_pre_hooks
            attributes[hooks.name] = self._wrap_hooks(table, sets_weights) if table else {}
            attributes[options] = dict(attributes[options])
        return attributes

    def _note(self, value: object) -> None:
        if isinstance(value, Tensor):
            self.copy_before_run(value)
        elif isinstance(value, torch.Generator):
            self.streams.append(stream_of(value))
        elif random_streams.is_generator(value):
            self.streams.append(random_streams.stream_of(value))

    def _wrap_hooks(self, table: dict[int, Any], sets_weights: bool) -> dict[int, Any]:
        wrapped = OrderedDict(table)
        for key, hook in table.items():
            if not str(getattr(hook, "__module__", "")).startswith("torch.distributed"):
                wrapped[key] = _WatchedHook(hook, list(self.streams), sets_weights)
                self.hooks.append((table, key, wrapped[key]))
        return wrapped

    @contextlib.contextmanager
    def _hooks_in_place(self) -> Iterator[None]:
        placed = [(table, key, hook, table[key]) for table, key, hook in self.hooks if key in table]
        for table, key, hook, _ in placed:
            table[key] = hook
        try:
            yield
        finally:
            for table, key, _, original in placed:
                if key in table:
                    table[key] = original

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Surround the first run, to learn what it changes."""
        with self._hooks_in_place():
            yield
        self.streams = random_streams.moved(self.streams)
        self.drew_numbers = bool(self.streams)
        for module, weight, version in self.weights:
            if version_of(weight) != version:
                self.obstacle = f"`{type(module).__name__}` changes a parameter in its forward"
        for key, (tensor, copy) in list(self.copies.items()):
            large = tensor.numel() > _SMALL_BUFFER and tensor.layout == torch.strided
            if large and torch.equal(tensor, copy):
                del self.copies[key]
                self.weights.append((self.modules[0][0], tensor, version_of(tensor)))

    def drew_the_same(self) -> bool:
        """At the end of a replay: whether each generator has moved as far as in the first run."""
        return all(stream.is_at(stream.after) for stream in self.streams)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Surround a replay. Afterwards everything is as it was before it."""
        for module, weight, version in self.weights:
            if version_of(weight) != version:
                raise RuntimeError(
                    "One of the variables needed for gradient computation has been modified by an "
                    "inplace operation: run backward before the optimiser's step. Received: a "
                    f"changed tensor of shape {tuple(weight.shape)} in `{type(module).__name__}`"
                )
        scratch = {key: copy.clone() for key, (_, copy) in self.copies.items()}
        with contextlib.ExitStack() as stack:
            self.enter(stack, scratch)
            yield

    def enter(self, stack: contextlib.ExitStack, scratch: dict[int, Tensor]) -> None:
        def on_scratch(table: dict[str, Any]) -> dict[str, Any]:
            if scratch.keys().isdisjoint(map(id, table.values())):
                return dict(table)
            return {name: scratch.get(id(value), value) for name, value in table.items()}

        for module, described in self.modules:
            attributes = on_scratch(described)
            attributes[internals.buffers.name] = on_scratch(described[internals.buffers.name])
            stack.callback(object.__setattr__, module, "__dict__", vars(module))
            object.__setattr__(module, "__dict__", attributes)
        if self.hooks:
            stack.enter_context(self._hooks_in_place())  # for the global ones
        for _, _, hook in self.hooks:
            hook.muted_in = threading.get_ident()
            stack.callback(setattr, hook, "muted_in", None)
        stack.enter_context(random_streams.rewound(self.streams))
        for kind, dtype, enabled in self.autocast:
            if enabled or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
