"""An op that was put off, and running it after all, just as plain code would have."""

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from slimskip.backends import allocator
from slimskip.backends.algorithms.rows.expression import RowNode, Site
from slimskip.backends.algorithms.rows.passes import RowPass
from slimskip.backends.torch import internals
from slimskip.backends.torch.replay.conditions import Settings
from slimskip.backends.torch.replay.holding.aliases import alias_in_op
from slimskip.backends.torch.replay.holding.layouts import Layout, laid_out, layout_of, viewed
from slimskip.backends.torch.replay.values import results_of
from slimskip.backends.torch.replay.watching.tape import innermost_tape
from slimskip.backends.torch.rows.sources import Held, Source


class _Thread(threading.local):
    """`defers`: the present op may extend a chain. `is_busy`: it must not even start one."""

    defers = is_busy = False


thread = _Thread()


@contextlib.contextmanager
def thread_state(defers: bool, is_busy: bool) -> Iterator[None]:
    before = thread.defers, thread.is_busy
    try:
        thread.defers, thread.is_busy = defers, is_busy
        yield
    finally:
        thread.defers, thread.is_busy = before


class ChainOwner(Protocol):
    """The step in which a chain began. It chooses between chunks and whole tensors."""

    def capture(self, tensor: Tensor, data: Tensor, is_for_all_rows: bool) -> Held:
        """`data` is an ordinary tensor with the numbers of `tensor`."""

    def admits(self, job: RowPass, is_final: bool = True) -> bool:
        """Whether to run it in chunks. Unless `is_final`, a "no" says nothing of later uses."""

    def note_memory(self, memory: "DeferredMemory") -> None: ...

    def allows_early_gradient(self) -> bool: ...

    def note_cut(self, job: RowPass) -> None: ...

    def note_whole(self, node: RowNode, cause: str | None) -> None:
        """`cause` names the op that needs it, or is None if the user has asked to see it."""

    def warn(self, sites: frozenset[Site], nbytes: int, reason: str) -> None:
        """That a saving is lost, if it is a large one."""

    def after_backward(self) -> None: ...


class DeferredRead(NamedTuple):
    node: "DeferredOp"
    layout: Layout


@dataclass(eq=False, repr=False, kw_only=True)
class DeferredOp(RowNode):
    """`call` takes a tensor for each of `reads`, and its result `position` has `layout`.

    An op that `overwrites` works in place on its first read, whose memory it takes over.
    """

    call: Callable[..., Any]
    reads: Sequence[DeferredRead | Source]
    layout: Layout
    settings: Settings
    position: int = 0
    overwrites: bool = False
    needs_gradient: bool = False
    is_grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    memories: list[weakref.ref["DeferredMemory"]] = field(default_factory=list)


class DeferredMemory:
    """What a deferred tensor shares with its views: the op that would fill it, or its `data`.

    What autograd saves has a memory of its own, with nothing `held`. `on_made` tells the tape.
    """

    __slots__ = ("__weakref__", "data", "held", "node", "on_made", "owner")

    def __init__(self, node: DeferredOp, held: dict[Source, Held], owner: ChainOwner) -> None:
        self.node, self.held, self.owner = node, held, owner
        self.data: Tensor | None = None
        self.on_made: Callable[[], None] | None = None
        node.memories.append(weakref.ref(self))

    def overwrite(self, node: DeferredOp, held: dict[Source, Held]) -> None:
        self.node.memories.clear()  # autograd will refuse what it has saved of the old version
        self.node = node
        self.held.update(held)
        node.memories.append(weakref.ref(self))

    def make(self, cause: str | None, alone: bool = False) -> Tensor:
        """Unless `alone`, the tensors that it is made from are filled as well, where they live."""
        if self.data is None:
            if not alone:
                self.owner.note_whole(self.node, cause)
            with (
                thread_state(defers=False, is_busy=True),
                internals.outside_inference_mode(),
                internals.below_autograd(),
                internals.without_autocast(),
            ):
                _run(self, alone)
        assert self.data is not None
        return self.data


def _run(memory: DeferredMemory, alone: bool) -> None:
    nodes, held, data = _ancestors(memory.node), dict(memory.held), dict[DeferredOp, Tensor]()
    uses = Counter(
        read.node for node in nodes for read in node.reads if isinstance(read, DeferredRead)
    )
    may_wait = innermost_tape() is None

    def tensor_of(read: DeferredRead | Source) -> Tensor:
        if isinstance(read, Source):
            return held[read].tensor(may_wait) if read in held else read.remake()
        view = alias_in_op(viewed(data[read.node], read.node.layout, read.layout))
        return view.requires_grad_(read.node.needs_gradient)  # for a plan to count its gradient

    for node in nodes:
        with torch.set_grad_enabled(node.is_grad_enabled):
            result = node.settings.run(node.call, list(map(tensor_of, node.reads)), {})
            if node.overwrites:
                result = data[node.reads[0].node]  # type: ignore[union-attr]
            elif layout_of(result := results_of(result)[node.position]) != node.layout:
                result = laid_out(result, node.layout)
        data[node] = result
        if node is memory.node or not alone:
            _fill(node, result)
        for read in node.reads:
            if isinstance(read, DeferredRead):
                uses[read.node] -= 1
                if not uses[read.node]:
                    del data[read.node]
        allocator.make_room(internals.cpu_bytes(result))
    memory.data = result


def _fill(node: DeferredOp, data: Tensor) -> None:
    memories, node.memories = node.memories, []
    for memory in filter(None, (reference() for reference in memories)):
        memory.data, memory.held = data, {}
        if memory.on_made is not None:
            memory.on_made()


def _ancestors(last: DeferredOp) -> list[DeferredOp]:
    """With `last`, in the order in which they were written down."""
    found, waiting = {last}, [last]
    while waiting:
        for read in waiting.pop().reads:
            if isinstance(read, DeferredRead) and read.node not in found:
                found.add(read.node)
                waiting.append(read.node)
    return sorted(found, key=lambda node: node.order)
