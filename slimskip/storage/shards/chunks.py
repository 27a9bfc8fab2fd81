"""From whatever `write_shards` is given to chunks: named views whose first axis counts samples."""

import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from slimskip import files
from slimskip.storage import attributes
from slimskip.storage.dtypes import DTYPES, DType
from slimskip.storage.shards.index import check_field_name
from slimskip.storage.tensors import is_a, view_of
from slimskip.storage.views import View

UNNAMED_FIELD = "data"
# The dtypes of Python's numbers. A field of them takes the first that holds them all.
INFERRED = [DTYPES[name] for name in ("int64", "uint64", "float64")]
_EXACT_IN_FLOAT64 = 2**53

Chunk = dict[str, View]


class Chunks:
    """`total` is the number of samples, if that is known before they are read.

    `typed` has the fields that have come with a dtype of their own, and not as mere numbers.
    """

    def __init__(
        self, data: Any, folder: Path, names: Sequence[str] | None, batched: bool | None
    ) -> None:
        self._names = [names] if isinstance(names, str) else names
        self._items: Iterable[Any] = data
        self.typed: set[str] = set()
        self._folder, self._batched, self.total = folder, batched, None
        if isinstance(data, Mapping) or _is_tuple_of_fields(data):
            with files.naming(folder):
                chunk = self._chunk(data, 0, is_batch=True)
                self._items, self._batched, self.total = [chunk], True, common_length(chunk)
        elif isinstance(data, str | bytes) or view_of(data) or not _holds_items(data):
            raise TypeError(
                '`data` must be a dict such as {"x": array}, a tuple of arrays, a dataset, or an '
                f"iterable of batches. Received: a {type(data).__name__}"
            )
        elif not isinstance(data, Iterable):
            self._items = (data[index] for index in range(len(data)))
            self._batched = is_a(data, "keras.utils", "PyDataset") if batched is None else batched
            self.total = None if self._batched else len(data)
        elif batched is None and _gives_batches(data):
            self._batched = True

    def __iter__(self) -> Iterator[Chunk]:
        # `enumerate` would hold each item until the next one has been made.
        return map(self._next, self._items, itertools.count())

    def _next(self, item: object, number: int) -> Chunk:
        with files.naming(self._folder):
            if self._batched is None:
                self._batched = _is_batch(item)
            return self._chunk(item, number, self._batched)

    def _chunk(self, item: Any, number: int, is_batch: bool) -> Chunk:
        fields = _fields_of(item)
        if not fields:
            raise ValueError(
                f'Each chunk must be a dict such as {{"x": array}}, or a tuple of arrays. '
                f"Received: an empty {type(item).__name__} as chunk {number}"
            )
        if self._names is not None:
            if len(set(self._names)) != len(fields) or len(self._names) != len(fields):
                raise ValueError(
                    f"`names` must have one distinct name for each of the {len(fields)} fields. "
                    f"Received: names={self._names!r}"
                )
            fields = dict(zip(self._names, fields.values(), strict=True))
        chunk = {}
        for name, value in fields.items():
            with files.naming(f"Field {check_field_name(name)!r}"):
                chunk[name] = _batch_of(value) if is_batch else _batch_of_one(value)
            if not isinstance(value, list | tuple | numbers.Number):
                self.typed.add(name)
        return chunk


def common_length(views: Mapping[str, View]) -> int:
    lengths = {name: view.shape[0] for name, view in views.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"Fields must be of equal length, to stay paired. Received: {listed(lengths)}"
        )
    return next(iter(lengths.values()))


def listed(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name!r}: {value}" for name, value in values.items())


def _is_tuple_of_fields(data: object) -> bool:
    return isinstance(data, tuple) and any(map(view_of, data))


def _holds_items(data: object) -> bool:
    return isinstance(data, Iterable) or (hasattr(data, "__len__") and hasattr(data, "__getitem__"))


def _gives_batches(data: Any) -> bool:
    if is_a(data, "torch.utils.data", "DataLoader"):
        return data.batch_sampler is not None
    if specs := getattr(data, "element_spec", None):  # `tf.data` leaves a batch's size open
        return all(spec.shape[:1].as_list() == [None] for spec in _fields_of(specs).values())
    return is_a(data, "keras.utils", "PyDataset")


