"""Writing ops down as they run, and deciding which of their results can be made again."""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from slimskip.backends import allocator
from slimskip.backends.algorithms.planning.summary import InnerPlan
from slimskip.backends.torch import internals
from slimskip.backends.torch.internals import version_of
from slimskip.backends.torch.ops.traits import (
    BLANK,
    UNUSUAL,
    WRITTEN,
    Traits,
    argument,
)
from slimskip.backends.torch.replay import conditions, storages
from slimskip.backends.torch.replay.draws import Draw, KeptDraw
from slimskip.backends.torch.replay.holding.layouts import covers_storage, layout_of, shared
from slimskip.backends.torch.replay.holding.packing import Hooks
from slimskip.backends.torch.replay.holding.streams import Streams, card_of
from slimskip.backends.torch.replay.storages import Entry, storage_of
from slimskip.backends.torch.replay.tracking import StorageTracker, in_custom_function
from slimskip.backends.torch.replay.values import RecordedOp, Value, results_of

SHARDED = "it crosses the border of a unit whose weights are freed between the passes"
CHOICE = "an index, a mask or a maximum depends on its last bits, which a GPU may not repeat"
MOVED = "it was copied from another device"
REFILLED = "it was made from a buffer that is read and written in turn"
LOOKED_UP = "it is a few rows of a table that would take long to check for changes"

# An argument's position or name, its position in a list or else -1, the tensor, and its storage.
Given = tuple[Any, int, Tensor, Entry]

_LARGE_TABLE = 1 << 26  # bytes
_FEW_ROWS = 1 / 16
_WORTH_REPORTING = 1 << 16  # bytes of new tensors, to the allocator
_NO_TENSORS = {int, float, bool, type(None)}
_NO_OPTIONS: dict[str, Any] = {}


