"""Opening a file of any format as a tree with views as its tensors."""

import functools
from pathlib import Path
from typing import IO, Any

import numpy as np

from slimskip import files
from slimskip.backends.buffers import Bytes
from slimskip.storage import trees
from slimskip.storage.formats import archives, arrays, legacy_pt, pt, safetensors
from slimskip.storage.formats.pickles.reading import Pickle, as_leaf
from slimskip.storage.skipping import without_foreign


def read_views(
    path: Path, *, mapped: bool, verify: bool = False, skip_unknown: bool = False
) -> Any:
    """The tree, read into memory or mapped read-only. It is within the limits of size."""
    found = read_unchecked(path, mapped=mapped, verify=verify)
    tree = found.tree if isinstance(found, Pickle) else found
    with files.naming(path):
        trees.check_size(tree)
        if skip_unknown:
            tree = without_foreign(tree, path)
        return trees.map_with_attributes(tree, lambda leaf, _: as_leaf(leaf))


def read_unchecked(path: Path, *, mapped: bool, verify: bool) -> Any:
    """The `Pickle` of a .pt file, and the tree of any other."""
    with files.naming(path), files.open_regular(path) as file:
        kind = format_of(file)
        if kind in ("npy", "npz"):
            if not mapped:
                raise ValueError(f"This is a .{kind} file; open it with numpy.load.")
            return arrays.read_npy(file) if kind == "npy" else arrays.read_npz(file, verify=verify)
        fetch = functools.partial(files.read_bytes, file)
        if mapped:
            fetch = functools.partial(_slice, np.memmap(file, np.uint8, "r"))
        if kind == "pt":
            return pt.read(file, fetch, verify=verify)
        if kind == "legacy_pt":
            return legacy_pt.read(file, fetch)
        return safetensors.read(file, fetch, path)


def _slice(whole: Bytes, offset: int, size: int) -> Bytes:
    return whole[offset : offset + size]


def format_of(file: IO[bytes]) -> str:
    """Told from the contents, since suffixes such as .bin and .ckpt say nothing."""
    file.seek(0)
    start = file.read(9)
    if start[8:] == b"{" and (start[4:8] == bytes(4) or not start.startswith(archives.MAGIC)):
        return "safetensors"
    if start.startswith(archives.MAGIC):
        names = (info.filename for info in archives.records_of(file))
        return "npz" if all(name.endswith(".npy") for name in names) else "pt"
    if start.startswith(arrays.MAGIC):
        return "npy"
    if start.startswith(b"\x80"):
        if legacy_pt.MAGIC in start + file.read(legacy_pt.MAGIC_END - len(start)):
            return "legacy_pt"
        raise ValueError(
            "This is a pickle that torch.save did not write, or it is truncated. If you trust it, "
            "open it with the library that wrote it."
        )
    raise ValueError(
        f"This is not a .pt or .safetensors file, or it is truncated. Received: it starts {start!r}"
    )
