"""Calls without gradients, which record nothing, but may write what an earlier call has read."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from slimskip.backends.torch import guards
from slimskip.backends.torch.ops.traits import Traits, argument
from slimskip.backends.torch.replay import storages
from slimskip.backends.torch.replay.values import results_of
from slimskip.backends.torch.replay.watching.watcher import Watcher, watchers


class _WriteWatcher(Watcher):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def watch(self, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        if not traits.is_simple and not traits.is_view:
            places = [argument(x, args, kwargs) for x in (*traits.writes, *traits.statistics)]
            for each in results_of(args if traits.writes_all else places):
                if isinstance(each, Tensor) and (storage := storages.storage_of(each)) is not None:
                    storages.copy_for_readers(storage)
        return traits.run(*args, **kwargs)

    def note_access(self, tensor: Tensor, is_for_numpy: bool) -> None:
        if is_for_numpy and (storage := storages.storage_of(tensor)) is not None:
            storages.copy_before_numpy(storage)


def watching_writes() -> contextlib.AbstractContextManager[object]:
    """For a lean model's code that no tape records. It does nothing unless a backward is due."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or not storages.has_readers():
        return contextlib.nullcontext()
    return contextlib.nullcontext() if watchers() or guards.traced() else _WriteWatcher()
