"""torch's memory, as `protocols.memory.Memory`."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from slimskip.backends import host_memory
from slimskip.backends.algorithms.contents import within
from slimskip.backends.protocols.memory import Backward
from slimskip.backends.structures import flatten
from slimskip.backends.torch import internals


def free_bytes(layer: Any) -> int:
    """Code without weights is taken to run on the accelerator, if that holds any tensor."""
    cards = {x.device for x in _weights(layer) if x.device.type not in ("cpu", "meta")}
    if not cards and not _weights(layer) and (card := _card_in_use()):
        cards = {card}
    return min(map(free_on, cards or [torch.device("cpu")]))


def free_on(device: torch.device) -> int:
    if device.type == "cpu":
        return host_memory.free_bytes()
    if device.type == "mps":
        return int(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    module = torch.get_device_module(device)
    free, total = module.mem_get_info(device)
    share = getattr(module, "get_per_process_memory_fraction", lambda device: 1.0)(device)
    most = min(free + module.memory_reserved(device), int(share * total))
    return max(0, int(most - module.memory_allocated(device)))


def trained_bytes(layer: Any) -> int:
    trained = (x for x in _weights(layer) if x.requires_grad)
    shards = (x.to_local() if hasattr(x, "to_local") else x for x in trained)
    return sum(x.numel() * x.itemsize for x in shards)


def present_trace() -> None:
    """A compiled graph is planned as one call."""


def follow_backward(result: Any) -> Callable[[], Backward] | None:
    if not (nodes := _nodes_of(result)):
        return None
    has_begun = False

    @internals.hide_from_compiler
    def begin(gradients: Any) -> None:
        nonlocal has_begun
        has_begun = True

    for node in nodes:
        node.register_prehook(begin)
    hook = weakref.ref(begin)  # only the graph holds it
    return lambda: "begun" if has_begun else "due" if hook() else "dropped"


def measure(layer: Any, call: Callable[[], Any], note: Callable[[int], None]) -> Any:
    """A card's record is the user's to reset, so only a pass that sets a new one is noted."""
    if (card := _card_of(layer)) is None:
        return call()
    start, result = _usage_of(card), call()
    end, has_begun = _usage_of(card), False
    if end.record > start.record:
        note(end.record - start.bytes)

    @internals.hide_from_compiler
    def begin(gradients: Any) -> None:
        nonlocal has_begun
        if not has_begun:
            has_begun, before = True, _usage_of(card)
            internals.after_backward(partial(finish, before))

    @internals.hide_from_compiler
    def finish(before: _Usage) -> None:
        outside = max(0, before.bytes - end.bytes)  # what the caller's own code has added since
        if (record := _usage_of(card).record) > before.record:
            note(record - start.bytes - outside)

    for node in _nodes_of(result):
        node.register_prehook(begin)
    return result


def caches_in(result: Any) -> dict[str, int]:
    """As `use_cache` fills them in transformers' models."""
    found = {}
    for cache in (x for x in flatten(result) if type(x).__name__.endswith("Cache")):
        held = within(within([cache], through_objects=True), through_objects=True)
        tensors = (x for x in held if type(x) is Tensor and x.layout == torch.strided)
        if size := sum(x.nbytes() for x in {x.untyped_storage() for x in tensors}):
            found[type(cache).__name__] = size
    return found


class _Usage(NamedTuple):
    bytes: int
    record: int


def _usage_of(card: torch.device) -> _Usage:
    counts = torch.get_device_module(card).memory_stats_as_nested_dict(card)["allocated_bytes"]
    return _Usage(counts["all"]["current"], counts["all"]["peak"])


def _card_of(layer: Any) -> torch.device | None:
    """That of its first weight, if its allocator keeps a record."""
    first = next(layer.parameters(), None) if isinstance(layer, nn.Module) else None
    is_counted = first is not None and first.device.type in ("cuda", "xpu")
    return (
        first.device if first is not None and is_counted and not internals.is_fake(first) else None
    )


def _nodes_of(result: Any) -> list[Any]:
    return [x.grad_fn for x in flatten(result) if isinstance(x, Tensor) and x.grad_fn]


def _weights(layer: Any) -> list[Tensor]:
    return [x for x in layer.parameters() if not is_lazy(x)] if isinstance(layer, nn.Module) else []


def _card_in_use() -> torch.device | None:
    kind = torch.accelerator.current_accelerator()
    if kind is None or not torch.accelerator.is_available():
        return None
    if kind.type == "mps":
        return kind if torch.mps.current_allocated_memory() else None
    return kind if torch.get_device_module(kind).memory_allocated() else None