def _is_discrete(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _may_vary(value: Value | None) -> bool:
    return value is not None and value.call is not None and value.call.may_vary


def _crosses_devices(given: Sequence[Given], options: dict[str, Any]) -> bool:
    """Whether replaying a copy would lead into another device, which has a plan of its own."""
    source, target = given[-1][3], options.get("device") or given[0][3].device
    return source.value is not None and source.device != target


def _is_sparse_lookup(given: Sequence[Given]) -> bool:
    (*_, table, entry), *indices = given
    if entry.value is not None or table.nbytes < _LARGE_TABLE:
        return False
    return sum(index.numel() for *_, index, _ in indices) < _FEW_ROWS * len(table)


class Recording(StorageTracker):
    def __init__(self, hooks: Hooks | None) -> None:
        super().__init__(hooks)
        self.streams, self.headroom = Streams(), allocator.Headroom()
        self._weights: dict[int, Entry] = {}  # read since the last border
        self._refilled: set[Entry] = set()  # written while a replay had yet to read them
        self._may_vary = False  # whether any call so far may
        self._allocated = 0  # on a CPU, since the allocator was last told

    def record(self, traits: Traits, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._allocated >= _WORTH_REPORTING:
            self.headroom.make_room(self._allocated)
            self._allocated = 0
        given, obstacle = self.look_at(args, kwargs, traits.takes_tensors)
        if self._may_vary and conditions.needs_exact_input(traits, args):
            self.keep_if_varying(given)
        run, template, target = traits.run, list(args), None
        if obstacle or not traits.is_simple or not torch.is_grad_enabled():
            obstacle = self._find_obstacle(traits, args, given, obstacle)
            if traits.copies and not obstacle and _crosses_devices(given, kwargs):
                obstacle = MOVED
            if not obstacle and conditions.draws(traits, args, kwargs):
                run = conditions.drawing(traits, args, kwargs)
            if traits.statistics and (not traits.is_batch_norm or args[5]):
                statistics = [argument(place, args, kwargs) for place in traits.statistics]
                self.prepare_writes(statistics, WRITTEN)
                left_out = set(map(id, statistics))
                given = [each for each in given if id(each[2]) not in left_out]
                template = [None if id(each) in left_out else each for each in args]
            if traits.writes or traits.writes_all:
                target, obstacle = self.find_target(traits, args, kwargs, given, obstacle)

        if traits.looks_up and not obstacle and _is_sparse_lookup(given):
            obstacle = LOOKED_UP
        call = None if obstacle else self.call_of(run, template, kwargs, given, traits.is_pointwise)
        if call and traits.may_vary and conditions.may_vary(traits, args):
            call.may_vary = self._may_vary = True
        result = run(*args, **kwargs) if kwargs else run(*args)
        if self._refilled and call and not target and self._is_worth_keeping(result, given):
            call, obstacle = None, REFILLED
        made = self.take_results(result, call, obstacle, target, given)
        self.note_op(traits, args, given, made, result, call)
        return result

    def _is_worth_keeping(self, result: Any, given: Sequence[Given]) -> bool:
        """Whether it is smaller than the copy that a replay may need after the next write."""
        copied = sum(entry.size for *_, entry in given if entry in self._refilled)
        made = (x.nbytes for x in results_of(result) if isinstance(x, Tensor) and storage_of(x))
        return copied > 0 and self.function is None and sum(made) < copied

    def _find_obstacle(
        self, traits: Traits, args: Sequence[Any], given: Sequence[Given], obstacle: str | None
    ) -> str | None:
        """Why the op will not be replayed. If it may write its arguments unseen, they are kept."""
        untracked = self.untracked_reason()
        if untracked and in_custom_function():
            obstacle = untracked
        elif traits.is_foreign:
            obstacle = traits.obstacle
        if traits.is_foreign:
            self._look_for_border()
        if obstacle:
            for *_, entry in given:
                self.pin(entry, obstacle)
            return obstacle
        if untracked:
            return untracked
        if self.in_visible_function():  # whose probation shows what fills a buffer
            is_known = traits.obstacle is BLANK and "empty" not in traits.name
            return None if is_known else traits.obstacle
        return BLANK if traits.name == "clone" and not args[0].requires_grad else traits.obstacle

    def find_target(
        self,
        traits: Traits,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        given: Sequence[Given],
        obstacle: str | None,
    ) -> tuple[Entry | None, str | None]:
        """For an op that writes: the storage, if the write can be replayed, or else why not."""
        if not obstacle:
            target = given[0][3]
            if traits.fills and target.obstacle is BLANK and covers_storage(args[0]):
                self._start_afresh(target, args[0])
            # Hooks would have been given what was saved before this write.
            if target.value is not None and not (target.saved and self.hooks):
                return target, None
            obstacle = target.obstacle or WRITTEN
        places = [argument(place, args, kwargs) for place in traits.writes]
        self.prepare_writes(args if traits.writes_all else places, obstacle)
        return None, obstacle

    def look_at(
        self, args: Sequence[Any], kwargs: dict[str, Any], takes_tensors: Sequence[bool] = ()
    ) -> tuple[list[Given], str | None]:
        """The tensors among the arguments, and an obstacle if one of them is unusual."""
        given: list[Any] = []
        placed: Iterable[tuple[Any, Any]] = enumerate(args)
        if takes_tensors:
            placed = itertools.compress(placed, takes_tensors)
        for place, each in (*placed, *kwargs.items()) if kwargs else placed:
            kind = type(each)
            if kind is Tensor or (kind not in _NO_TENSORS and isinstance(each, Tensor)):
                given.append((place, -1, each, self.entry_of(each)))
            elif kind is list or kind is tuple:
                for inner, item in enumerate(each):
                    if isinstance(item, Tensor):
                        given.append((place, inner, item, self.entry_of(item)))
        if self._may_vary:
            self.keep_if_varying([each for each in given if _is_discrete(each[2])])
        for each in given:
            if each[3] is None or not each[3].usual:
                return [each for each in given if each[3] is not None], UNUSUAL
        return given, None

    def keep_if_varying(self, given: Sequence[Given]) -> None:
        """A last bit can flip a comparison, and backward must follow the choice that was made."""
        for *_, entry in given:
            if entry is not None and _may_vary(entry.value):
                self.pin(entry, CHOICE)

    def call_of(
        self,
        run: Any,
        args: list[Any],
        kwargs: dict[str, Any],
        given: Sequence[Given],
        is_pointwise: bool = False,
    ) -> RecordedOp:
        holes, reads = [], []
        kwargs = kwargs.copy() if kwargs else _NO_OPTIONS
        for place, inner, tensor, entry in given:
            layout, value = layout_of(tensor), entry.value
            if value is None:
                value, size = entry.read(tensor, layout, self.hooks)
                self.note_copy(size)
                self._weights[entry.key] = entry
            holes.append((place, inner, layout))
            reads.append(value)
            into: Any = args if type(place) is int else kwargs
            if inner < 0:
                into[place] = None
            else:
                into[place] = [*into[place][:inner], None, *into[place][inner + 1 :]]
        # Some kernels ask whether gradients are on, as they are in a replay.
        if not (is_pointwise or torch.is_grad_enabled() or isinstance(run, Draw | KeptDraw)):
            run = partial(conditions.without_gradients, run)
        settings = conditions.present_settings(not given or given[0][2].is_cpu, is_pointwise)
        call = RecordedOp(run, tuple(args), kwargs, shared(*holes), reads, settings)
        call.may_vary = self._may_vary and any(map(_may_vary, reads))
        return call

    def prepare_writes(self, arguments: Sequence[Any], obstacle: str) -> None:
        """Before writes that will not be replayed."""
        for tensor in results_of(arguments):
            if isinstance(tensor, Tensor) and (entry := self.entry_of(tensor)) is not None:
                self.pin(entry, obstacle)
                if size := storages.copy_for_readers(tensor.untyped_storage()):
                    self.note_copy(size)
                    self._refilled.add(entry)
                entry.views = None

    def _start_afresh(self, entry: Entry, tensor: Tensor) -> None:
        """A blank buffer that is about to be filled whole, as dropout's mask is."""
        storages.copy_for_readers(tensor.untyped_storage())
        shape, strides, _, dtype = layout = layout_of(tensor)
        options = {"dtype": dtype, "device": tensor.device}
        call = RecordedOp(torch.empty_strided, (shape, strides), options)
        entry.value, entry.writes = Value(call, 0, layout), version_of(tensor)
        self.note_fresh(entry)

    def take_results(
        self,
        result: Any,
        call: RecordedOp | None,
        obstacle: str | None,
        target: Entry | None,
        given: Sequence[Given],
    ) -> list[Entry]:
        """The storages that the call made or, if it is replayable, overwrote."""
        made = []
        results = (result,) if type(result) is Tensor else results_of(result)
        for position, tensor in enumerate(results):
            if not isinstance(tensor, Tensor):
                continue
            if (storage := storage_of(tensor)) is None:  # it may hold what it was made from
                for *_, entry in given:
                    self.pin(entry, UNUSUAL)
                continue
            known = self.known_entry(storage)
            if (card := card_of(tensor)) is not None and not internals.is_fake(tensor):
                self.streams.note(card)
            if known is None:
                entry = self.new_entry(storage, tensor)
                self._allocated += internals.cpu_bytes(tensor)
                if call is not None and entry.usual:
                    entry.value = Value(call, position, layout_of(tensor))
                else:
                    entry.obstacle = obstacle or UNUSUAL
                made.append(entry)
            elif known is target and known not in made:
                known.overwrite(Value(call, position, layout_of(tensor)))
                known.writes = max(known.writes, version_of(tensor)) + 1
                made.append(known)
        if self.probation:
            for value in filter(None, (entry.value for entry in made)):
                self.probation.watch(results[value.position])
            for *_, tensor, _ in given:
                self.probation.mark_again(tensor)
        if call is not None and len(made) > 1:
            call.siblings = [weakref.ref(entry.value) for entry in made if entry.value]
        return made

    def _look_for_border(self) -> None:
        """FSDP empties a unit's weights when it leaves the unit, so no replay may lead back in."""
        storages_read = [(entry, entry.storage()) for entry in self._weights.values()]
        emptied = [(e, s) for e, s in storages_read if s is not None and s.nbytes() < e.size]
        if not emptied:
            return
        for entry, storage in emptied:
            storages.forget_readers(storage)  # it is filled again before backward reads it
            self.note_emptied(entry)
        self._weights.clear()
        for entry in list(self.entries.values()):
            self.pin(entry, SHARDED)

    def close(self) -> None:
        super().close()
        self._refilled.clear()
        self._weights.clear()

    # A recording that is to be planned also keeps an account of the step.

    def note_op(
        self,
        traits: Traits,
        args: Sequence[Any],
        given: Sequence[Given],
        made: Sequence[Entry],
        result: Any,
        call: RecordedOp | None,
    ) -> None: ...

    def note_function(self, given: dict[Entry, Tensor]) -> None: ...

    def note_reason(self, entry: Entry, reason: str) -> None: ...

    def note_slice(self, tensor: Tensor) -> None: ...

    def note_lasting(self, entry: Entry) -> None: ...

    def note_inner_plan(self, plan: InnerPlan) -> None: ...

    def note_fresh(self, entry: Entry) -> None: ...

    def note_emptied(self, entry: Entry) -> None: ...
