"""Calling a head such that no weight, buffer, generator, tape or cache shows it afterwards."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from slimskip.backends.algorithms.loss import python_state, row_check
from slimskip.backends.interrupts import InterruptDeferred
from slimskip.backends.torch import internals
from slimskip.backends.torch.guards import is_ordinary, traced

_LARGEST_COPIED_PARAMETER = 2**16  # values; a statistic is smaller, and the projection is larger


def can_rehearse(features: Tensor) -> bool:
    """Without values there is nothing to try, and no number to get wrong."""
    return not (traced() or features.is_meta or internals.is_fake(features))


def functions_of(head: nn.Module) -> list[Any]:
    """What runs in a call of it."""
    return [
        function
        for module in head.modules()
        for table in (internals.forward_pre_hooks, internals.forward_hooks)
        for function in (module.forward, *table(module).values())
    ]


@contextlib.contextmanager
def rehearsal(head: nn.Module, like: Tensor) -> Iterator[Callable[[], bool]]:
    """Gives a function that says whether the calls so far have changed a tensor of the head."""
    modules = list(head.modules())
    if any(nn.parameter.is_lazy(x) for x in (*head.parameters(), *head.buffers())):
        raise ValueError("A rehearsal would initialise a lazy module.")
    spared = map(internals.parameters, modules)  # FSDP puts in and takes out what it has gathered
    with InterruptDeferred(), contextlib.ExitStack() as stack:
        stack.enter_context(internals.without_dispatch_modes())
        stack.enter_context(torch.no_grad())
        stack.enter_context(_without_caches())
        stack.enter_context(_generators_restored(like.device))
        stack.enter_context(
            python_state.restored(modules, functions_of(head), torch.is_tensor, spared)
        )
        if internals.COMPILER in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield _swap_in_copies(modules, stack)


def _swap_in_copies(modules: list[nn.Module], stack: contextlib.ExitStack) -> Callable[[], bool]:
    lent: list[tuple[Any, str, Tensor]] = []
    for module in modules:
        parameters, buffers = internals.parameters(module), internals.buffers(module)
        for table in (parameters, buffers, vars(module)):
            for name, tensor in list(table.items()):
                if not is_ordinary(tensor) or tensor.layout != torch.strided or tensor.is_meta:
                    continue
                start = _stand_in(tensor)
                is_large = tensor.numel() > _LARGEST_COPIED_PARAMETER
                if start is tensor and is_large and table is not buffers:
                    continue
                copy = start.clone()
                table[name] = copy = nn.Parameter(copy, False) if table is parameters else copy
                stack.callback(_take_back, table, name, copy, tensor, table is parameters)
                # A hook may set another attribute anew in each call, as pruning does.
                lent.append((table if table is buffers else {name: copy}, name, start))

    def has_changed() -> bool:
        return any(not torch.equal(table[name], start) for table, name, start in lent)

    return has_changed


def _stand_in(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    values = row_check.stand_in(row_check.corner(tensor).cpu().double().numpy(), tensor.shape)
    return tensor if values is None else torch.from_numpy(values).to(tensor)


def _take_back(table: Any, name: str, copy: Tensor, original: Tensor, only_copy: bool) -> None:
    if table[name] is copy or not only_copy:
        table[name] = original


@contextlib.contextmanager
def _without_caches() -> Iterator[None]:
    """The real call would find weights there that take no gradient."""
    parametrize, depth = nn.utils.parametrize, internals.parametrize_cache_depth
    before = torch.is_autocast_cache_enabled(), depth(parametrize)
    try:
        torch.set_autocast_cache_enabled(False)
        depth.set(parametrize, 0)
        yield
    finally:
        torch.set_autocast_cache_enabled(before[0])
        depth.set(parametrize, before[1])


@contextlib.contextmanager
def _generators_restored(device: torch.device) -> Iterator[None]:
    module = torch.get_device_module(device)
    state = module.get_rng_state(device) if hasattr(module, "get_rng_state") else None
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        # Setting CUDA's generator makes cuDNN's recurrent layers draw a new seed.
        if state is not None and not torch.equal(module.get_rng_state(device), state):
            module.set_rng_state(state, device)
