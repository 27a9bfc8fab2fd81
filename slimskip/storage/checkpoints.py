"""`save` and `load`: one file for a tree of tensors, at the size of the bytes in use."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from slimskip import files
from slimskip.backends.frameworks import warn
from slimskip.files import PathLike
from slimskip.storage import attributes, objects, trees
from slimskip.storage.formats import pt, safetensors
from slimskip.storage.formats.layout import Layout, lay_out
from slimskip.storage.reading import read_views
from slimskip.storage.tensors import FrameworkName, TensorMaker, resolve_framework, view_of
from slimskip.storage.trees import Foreign, TorchValue, Trail
from slimskip.storage.views import View

PT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar")


def save(obj: object, path: PathLike) -> None:
    """Write nested dicts, lists and tuples of tensors and plain values to `path`.

    Sets and `argparse.Namespace` objects are containers too. Plain values are numbers, strings,
    bytes, paths, dtypes, devices, arrays of text, random generators and None.

    Only the bytes in use are written, and tensors that share memory still do after `load`. The
    suffix chooses the format: `.safetensors`, or `.pt` (also `.pth`, `.pth.tar`, `.tar`, `.ckpt`
    and `.bin`). An existing file is replaced in one step, once the new one is complete.
    """
    path = Path(path)
    with files.naming(path):
        if path.suffix.lower() not in (".safetensors", *PT_SUFFIXES):
            raise ValueError(
                f"The name must end in .safetensors or one of {', '.join(PT_SUFFIXES)}. "
                f"Received: {path.name!r}"
            )
        contents = Contents(obj)
        contents.write(path, as_safetensors=path.suffix.lower() == ".safetensors")


def load(
    path: PathLike, *, framework: FrameworkName | None = None, skip_unknown: bool = False
) -> Any:
    """Read a `.pt` or `.safetensors` file, without running any code from it.

    Tensors come back on the CPU as NumPy arrays, or as those of `framework`: "torch",
    "tensorflow" or "keras". Only torch's can have attributes.

    An object that is neither a dense tensor nor a plain value is an error. With `skip_unknown`,
    it is left out, or becomes None in a list or a tuple, and a warning names it.
    """
    target = resolve_framework(framework)
    make_tensor, made = TensorMaker(target), dict[int, object]()

    def convert(leaf: object, trail: Trail) -> object:
        if isinstance(leaf, Foreign):
            raise leaf.refusal(trail)
        if isinstance(leaf, TorchValue):
            if id(leaf) not in made:
                made[id(leaf)] = _in_torch(leaf) if target == "torch" else _without_torch(leaf)
            return made[id(leaf)]
        if not isinstance(leaf, View):
            return leaf
        state = trees.map_leaves(leaf.attributes, convert, trail) if target == "torch" else {}
        try:
            if framework is None:
                attributes.check_fits_an_array(leaf)
            return make_tensor(leaf, state)
        except ValueError as error:
            raise _at(trail, error) from None

    tree = read_views(Path(path), mapped=False, verify=True, skip_unknown=skip_unknown)
    with files.naming(path):
        return trees.map_leaves(tree, convert)


def _at(trail: Trail, error: ValueError) -> ValueError:
    return ValueError(f"{error} at {trees.name_of(trail)!r}" if trail else error)


def _in_torch(leaf: TorchValue) -> object:
    torch = sys.modules["torch"]
    try:
        if leaf.kind == "dtype":
            return getattr(torch, leaf.value)
        if leaf.kind == "Generator":
            state = torch.from_numpy(_without_torch(leaf))
            return torch.Generator(leaf.value[0]).set_state(state)
        return getattr(torch, leaf.kind)(leaf.value)
    except RuntimeError as error:
        raise ValueError(str(error)) from None


def _without_torch(leaf: TorchValue) -> object:
    return np.frombuffer(leaf.value[1], np.uint8).copy() if leaf.kind == "Generator" else leaf.value


class Contents:
    """A tree that is ready to be written: its tensors as views, and the layout of their bytes."""

    def __init__(self, obj: object) -> None:
        trees.check_size(obj)
        self.names: dict[View, str] = {}
        self._by_identity: dict[object, View] = {}
        self._by_object: dict[int, tuple[object, View | None]] = {}
        self.tree = trees.map_with_attributes(obj, self._take)
        self.layout: Layout = lay_out(self.names)

    def _take(self, leaf: object, trail: Trail) -> object:
        if isinstance(leaf, Foreign):
            raise leaf.refusal(trail)
        try:
            if isinstance(leaf, int | float | str):
                return trees.plain_value(leaf)
            if id(leaf) not in self._by_object:
                self._by_object[id(leaf)] = leaf, None if objects.is_text(leaf) else view_of(leaf)
            view = self._by_object[id(leaf)][1]
            if view is None:
                return trees.plain_leaf(leaf)
        except ValueError as error:
            raise _at(trail, error) from None
        view = self._by_identity.setdefault(view.identity, view)
        self.names.setdefault(view, trees.name_of(trail))
        return view

    def write(self, path: Path, *, as_safetensors: bool) -> None:
        warn_of_copies(path, self.layout, self.names.__getitem__)
        with files.replacing(path) as file:
            if as_safetensors:
                safetensors.write(file, self.tree, self.layout, self.names)
            else:
                pt.write(file, self.tree, self.layout)


def warn_of_copies(path: Path, layout: Layout, name_of: Callable[[View], str]) -> None:
    if separated := layout.separated:
        pairs = [f"{name_of(a)!r} and {name_of(b)!r}" for a, b in separated[:5]]
        more = f" and {len(separated) - 5} more pairs" if len(separated) > 5 else ""
        warn(
            f"{path}: {'; '.join(pairs)}{more} overlap in a way that a compact file cannot "
            "express. They are stored as separate copies, and will not share memory after "
            "loading. To keep the link, also save the tensor that they are views of.",
            stacklevel=4,
        )
