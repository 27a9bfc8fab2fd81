"""The safetensors container, and the metadata that adds nesting and shared memory to it."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import IO, Any

from slimskip import files
from slimskip.backends import buffers
from slimskip.backends.buffers import Bytes
from slimskip.backends.frameworks import warn
from slimskip.storage import checks, trees
from slimskip.storage.checks import expect
from slimskip.storage.dtypes import BYTE, DTYPES, DType, dtype_named
from slimskip.storage.formats.layout import Block, Layout, arranged_as_one_view
from slimskip.storage.views import View, contiguous_strides, pieces, stored_view

VERSION = 1
METADATA = "__metadata__"
_FLAGS = ("requires_grad", "parameter", "is_array")
_BLOCK = "slimskip.block."
_BY_CODE = {dtype.safetensors: dtype for dtype in DTYPES.values() if dtype.safetensors}


@dataclass(frozen=True)
class Entry:
    dtype: DType
    shape: tuple[int, ...]

    @staticmethod
    def holding(dtype: DType, shape: tuple[int, ...]) -> "Entry":
        """safetensors has no complex128, which therefore becomes pairs of float64."""
        return Entry(dtype, shape) if dtype.safetensors else Entry(DTYPES["float64"], (*shape, 2))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size


@dataclass(frozen=True)
class Header:
    entries: dict[str, Entry]  # in the order of their data
    offsets: dict[str, int]  # from the start of the file
    metadata: dict[str, Any]
    raw: Bytes


def widest_first(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """The format allows no gaps, so only this order keeps every entry aligned."""
    return dict(sorted(entries.items(), key=lambda item: -item[1].dtype.size))


def encode_header(entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> bytes:
    described: dict[str, object] = {METADATA: metadata} if metadata else {}
    start = 0
    for name, entry in entries.items():
        described[name] = {
            "dtype": entry.dtype.safetensors,
            "shape": entry.shape,
            "data_offsets": [start, start + entry.nbytes],
        }
        start += entry.nbytes
    text = _compact_json(described).encode()
    text += b" " * (-(len(text) + 8) % buffers.ALIGNMENT)
    checks.check_header_size(len(text))
    return len(text).to_bytes(8, "little") + text


def _compact_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def read_header(file: IO[bytes]) -> Header:
    size = files.size_of(file)
    length = int.from_bytes(files.read_bytes(file, 0, 8).tobytes(), "little")
    checks.check_header_size(length)
    raw = files.read_bytes(file, 0, 8 + length)
    described = checks.parse_json(raw[8:].tobytes(), "The header")
    metadata = expect(described.pop(METADATA, None) or {}, dict, "The metadata")
    found = []
    for name, record in described.items():
        record = expect(record, dict, "An entry of the header")
        code = expect(record.get("dtype"), str, "An entry's dtype")
        if code not in _BY_CODE:
            raise ValueError(
                f"The dtype must be one of {', '.join(_BY_CODE)}. Received: {code!r:.40}"
            )
        entry = Entry(_BY_CODE[code], checks.expect_shape(record.get("shape"), "An entry's shape"))
        found.append((checks.expect_counts(record.get("data_offsets"), "Offsets"), name, entry))
    entries, offsets, position = {}, {}, 0
    for stated, name, entry in sorted(found):
        if stated != (position, position + entry.nbytes):
            raise ValueError(
                f"The offsets of {name!r:.80} do not fit its shape. Received: {stated}"
            )
        entries[name], offsets[name] = entry, len(raw) + position
        position += entry.nbytes
    if len(raw) + position != size:
        problem = "is truncated" if size < len(raw) + position else "has bytes after its data"
        raise ValueError(
            f"The file {problem}: its header describes {len(raw) + position:,} bytes. "
            f"Received: {size:,} bytes"
        )
    return Header(entries, offsets, metadata, raw)


def write(file: IO[bytes], tree: object, layout: Layout, names: Mapping[View, str]) -> None:
    entries: dict[str, Entry] = {}
    blocks: dict[str, Block] = {}
    records: dict[View, dict[str, object]] = {}
    for number, block in enumerate(layout.blocks):
        # Other readers see an entry under a tensor's name only if it is exactly that tensor.
        if arranged := arranged_as_one_view(block):
            block, view = arranged
            name, entry = names[view] or "tensor", Entry.holding(view.dtype, view.shape)
        else:
            dtype = block.dtype or BYTE
            name = f"{_BLOCK}{number}"
            entry = Entry.holding(dtype, (block.nbytes // dtype.size,))
        name = name.encode(errors="replace").decode()
        while name in entries or name == METADATA:
            name += f"#{number}"
        entries[name], blocks[name] = entry, block
        records |= _describe_views(name, block)
    numbers = {view: number for number, view in enumerate(records)}
    for view, record in records.items():
        if state := {name: trees.to_json(x, numbers) for name, x in view.attributes.items()}:
            record["attributes"] = state
    described = {
        "version": VERSION,
        "tensors": list(records.values()),
        "tree": trees.to_json(tree, numbers),
    }
    if shapes := {name: entry.shape for name, entry in entries.items() if name.startswith(_BLOCK)}:
        described["blocks"] = shapes
    entries = widest_first(entries)
    # accelerate and transformers refuse a file that has metadata but no "format".
    file.write(encode_header(entries, {"format": "pt", "slimskip": _compact_json(described)}))
    for name in entries:
        write_block(file, blocks[name])


def _describe_views(entry: str, block: Block) -> Iterable[tuple[View, dict[str, object]]]:
    for view, place in block.places.items():
        record: dict[str, object] = {
            "entry": entry,
            "dtype": view.dtype.name,
            "shape": view.shape,
            "strides": [stride // view.dtype.size for stride in place.strides],
            "offset": place.offset // view.dtype.size,
        }
        record |= {flag: True for flag in _FLAGS if getattr(view, flag)}
        if view.subclass:
            record["subclass"] = view.subclass
        yield view, record


def write_block(file: IO[bytes], block: Block) -> None:
    file.write(bytes(block.padding))
    for piece in pieces(block.source):
        file.write(piece.data)


def read(file: IO[bytes], fetch: Callable[[int, int], Bytes], path: object) -> Any:
    """The file's tree, with views of the buffers that `fetch(offset, size)` returns."""
    header = read_header(file)
    described = None
    if "slimskip" in header.metadata:
        text = expect(header.metadata["slimskip"], str, "The metadata")
        described = checks.parse_json(text, "The metadata")
        checks.check_version(described.get("version"), VERSION)
    buffers = {
        name: fetch(header.offsets[name], entry.nbytes) for name, entry in header.entries.items()
    }
    if described is not None:
        if "tree" not in described:
            raise ValueError('The metadata has no "tree".')
        listed = expect(described.get("tensors"), list, "The metadata's tensors")
        records = [expect(record, dict, "A tensor in the metadata") for record in listed]
        shapes = expect(described.get("blocks", {}), dict, "The metadata's blocks")
        if (changed := _first_change(header.entries, records, shapes)) is None:
            return trees.from_json(described["tree"], _read_views(records, buffers))
        warn(
            f"{path}: Another program has changed, added or removed {changed!r:.80} since slimskip "
            "described this file. It is read as a flat dict of the tensors that it holds now, "
            "without its nesting, ties, attributes and plain values.",
            stacklevel=5,
        )
    return {
        name: stored_view(buffers[name], e.dtype, 0, e.shape, contiguous_strides(e.shape, 1))
        for name, e in header.entries.items()
    }


