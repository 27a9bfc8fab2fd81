"""torch's zip format, written and read without torch.

torch.save needs each storage whole in memory, so a strided view would first have to be copied.
Writing the archive here lets it stream, and spares NumPy and TensorFlow users the import.
"""

import functools
import itertools
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import IO

from slimskip import files
from slimskip.backends.buffers import Bytes
from slimskip.storage import checks
from slimskip.storage.dtypes import BYTE
from slimskip.storage.formats import archives, legacy_pt
from slimskip.storage.formats.layout import Block, Layout, lay_out
from slimskip.storage.formats.pickles import writing
from slimskip.storage.formats.pickles.nodes import FunctionCall, Name, StorageId
from slimskip.storage.formats.pickles.reading import Pickle
from slimskip.storage.formats.safetensors import write_block
from slimskip.storage.trees import TorchValue
from slimskip.storage.views import View, stored_view

_NEWEST_ARCHIVE_VERSION = 10
# A zip record costs about 200 bytes. So if a storage splits into many small blocks, they share one
# record.
_SMALL_BLOCK, _MANY_BLOCKS = 1024, 32

Records = Mapping[str, list[Block]]
Arrangement = tuple[int, tuple[int, ...], tuple[int, ...]]  # offset, shape and strides


def write(file: IO[bytes], tree: object, layout: Layout) -> None:
    records, calls = _records(layout), dict[View, FunctionCall]()
    for key, blocks in records.items():
        dtype, size, location = blocks[0].dtype, _size(blocks), blocks[0].source.location
        if dtype and dtype.torch_storage:
            storage = StorageId(f"torch.{dtype.torch_storage}", key, location, size // dtype.size)
        else:
            storage = StorageId("torch.storage.UntypedStorage", key, location, size)
        calls |= {view: _rebuilding(view, storage, at) for view, at in _arrangements(blocks)}
    _write_archive(file, writing.dumps(tree, calls), records)


class Rewrite:
    """A .pt file with its tensors' bytes laid out anew, and all else in its pickle as it was.

    `whole` has the storages that something other than a dense tensor uses. They stay as they are.
    So does the format, since a pickle from before torch 1.6 may hold what a zip file cannot.
    """

    def __init__(self, pickled: Pickle) -> None:
        self._pickled = pickled
        self.whole = {s.id.key: s.buffer for s in pickled.storages if not (s.view and s.span)}
        moved = [(s, s.view) for s in pickled.storages if s.view and s.id.key not in self.whole]
        first: dict[object, View] = {}
        self.views = {storage: first.setdefault(view.identity, view) for storage, view in moved}
        self.layout = lay_out(first.values())

    def write(self, file: IO[bytes]) -> None:
        records, changes = _records(self.layout, self.whole), {}
        places: dict[View, tuple[str, int, Arrangement]] = {}
        for key, blocks in records.items():
            size = _size(blocks)
            places |= {view: (key, size, at) for view, at in _arrangements(blocks)}
        counts = {storage.id.key: storage.id.count for storage in reversed(self._pickled.storages)}
        for storage, view in self.views.items():
            assert storage.span and storage.dtype
            key, size, arrangement = places[view]
            moved = replace(storage.id, key=key, count=size // storage.dtype.size)
            changes[storage.span] = (moved, *arrangement)
            counts[key] = moved.count
        for key, buffer in self.whole.items():
            records[key] = [Block(stored_view(buffer, BYTE, 0, [len(buffer)], [1]), {})]
        pickled = writing.spliced(self._pickled, changes)
        if self._pickled.is_legacy:
            legacy_pt.write(file, pickled, records, counts)
        else:
            _write_archive(file, pickled, records)


def _records(layout: Layout, taken: Collection[str] = ()) -> dict[str, list[Block]]:
    groups: dict[object, list[Block]] = defaultdict(list)
    for block in layout.blocks:
        is_small = 0 < block.nbytes < _SMALL_BLOCK and block.dtype
        groups[(block.source.allocation, block.dtype) if is_small else block].append(block)
    records = [
        record
        for group in groups.values()
        for record in ([group] if len(group) >= _MANY_BLOCKS else [[block] for block in group])
    ]
    keys = (key for key in map(str, itertools.count()) if key not in taken)
    return dict(zip(keys, records, strict=False))


def _size(blocks: list[Block]) -> int:
    return sum(block.nbytes for block in blocks)


def _arrangements(blocks: list[Block]) -> Iterator[tuple[View, Arrangement]]:
    start = 0
    for block in blocks:
        for view, place in block.places.items():
            strides = tuple(stride // view.dtype.size for stride in place.strides)
            yield view, ((start + place.offset) // view.dtype.size, view.shape, strides)
        start += block.nbytes


def _rebuilding(view: View, storage: StorageId, arrangement: Arrangement) -> FunctionCall:
    learns = view.requires_grad and not view.parameter
    arguments: tuple[object, ...] = (storage, *arrangement, learns, OrderedDict())
    call = FunctionCall("torch._utils._rebuild_tensor_v2", arguments)
    if storage.kind.endswith("UntypedStorage"):
        dtype = TorchValue("dtype", view.dtype.name)
        call = FunctionCall("torch._utils._rebuild_tensor_v3", (*arguments, dtype))
    state = (view.attributes,) if view.attributes else ()
    if view.parameter:
        function = "torch._utils._rebuild_parameter" + "_with_state" * len(state)
        return FunctionCall(function, (call, view.requires_grad, OrderedDict(), *state))
    if state:
        inner = (Name(call.function), Name(view.subclass or "torch.Tensor"), call.arguments)
        return FunctionCall("torch._tensor._rebuild_from_type_v2", (*inner, *state))
    return call


def _write_archive(file: IO[bytes], pickled: bytes, records: Records) -> None:
    checks.check_header_size(len(pickled))
    with zipfile.ZipFile(file, "w") as archive:

        def open_record(name: str, size: int) -> IO[bytes]:
            return archives.open_aligned(archive, file.tell(), f"archive/{name}", size)

        for name, data in (("data.pkl", pickled), ("byteorder", b"little"), ("version", b"3\n")):
            with open_record(name, len(data)) as record:
                record.write(data)
        for key, blocks in records.items():
            with open_record(f"data/{key}", _size(blocks)) as record:
                for block in blocks:
                    write_block(record, block)


def read(file: IO[bytes], fetch: Callable[[int, int], Bytes], *, verify: bool) -> Pickle:
    """Its tensors are views of the buffers that `fetch(offset, size)` returns."""
    records = {info.filename.partition("/")[2]: info for info in archives.records_of(file)}
    if "constants.pkl" in records:
        raise ValueError("This is a TorchScript program; save its state_dict instead.")
    if any(info.compress_type != zipfile.ZIP_STORED for info in records.values()):
        raise ValueError("The archive is compressed, so torch.save did not write it.")
    if sum(info.file_size for info in records.values()) > files.size_of(file):
        raise ValueError("The file is damaged: its records claim more bytes than it has.")

    def locate(name: str, verify: bool) -> tuple[int, int]:
        if name not in records:
            raise ValueError(f"This is not a whole .pt file: it lacks the record {name!r:.80}.")
        return archives.locate(file, records[name], verify=verify)

    def read_small(name: str) -> bytes:
        if name in records:
            checks.check_header_size(records[name].file_size)
        return files.read_bytes(file, *locate(name, verify=True)).tobytes()

    if "byteorder" in records and read_small("byteorder") != b"little":
        raise ValueError("The file is big-endian; open it with torch.load and save it again.")
    if "version" in records and (version := read_small("version").strip()).isdigit():
        checks.check_version(int(version), _NEWEST_ARCHIVE_VERSION)
    storage_bytes = functools.cache(lambda key: fetch(*locate(f"data/{key}", verify)))
    return Pickle(read_small("data.pkl"), storage_bytes)
