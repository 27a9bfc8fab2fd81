"""The calls of torch's functions that a model has made, so that they can be made again."""

import contextlib
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from slimskip.backends.structures import flatten, map_leaves
from slimskip.backends.torch.replay.conditions import Settings, present_settings


class _Name:
    """Stands for a tensor that a call made, and does not keep it alive."""


class _Call(NamedTuple):
    func: Callable[..., Any]
    arguments: Any
    results: list[Any]
    layer: str
    tracks: bool
    autocast: dict[str, tuple[torch.dtype, bool]]
    settings: Settings


class Script:
    """Once it has been performed, each tensor that the model still holds has a stand-in.

    Later calls are given the stand-ins. So a run can change between real and fake tensors midway.
    """

    def __init__(self, device: torch.device) -> None:
        self.layer = ""  # that makes the present call
        self._events: list[_Call | _Name] = []  # a name says that the model let go of its tensor
        self._names, self._stand_ins = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._watches: list[weakref.finalize[Any, Any]] = []
        self._kinds = set(filter(torch.amp.is_autocast_available, ("cpu", device.type)))
        self._on_cpu = device.type == "cpu"

    def held_by_model(self) -> list[Tensor]:
        """The results of calls that are still alive."""
        return list(self._names)

    def stand_in(self, leaf: Any) -> Any:
        return self._stand_ins.get(leaf, leaf) if torch.is_tensor(leaf) else leaf

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """`func` on the stand-ins. An op in place gives back the tensor that the model knows."""
        if not self._stand_ins:
            return func(*args, **kwargs)
        known = {id(self.stand_in(x)): x for x in flatten((args, kwargs)) if torch.is_tensor(x)}
        args, kwargs = substituted(self.stand_in, (args, kwargs))
        result = func(*args, **kwargs)
        is_known = any(id(leaf) in known for leaf in flatten(result))
        return map_leaves(lambda x: known.get(id(x), x), result) if is_known else result

    def add(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """As `call`, and writes it down."""
        given = {id(x) for x in flatten((args, kwargs)) if torch.is_tensor(x)}
        arguments, tracks = self.named((args, kwargs)), torch.is_grad_enabled()
        result = self.call(func, args, kwargs)
        tensors = list(filter(torch.is_tensor, flatten(result)))
        for tensor in tensors:
            if id(tensor) not in given and tensor not in self._names:
                self._names[tensor] = name = _Name()
                self._watches.append(weakref.finalize(tensor, self._events.append, name))
        if given or tensors:
            conditions = self.layer, tracks, self._autocast(), present_settings(self._on_cpu)
            self._events.append(_Call(func, arguments, self.named(tensors), *conditions))
        return result

    def end(self) -> None:
        """What is alive now outlives the forward pass."""
        for watch in self._watches:
            watch.detach()

    def named(self, nest: Any) -> Any:
        return substituted(lambda x: self._names.get(x, x) if torch.is_tensor(x) else x, nest)

    def perform(self, inputs: Iterable[tuple[Tensor, Tensor]] = (), wanted: Any = None) -> Any:
        """Make all calls again, with stand-ins for `inputs`. It fills the names in `wanted`."""
        self._stand_ins = WeakIdKeyDictionary()
        self._stand_ins.update(inputs)
        held: dict[_Name, Tensor] = {}

        def fill(leaf: Any) -> Any:
            return held[leaf] if isinstance(leaf, _Name) else self.stand_in(leaf)

        for event in self._events:
            if isinstance(event, _Name):
                held.pop(event, None)
            else:
                held.update(self._again(event, *substituted(fill, event.arguments)))
        self._stand_ins.update([(tensor, held[name]) for tensor, name in self._names.items()])
        return substituted(fill, wanted)

    def _again(self, call: _Call, args: Any, kwargs: dict[str, Any]) -> dict[_Name, Tensor]:
        self.layer = call.layer
        with contextlib.ExitStack() as stack, torch.set_grad_enabled(call.tracks):
            for kind, state in call.autocast.items() - self._autocast().items():
                stack.enter_context(torch.autocast(kind, *state))
            tensors = filter(torch.is_tensor, flatten(call.settings.run(call.func, args, kwargs)))
        pairs = zip(call.results, tensors, strict=True)
        return {name: tensor for name, tensor in pairs if isinstance(name, _Name)}

    def _autocast(self) -> dict[str, tuple[torch.dtype, bool]]:
        return {x: (torch.get_autocast_dtype(x), torch.is_autocast_enabled(x)) for x in self._kinds}


def substituted(function: Callable[[Any], Any], nest: Any) -> Any:
    """As `map_leaves`, into plain containers. Those of a model's own may refuse to be rebuilt."""
    if isinstance(nest, dict):
        return {key: substituted(function, value) for key, value in nest.items()}
    if isinstance(nest, list | tuple):
        return (list if isinstance(nest, list) else tuple)(substituted(function, x) for x in nest)
    if isinstance(nest, slice):
        return slice(*substituted(function, (nest.start, nest.stop, nest.step)))
    return function(nest)