def _is_batch(item: object) -> bool:
    """An image with its mask looks just like a batch of three rows, so that is never guessed."""
    if isinstance(item, Mapping):
        return True
    if isinstance(item, list | tuple) and not all(
        _view(x).shape for x in _fields_of(item).values()
    ):
        return False
    raise ValueError(
        "Say whether each item is a batch or one sample, with batched=True or batched=False. "
        f"Received: an iterable that gives a {type(item).__name__}"
    )


def _fields_of(item: Any) -> dict[Any, Any]:
    """A tuple's fields are named by their places, and those of a dict inside it as in "1.mask"."""
    if isinstance(item, Mapping):
        return dict(item)
    if not isinstance(item, list | tuple):
        return {UNNAMED_FIELD: item}
    fields: dict[str, Any] = {}
    for place, value in zip(getattr(item, "_fields", itertools.count()), item, strict=False):
        if isinstance(value, Mapping):
            fields |= {f"{place}.{key}": inner for key, inner in value.items()}
        else:
            fields[str(place)] = value
    return fields


def _batch_of(value: object) -> View:
    if not (view := _view(value)).shape:
        raise ValueError(
            "It must be an array or tensor whose first axis counts samples. If each item is one "
            "sample, pass batched=False. Received: a scalar"
        )
    return view


def _batch_of_one(value: object) -> View:
    view = _view(value)
    return replace(view, shape=(1, *view.shape), strides=(view.nbytes, *view.strides))


def _view(value: Any) -> View:
    _refuse_attributes(value)
    if view := view_of(value):
        return view
    is_array = isinstance(value, list | tuple) or hasattr(value, "__array_interface__")
    if (is_array or isinstance(value, numbers.Number)) and (view := view_of(_exact_array(value))):
        return view
    raise ValueError(f"It must be an array, a tensor or a number. Received: {type(value).__name__}")


def _refuse_attributes(value: object) -> None:
    if isinstance(value, list | tuple):
        if value and not isinstance(value[0], numbers.Number):
            for each in value:
                _refuse_attributes(each)
    elif getattr(value, "__dict__", None) and (view := view_of(value)):
        attributes.check_field(view)


def _exact_array(values: Any) -> Any:
    """NumPy turns integers into floats, with fewer digits, if no signed type holds them all."""
    array = np.asarray(values)
    if array.dtype.kind == "O" and (large := [x for x in array.flat if _is_beyond_64_bits(x)]):
        raise _no_dtype(large[0])
    if array.dtype.kind not in "fc" or not (np.abs(array) >= np.float64(_EXACT_IN_FLOAT64)).any():
        return array
    exact = np.asarray(values, dtype=object)
    given = [np.asarray(x).item() for x in exact.flat]  # each may be a tensor without axes
    if all(isinstance(x, int) for x in given):
        if min(given) < 0 and max(given) >= 2**63:
            raise _no_dtype(f"{max(given)}, beside negative numbers")
        return np.array(given, np.int64 if min(given) < 0 else np.uint64).reshape(array.shape)
    for original, rounded in zip(given, array.ravel().tolist(), strict=True):
        if isinstance(original, int) and original != rounded:
            raise _no_dtype(f"{original}, beside fractional numbers")
    return array


def _is_beyond_64_bits(value: object) -> bool:
    return isinstance(value, int) and not -(2**63) <= value < 2**64


def widened(bits: Any, old: DType, new: DType) -> Any:
    """The bits of the same numbers in a later dtype of `INFERRED`."""
    values = bits.view(old.name)
    wide = values.astype(new.name)
    fits = wide < float(np.iinfo(old.name).max + 1) if new.name == "float64" else values >= 0
    if (lost := values[np.where(fits, wide, 0).astype(old.name) != values]).size:
        others = "fractional numbers" if new.name == "float64" else "numbers of 2**63 or more"
        raise _no_dtype(f"{lost[0]}, beside {others}")
    return wide.view(new.raw)


def _no_dtype(received: object) -> ValueError:
    return ValueError(
        "No dtype holds all its numbers exactly; pass an array of the dtype that you want. "
        f"Received: {received}"
    )
