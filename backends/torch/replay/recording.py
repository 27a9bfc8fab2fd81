"""Writing ops down as they run, and deciding which of their results can be made again."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from slimskip.backends.torch import internals
from slimskip.backends.torch.internals import version_of
from slimskip.backends.torch.replay import conditions, storages
from slimskip.backends.torch.replay.storages import Entry, Hooks
from slimskip.backends.torch.replay.traits import (
    BLANK,
    CUSTOM,
    UNTRACKED,
    UNUSUAL,
    WRITTEN,
    Traits,
    argument,
)
from slimskip.backends.torch.replay.values import Call, Read, Value, layout_of, results_of

SHARDED = "it crosses the border of a unit whose weights are freed between the passes"
EXPOSED = "NumPy shares it, or it was written out of torch's sight"

# An argument's position or name, its position in a list or else -1, the tensor, and its storage.
Given = tuple[Any, int, Tensor, Entry]

_order = itertools.count()
_STRIDED = torch.strided


def has_storage(tensor: Tensor) -> bool:
    kind = type(tensor)
    own_ops = kind is not Tensor and kind is not nn.Parameter and internals.has_own_ops(kind)
    return tensor.layout is _STRIDED and not own_ops and not tensor.is_nested


def is_usual(tensor: Tensor) -> bool:
    """Whether a storage and a layout say all there is to say of it."""
    return not (tensor.is_conj() or tensor.is_neg() or tensor.is_quantized or tensor.is_meta)


def in_custom_function() -> bool:
    return not torch.is_grad_enabled() and not internals.forward_mode_enabled()


class Recording:
    """`hooks` are the saved-tensor hooks round it, through which whatever it keeps has to go."""

    def __init__(self, hooks: Hooks | None) -> None:
        self.hooks = hooks
        self.entries: dict[int, Entry] = {}
        self._weights: dict[int, Entry] = {}  # read since the last border

    def entry_of(self, tensor: Tensor) -> Entry:
        storage = tensor.untyped_storage()
        entry = self.entries.get(id(storage))
        if entry is None:
            entry = self.new_entry(storage, 0)
            self.note_input(entry)
        elif entry.value is not None and (
            version_of(tensor) > entry.writes or not storage.resizable()
        ):
            self.pin(entry, EXPOSED)
        return entry

    def new_entry(self, storage: torch.UntypedStorage, writes: int) -> Entry:
        entry = Entry(storage, self.forget)
        entry.key, entry.size, entry.writes, entry.saved = (
            id(storage),
            storage.nbytes(),
            writes,
            False,
        )
        entry.value = entry.obstacle = entry.views = None
        self.entries[entry.key] = entry
        return entry

    def forget(self, entry: Entry) -> None:
        if self.entries.get(entry.key) is entry:
            del self.entries[entry.key]

    def pin(self, entry: Entry, obstacle: str) -> None:
        """From here on the storage may hold anything. Earlier readers still get what they got."""
        if entry.value is not None:
            self._overwrite(entry, None, obstacle)
            self.note_pin(entry)

    def _overwrite(self, entry: Entry, value: Value | None, obstacle: str | None) -> None:
        if entry.value is not None:
            entry.value.tensor, entry.value.holdable = None, False
            entry.obstacle = obstacle
        entry.value, entry.views = value, None
        if value is None and entry.saved and (storage := entry()) is not None:
            entry.kept = storage

    def record(self, traits: Traits, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given, obstacle = self.look_at(args, kwargs)
        touches = traits.is_foreign or obstacle is not None
        if not torch.is_grad_enabled():
            custom = in_custom_function()
            obstacle, touches = CUSTOM if custom else UNTRACKED, touches or custom
        obstacle = obstacle or traits.obstacle
        if traits.name == "clone" and not args[0].requires_grad:
            obstacle = obstacle or BLANK
        if traits.is_foreign:
            self._look_for_border()
        if touches:
            for *_, entry in given:
                self.pin(entry, obstacle or WRITTEN)

        run, target = traits.run, None
        if (
            traits.draws
            and not obstacle
            and (traits.dropout is None or argument(traits.dropout, args, kwargs))
        ):
            if (generator := conditions.generator_of(traits, args, kwargs)) is None:
                obstacle = "its random generator cannot be read"
            else:
                run = conditions.Draw(traits, generator)
        if traits.statistics and (not traits.is_batch_norm or args[5]):
            statistics = [argument(place, args, kwargs) for place in traits.statistics]
            self.prepare_writes(statistics, WRITTEN)
            given = [each for each in given if not any(each[2] is x for x in statistics)]
            template = [None if any(x is y for y in statistics) else x for x in args]
        else:
            template = list(args)
        if traits.writes and not obstacle:
            target = given[0][3]
            if traits.fills and target.obstacle is BLANK and storages.covers_storage(args[0]):
                self._start_afresh(target, args[0])
            if target.value is None:
                obstacle, target = target.obstacle or WRITTEN, None
        written: Sequence[Entry] = ()
        if obstacle and (traits.writes or traits.writes_all):
            places = [argument(place, args, kwargs) for place in traits.writes]
            written = self.prepare_writes(args if traits.writes_all else places, obstacle)

        call = None if obstacle else self.call_of(run, template, kwargs, given)
        if call and traits.is_product:
            call.flags = conditions.product_flags(args[0].is_cpu)
        result = run(*args, **kwargs)
        made = self.take_results(result, call, obstacle, target, given)
        self.note_op(traits, args, given, made or written, result, call)
        return result

    def look_at(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Given], Any]:
        """The tensors among the arguments, and an obstacle if one of them is unusual."""
        given: list[Given] = []
        obstacle = None
        for place, each in [*enumerate(args), *kwargs.items()] if kwargs else enumerate(args):
            if isinstance(each, Tensor):
                found: Any = ((-1, each),)
            elif type(each) is list or type(each) is tuple:
                found = [item for item in enumerate(each) if isinstance(item[1], Tensor)]
            else:
                continue
            for inner, tensor in found:
                if not has_storage(tensor):
                    obstacle = UNUSUAL
                    continue
                given.append((place, inner, tensor, self.entry_of(tensor)))
                obstacle = obstacle if is_usual(tensor) else UNUSUAL
        return given, obstacle

    def call_of(
        self, run: Any, args: list[Any], kwargs: dict[str, Any], given: Sequence[Given]
    ) -> Call:
        reads: list[Read] = []
        kwargs = kwargs.copy() if kwargs else kwargs
        for place, inner, tensor, entry in given:
            layout, value = layout_of(tensor), entry.value
            if value is None:
                value = entry.fixed_view(tensor, layout, self.hooks)
                self._weights[entry.key] = entry
            reads.append((place, inner, value, layout))
            into: Any = args if type(place) is int else kwargs
            if inner < 0:
                into[place] = None
            else:
                into[place] = [*into[place][:inner], None, *into[place][inner + 1 :]]
        return Call(run, args, kwargs, reads, next(_order))

    def prepare_writes(self, arguments: Sequence[Any], obstacle: str) -> list[Entry]:
        """Before writes that will not be replayed. Returns the storages."""
        tensors = [x for x in results_of(arguments) if isinstance(x, Tensor) and has_storage(x)]
        entries = list({id(entry): entry for entry in map(self.entry_of, tensors)}.values())
        for entry in entries:
            self.pin(entry, obstacle)
            self.note_copy(storages.copy_for_readers(entry()))  # type: ignore[arg-type]
            entry.views = None
        return entries

    def _start_afresh(self, entry: Entry, tensor: Tensor) -> None:
        """A blank buffer that is about to be filled whole, as dropout's mask is."""
        storages.copy_for_readers(tensor.untyped_storage())
        shape, strides, _, dtype = layout = layout_of(tensor)
        options = {"dtype": dtype, "device": tensor.device}
        call = Call(torch.empty_strided, [shape, strides], options, [], next(_order))
        entry.value, entry.writes = Value(call, 0, layout), version_of(tensor)
        self.note_fresh(entry)

    def take_results(
        self,
        result: Any,
        call: Call | None,
        obstacle: str | None,
        target: Entry | None,
        given: Sequence[Given],
    ) -> list[Entry]:
        """The storages that the call made or, if it is replayable, overwrote."""
        made = []
        for position, tensor in enumerate(
            (result,) if type(result) is Tensor else results_of(result)
        ):
            if not isinstance(tensor, Tensor):
                continue
            if not has_storage(tensor):  # it may hold, and later write, what it was made from
                for *_, entry in given:
                    self.pin(entry, UNUSUAL)
                continue
            storage = tensor.untyped_storage()
            known = self.entries.get(id(storage))
            if known is None:
                entry = self.new_entry(storage, version_of(tensor))
                if call is not None and is_usual(tensor):
                    entry.value = Value(call, position, layout_of(tensor))
                else:
                    entry.obstacle = obstacle or UNUSUAL
                made.append(entry)
            elif known is target and known not in made:
                self._overwrite(known, Value(call, position, layout_of(tensor)), None)
                known.writes = max(known.writes, version_of(tensor)) + 1
                made.append(known)
        if call is not None and len(made) > 1:
            call.siblings = [weakref.ref(entry.value) for entry in made if entry.value]
        return made

    def _look_for_border(self) -> None:
        """FSDP empties a unit's weights when it leaves the unit, so no replay may lead back in."""
        storages_read = [(entry, entry()) for entry in self._weights.values()]
        emptied = [(e, s) for e, s in storages_read if s is not None and s.nbytes() < e.size]
        if not emptied:
            return
        for entry, storage in emptied:
            storages.forget_readers(storage)
            self.note_emptied(entry)
        self._weights.clear()
        for entry in list(self.entries.values()):
            self.pin(entry, SHARDED)

    def close(self) -> None:
        for entry in self.entries.copy().values():
            entry.views = None
        self.entries.clear()
        self._weights.clear()

    # A recording that is to be planned also keeps an account of the step.

    def note_op(
        self,
        traits: Traits,
        args: Sequence[Any],
        given: Sequence[Given],
        made: Sequence[Entry],
        result: Any,
        call: Call | None,
    ) -> None: ...

    def note_input(self, entry: Entry) -> None: ...

    def note_pin(self, entry: Entry) -> None: ...

    def note_fresh(self, entry: Entry) -> None: ...

    def note_emptied(self, entry: Entry) -> None: ...

    def note_copy(self, size: int) -> None: ...
