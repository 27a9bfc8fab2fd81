"""torch's memory, as `protocols.memory.Memory`."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from slimskip.backends import host_memory
from slimskip.backends.protocols.memory import Backward
from slimskip.backends.structures import flatten


def free_bytes(layer: Any) -> int:
    """Code without weights is taken to run on the accelerator, if that holds any tensor."""
    cards = {x.device for x in _weights(layer) if x.device.type not in ("cpu", "meta")}
    if not cards and not _weights(layer) and (card := _card_in_use()):
        cards = {card}
    return min(map(_free_on, cards)) if cards else host_memory.free_bytes()


def trained_bytes(layer: Any) -> int:
    trained = (x for x in _weights(layer) if x.requires_grad)
    shards = (x.to_local() if hasattr(x, "to_local") else x for x in trained)
    return sum(x.numel() * x.itemsize for x in shards)


def follow_backward(result: Any) -> Callable[[], Backward] | None:
    nodes = [x.grad_fn for x in flatten(result) if isinstance(x, Tensor) and x.grad_fn]
    if not nodes:
        return None
    has_begun = False

    def begin(gradients: Any) -> None:
        nonlocal has_begun
        has_begun = True

    for node in nodes:
        node.register_prehook(begin)
    hook = weakref.ref(begin)  # only the graph holds it
    return lambda: "begun" if has_begun else "due" if hook() else "dropped"


def _weights(layer: Any) -> list[Tensor]:
    return [x for x in layer.parameters() if not is_lazy(x)] if isinstance(layer, nn.Module) else []


def _card_in_use() -> torch.device | None:
    kind = torch.accelerator.current_accelerator()
    if kind is None or not torch.accelerator.is_available():
        return None
    if kind.type == "mps":
        return kind if torch.mps.current_allocated_memory() else None
    return kind if torch.get_device_module(kind).memory_allocated() else None


def _free_on(card: torch.device) -> int:
    if card.type == "mps":
        return int(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    module = torch.get_device_module(card)
    free, total = module.mem_get_info(card)
    share = getattr(module, "get_per_process_memory_fraction", lambda card: 1.0)(card)
    most = min(free + module.memory_reserved(card), int(share * total))
    return max(0, int(most - module.memory_allocated(card)))
