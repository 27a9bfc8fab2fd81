"""Assembles one output of the model from its tiles, in memory or in a file."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from slimskip.backends.algorithms.slabs.executor import Index
from slimskip.backends.algorithms.slabs.spilling import reserve
from slimskip.backends.algorithms.tracing.trace import TraceValue
from slimskip.backends.buffers import extent_of
from slimskip.backends.frameworks import dtype_name
from slimskip.backends.runners import TileRunner
from slimskip.backends.structures import match
from slimskip.files import size_of, temporary_beside

_KINDS = ("whole numbers", "fractions", "complex numbers")
_WHOLE = 0
_QUIET_SECONDS = 2.0


def check_destination(out: Any, x: Any) -> None:
    if isinstance(out, str | os.PathLike):
        if os.path.lexists(out) or not Path(out).parent.is_dir():
            raise ValueError(
                "`out` must name a new file in a folder that exists. To overwrite one, open it "
                f"with `numpy.lib.format.open_memmap`. Received: out={str(out)!r}"
            )
    elif not all(hasattr(out, name) for name in ("shape", "dtype", "__setitem__")):
        raise TypeError(
            "`out` must be a writable array or the path of a new .npy file. "
            f"Received: out of type {type(out).__name__}"
        )
    elif _overlap(out, x):
        raise ValueError(
            "`out` must not share memory or a file with `x`, because later tiles read what "
            "earlier ones would overwrite. Received: the same storage for both"
        )


def _overlap(a: Any, b: Any) -> bool:
    files = [getattr(each, "filename", None) for each in (a, b)]
    if a is b or (files[0] and files[1] and Path(files[0]).resolve() == Path(files[1]).resolve()):
        return True
    first, second = extent_of(a), extent_of(b)
    return bool(first and second and first[0] < second[1] and second[0] < first[1])


def _kind(array: Any) -> int:
    """Each kind of number holds those before it."""
    name = dtype_name(array)
    return _WHOLE if "int" in name or name == "bool" else 2 if "complex" in name else 1


def place_dims(output: TraceValue, before: Sequence[int], after: Sequence[int]) -> dict[int, int]:
    """Where each of the image's dimensions goes when `per_tile` turns one shape into another."""
    dims = sorted(output.lines)
    channels_first = bool(dims) and dims[-1] == len(before) - 1
    extra = len(after) - len(before)
    for shift in (extra, 0) if channels_first else (0, extra):
        if all(0 <= d + shift < len(after) and after[d + shift] == before[d] for d in dims):
            return {dim: dim + shift for dim in dims}
    raise ValueError(
        "`per_tile` must keep the image's axes and their sizes; it may change, add or drop the "
        f"channels. Received: shape {tuple(after)} for a tile of shape {tuple(before)}"
    )


def full_shape(output: TraceValue, dims: dict[int, int], part: Sequence[int]) -> tuple[int, ...]:
    lengths = {new: output.shape[old] for old, new in dims.items()}
    return tuple(lengths.get(dim, size) for dim, size in enumerate(part))


