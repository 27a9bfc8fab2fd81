"""torch's zip format, written and read without torch.

torch.save needs each storage whole in memory, so a strided view would first have to be copied.
Writing the archive here lets it stream, and spares NumPy and TensorFlow users the import.
"""

import functools
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any

from slimskip import files
from slimskip.files import Bytes
from slimskip.storage import checks
from slimskip.storage.checksum import crc32_of_file
from slimskip.storage.formats import pickles
from slimskip.storage.formats.layout import Block, Layout
from slimskip.storage.formats.pickles import Call, StorageId
from slimskip.storage.formats.safetensors import write_block
from slimskip.storage.trees import TorchValue
from slimskip.storage.views import View

MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # magic, ..., lengths of the name and of the extra field
_ZIP64_EXTRA_BYTES = 20
_NEWEST_ARCHIVE_VERSION = 10


def write(file: IO[bytes], tree: object, layout: Layout) -> None:
    tensors: dict[View, Call] = {}
    for number, block in enumerate(layout.blocks):
        tensors |= _rebuilding_calls(str(number), block)
    pickled = pickles.dumps(tree, tensors)
    checks.check_header_size(len(pickled))
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in (("data.pkl", pickled), ("byteorder", b"little"), ("version", b"3\n")):
            with _open_record(archive, file.tell(), name, len(data)) as record:
                record.write(data)
        for number, block in enumerate(layout.blocks):
            with _open_record(archive, file.tell(), f"data/{number}", block.nbytes) as record:
                write_block(record, block)


def _rebuilding_calls(key: str, block: Block) -> dict[View, Call]:
    dtype, location = block.dtype, block.source.location
    if dtype and dtype.torch_storage:
        storage = StorageId(
            f"torch.{dtype.torch_storage}", key, location, block.nbytes // dtype.size
        )
    else:
        storage = StorageId("torch.storage.UntypedStorage", key, location, block.nbytes)
    calls = {}
    for view, place in block.places.items():
        strides = tuple(stride // view.dtype.size for stride in place.strides)
        arguments: tuple[object, ...] = (storage, place.offset // view.dtype.size, view.shape)
        arguments += (strides, view.requires_grad and not view.parameter, OrderedDict())
        if dtype and dtype.torch_storage:
            call = Call("torch._utils._rebuild_tensor_v2", arguments)
        else:
            arguments += (TorchValue("dtype", view.dtype.name),)
            call = Call("torch._utils._rebuild_tensor_v3", arguments)
        if view.parameter:
            call = Call(
                "torch._utils._rebuild_parameter", (call, view.requires_grad, OrderedDict())
            )
        calls[view] = call
    return calls


def _open_record(archive: zipfile.ZipFile, position: int, name: str, size: int) -> IO[bytes]:
    """A record whose data is aligned, as torch.load(mmap=True) needs."""
    info = zipfile.ZipInfo(f"archive/{name}")
    large = size >= 1 << 30
    header_end = position + _LOCAL_HEADER.size + len(info.filename) + 4 + large * _ZIP64_EXTRA_BYTES
    padding = -header_end % files.ALIGNMENT
    info.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
    return archive.open(info, "w", force_zip64=large)


def read(file: IO[bytes], fetch: Callable[[int, int], Bytes], *, verify: bool) -> Any:
    """The file's tree, with views of the buffers that `fetch(offset, size)` returns."""
    try:
        with zipfile.ZipFile(file) as archive:
            records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise ValueError(f"The file is truncated or damaged ({error}).") from None
    if any(info.compress_type != zipfile.ZIP_STORED for info in records.values()):
        if "constants.pkl" in records:
            raise ValueError("This is a TorchScript program; save its state_dict instead.")
        raise ValueError("The archive is compressed, so torch.save did not write it.")
    size = files.size_of(file)
    if sum(info.file_size for info in records.values()) > size:
        raise ValueError("The file is damaged: its records claim more bytes than it has.")

    def locate(name: str, verify: bool) -> tuple[int, int]:
        if name not in records or not 0 <= records[name].header_offset < size:
            raise ValueError(f"This is not a whole .pt file: it lacks the record {name!r:.80}.")
        info = records[name]
        local_header = files.read_bytes(file, info.header_offset, _LOCAL_HEADER.size)
        magic, *lengths = _LOCAL_HEADER.unpack(local_header.data)
        start = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
        if magic != MAGIC or start + info.file_size > size:
            raise ValueError(f"The file is damaged at the record {name!r:.80}.")
        # torch.save can be told to skip checksums, and then writes zero.
        if verify and info.CRC and crc32_of_file(file, start, info.file_size) != info.CRC:
            raise ValueError(f"The file was altered: the record {name!r:.80} fails its checksum.")
        return start, info.file_size

    def read_small(name: str) -> bytes:
        if name in records:
            checks.check_header_size(records[name].file_size)
        return files.read_bytes(file, *locate(name, verify=True)).tobytes()

    if "byteorder" in records and read_small("byteorder") != b"little":
        raise ValueError("The file is big-endian; open it with torch.load and save it again.")
    if "version" in records and (version := read_small("version").strip()).isdigit():
        checks.check_version(int(version), _NEWEST_ARCHIVE_VERSION)
    storage_bytes = functools.cache(lambda key: fetch(*locate(f"data/{key}", verify)))
    return pickles.loads(read_small("data.pkl"), storage_bytes)