def _first_change(
    entries: Mapping[str, Entry], records: list[dict[str, Any]], shapes: Mapping[str, Any]
) -> str | None:
    """An entry that is not what `write` would have made for these tensors, in these blocks."""
    for name, entry in entries.items():
        if shapes.get(name, list(entry.shape)) != list(entry.shape):
            return name
    users = defaultdict(list)
    for record in records:
        users[expect(record.get("entry"), str, "A tensor's entry")].append(record)
    names = {**entries, **users}
    return next((name for name in names if not _suits(name, entries.get(name), users[name])), None)


def _suits(name: str, entry: Entry | None, records: list[dict[str, Any]]) -> bool:
    if entry is None or not records:
        return False
    dtypes = [dtype_named(record.get("dtype")) for record in records]
    if name.startswith(_BLOCK):
        is_uniform = len(set(dtypes)) == 1 and not entry.nbytes % dtypes[0].size
        return entry.dtype == (Entry.holding(dtypes[0], ()).dtype if is_uniform else BYTE)
    for dtype, record in zip(dtypes, records, strict=True):
        shape = checks.expect_shape(record.get("shape"), "A tensor's shape")
        strides = checks.expect_counts(record.get("strides"), "A tensor's strides")
        steps = zip(shape, strides, contiguous_strides(shape, 1), strict=False)
        is_row_major = 0 in shape or all(size == 1 or step == usual for size, step, usual in steps)
        if is_row_major and entry == Entry.holding(dtype, shape):
            return True
    return False


def _read_views(records: list[dict[str, Any]], buffers: Mapping[str, Bytes]) -> list[View]:
    views = [_read_view(record, buffers) for record in records]
    for view, record in zip(views, records, strict=True):  # an attribute may be any of the views
        state = expect(record.get("attributes", {}), dict, "A tensor's attributes")
        view.attributes.update({name: trees.from_json(x, views) for name, x in state.items()})
    return views


def _read_view(record: dict[str, Any], buffers: Mapping[str, Bytes]) -> View:
    arrangement = (record.get(key) for key in ("offset", "shape", "strides"))
    view = stored_view(buffers[record["entry"]], dtype_named(record["dtype"]), *arrangement)
    flags: dict[str, Any] = {flag: record.get(flag) is True for flag in _FLAGS}
    subclass = expect(record.get("subclass", ""), str, "A tensor's subclass")
    return replace(view, subclass=subclass or None, **flags)