class TiledResult:
    def __init__(
        self,
        runner: TileRunner,
        output: TraceValue,
        out: Any,
        per_tile: Callable[[Any], Any] | None,
    ) -> None:
        self._runner = runner
        self._output = output
        self._out = out
        self._per_tile = per_tile
        self._array: Any = None
        self._partial: Path | None = None
        self._dims: dict[int, int] = {}

    def add(self, tensor: Any, keep: Index, target: Index) -> None:
        is_empty = any(piece.start is not None and piece.start == piece.stop for piece in target)
        if is_empty and all(self._output.shape):
            return
        part = tensor[keep]
        before = tuple(part.shape)
        if self._per_tile is not None:
            part = self._per_tile(part)
            if not hasattr(part, "shape"):
                raise TypeError(f"`per_tile` must return a tensor. Received: {type(part).__name__}")
        if self._array is None:
            self._dims = place_dims(self._output, before, part.shape)
            self._open(full_shape(self._output, self._dims, part.shape), part)
        index, expected = [slice(None)] * len(self._array.shape), list(self._array.shape)
        for old, new in self._dims.items():
            index[new], expected[new] = target[old], before[old]
        if list(part.shape) != expected:
            raise ValueError(
                f"`per_tile` must treat all tiles alike, and give this one the shape "
                f"{tuple(expected)}. Received: shape {tuple(part.shape)}"
            )
        if _kind(self._array) == _WHOLE:
            self._check_range(part)
        self._runner.store(self._array, tuple(index), part)

    def _check_range(self, part: Any) -> None:
        """Every framework lets an integer that is too large wrap round."""
        dtype = dtype_name(self._array)
        if dtype_name(part) == dtype:
            return
        values = self._runner.to_numpy(part)
        if not np.can_cast(values.dtype, dtype) and (values.astype(dtype) != values).any():
            raise ValueError(
                f"`out` must hold the result's values, which reach from {values.min()} to "
                f"{values.max()}. Received: out.dtype={self._array.dtype}"
            )

    def _open(self, shape: tuple[int, ...], like: Any) -> None:
        if self._out is None:
            self._array = self._runner.allocate(shape, like)
        elif isinstance(self._out, str | os.PathLike):
            # The file gets its name when it is whole.
            self._partial = temporary_beside(Path(self._out))
            dtype = self._runner.to_numpy(like).dtype
            self._array = np.lib.format.open_memmap(self._partial, "w+", dtype, shape)
            with self._partial.open("r+b") as file:
                reserve(file, size_of(file), "the result", self._out, "or choose another `out`")
        elif tuple(self._out.shape) != shape:
            raise ValueError(
                f"`out` must have the result's shape, {shape}. "
                f"Received: out.shape={tuple(self._out.shape)}"
            )
        elif _kind(like) > _kind(self._out):
            raise ValueError(
                f"`out` must hold {_KINDS[_kind(like)]}, as the result ({like.dtype}) does; to "
                f"convert them, use `per_tile`. Received: out.dtype={self._out.dtype}"
            )
        else:
            self._array = self._out

    def finish(self) -> Any:
        if self._out is None:
            return self._runner.finish(self._array)
        if isinstance(self._array, np.memmap):
            self._array.flush()
        if self._partial is None:
            return self._out
        whole, self._partial, self._array = self._partial, None, None
        if os.path.lexists(self._out):
            raise FileExistsError(
                f"{self._out}: It was made during the run, and is left as it is. The result is in "
                f"{whole}."
            )
        whole.rename(self._out)
        return np.load(self._out, mmap_mode="r+")

    def discard(self) -> None:
        if self._partial is not None:
            self._array = None
            self._partial.unlink(missing_ok=True)


class Delivery(NamedTuple):
    """Where the user wants the results, and whether to show the way there."""

    out: Any
    per_tile: Callable[[Any], Any] | None
    progress: bool

    def open(
        self,
        stack: contextlib.ExitStack,
        runner: TileRunner,
        structure: Any,
        outputs: Sequence[TraceValue],
    ) -> list[TiledResult]:
        """`stack` removes any file that has not been finished."""
        outs = [None] * len(outputs) if self.out is None else match(structure, self.out)
        _check_distinct(outs)
        outputs = [replace(x, shape=x.shape_without(runner.padding.added)) for x in outputs]
        results = [
            TiledResult(runner, *pair, self.per_tile) for pair in zip(outputs, outs, strict=True)
        ]
        for result in results:
            stack.callback(result.discard)
        return results

    def bar(self, stack: contextlib.ExitStack, tiles: int) -> Any:
        from tqdm import tqdm

        bar = tqdm(total=tiles, unit="tile", delay=_QUIET_SECONDS, disable=not self.progress)
        return stack.enter_context(bar)


def _check_distinct(outs: Sequence[Any]) -> None:
    names = [
        os.path.realpath(out) if isinstance(out, str | os.PathLike) else id(out)
        for out in outs
        if out is not None
    ]
    if len(set(names)) < len(names):
        raise ValueError("Each result needs its own `out`. Received: the same one twice")
