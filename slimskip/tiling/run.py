"""`tiled`: checks its arguments, gets a cover and runs it."""

import contextlib
import itertools
import math
import numbers
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from slimskip.backends.algorithms.slabs.padding import PAD_MODES, Padding, PadMode
from slimskip.backends.algorithms.tracing.trace import TraceValue
from slimskip.backends.runners import TileRunner, call_of, choose_runners, default_axes
from slimskip.backends.sizes import parse_bytes
from slimskip.backends.structures import flatten, rebuild
from slimskip.layers.checks import check_choice, check_count, check_flag
from slimskip.tiling.choice import Limits, Staged, choose, cover_within, in_stages
from slimskip.tiling.cover import Cover
from slimskip.tiling.cover_search import MAX_TILES_PER_AXIS, CoverSearch
from slimskip.tiling.results import Delivery, TiledResult, check_destination, full_shape, place_dims
from slimskip.tiling.seams import Seams

ran_tiles = threading.Event()  # tells the profiler that a step needs no advice to tile


def tiled(
    model: Callable[..., Any],
    x: Any,
    *,
    tile_size: int | Sequence[int] | None = None,
    max_bytes: int | str | None = None,
    halo: int | Sequence[int] | None = None,
    pad: int | Sequence[int] | None = None,
    pad_mode: PadMode = "reflect",
    per_tile: Callable[[Any], Any] | None = None,
    out: Any = None,
    axes: Sequence[int] | None = None,
    device: Any = None,
    progress: bool = True,
    scratch: str | os.PathLike[str] | None = None,
) -> Any:
    """`model(x)`, borders included, computed one tile at a time and without gradients.

    Args:
        model: A torch module, a Keras model, or a function of tensors.
        x: A tensor or an array on the host, which may be memory-mapped. The result is of its kind.
            A tuple, a list or a dict holds several, the image first.
        tile_size: The most input pixels that a tile covers along each axis, without its halo.
        max_bytes: Instead of `tile_size`: the most memory to take where the model runs, with the
            result if that is made there. It may be a text such as "2GiB".
        halo: Use this many input pixels round each tile, and do not check that they suffice.
        pad: Pad the end of each axis to a multiple of this, and crop the result to match.
        pad_mode: Fill the padding by mirroring ("reflect") or with the last pixel ("edge").
        per_tile: Applied to each finished part of the result, as in `lambda y: y.argmax(1)`.
            It must treat each pixel on its own.
        out: An array to fill, or the path of a new .npy file.
        axes: The dimensions of `x` to cut. Defaults to all but batch and channels.
        device: Where tiles are sent. Defaults to where the model's weights are.
        progress: Whether a run that takes over two seconds shows a bar on stderr.
        scratch: The folder for temporary files, if `max_bytes` calls for any.

    Raises:
        ValueError: If no cut can be exact, naming the layer; or if `max_bytes` is too small,
            with the least that would do.
    """
    if not callable(model):
        raise TypeError(f"`model` must be callable. Received: {type(model).__name__}")
    is_single = hasattr(x, "shape")
    arrays = [x] if is_single else flatten(x)
    for array in arrays or [x]:
        if not all(hasattr(array, name) for name in ("shape", "dtype", "__getitem__")):
            raise TypeError(
                f"`x` must be a tensor or an array, or hold some. Received: {type(array).__name__}"
            )
    if halo is not None and not is_single:
        raise ValueError("`halo` is for a single input. Received: an `x` that holds arrays")
    if scratch is not None and not Path(scratch).is_dir():
        raise ValueError(f"`scratch` must be a folder that exists. Received: {scratch!r}")
    if per_tile is not None and not callable(per_tile):
        raise TypeError(f"`per_tile` must be callable. Received: {type(per_tile).__name__}")
    if (tile_size is None) == (max_bytes is None):
        raise ValueError(
            "Give exactly one of `tile_size` and `max_bytes`. "
            f"Received: tile_size={tile_size!r}, max_bytes={max_bytes!r}"
        )
    budget = None if max_bytes is None else _check_budget(max_bytes)
    check_flag("progress", progress)
    check_choice("pad_mode", pad_mode, PAD_MODES)
    if not all(shape := tuple(arrays[0].shape)):
        raise ValueError(f"`x` must not be empty. Received: x.shape={shape}")
    runner, *_ = runners = choose_runners(model, x, device)
    usual = default_axes(runner.channels_last, model, len(shape))
    axes = _check_axes(usual if axes is None else axes, shape)
    if pad is not None:
        multiples = _per_axis("pad", pad, axes, least=1)
        for each, array in zip(runners, arrays, strict=True):
            if len(array.shape) == len(shape):
                own = {axis: n for axis, n in multiples.items() if array.shape[axis] == shape[axis]}
                each.padding = Padding(array.shape, own, pad_mode)
        shape = runner.padding.shape
    halos = None if halo is None else _per_axis("halo", halo, axes, least=0)
    sizes = {} if tile_size is None else _per_axis("tile_size", tile_size, axes, least=1)
    for axis, size in sizes.items():
        if shape[axis] > size * MAX_TILES_PER_AXIS:
            raise ValueError(
                f"An axis can have at most {MAX_TILES_PER_AXIS:,} tiles; use larger ones. "
                f"Received: tile_size={tile_size!r} for a length of {shape[axis]}"
            )
    for destination, array in itertools.product(flatten(out), arrays):
        check_destination(destination, array)

    def result_bytes(outputs: Sequence[TraceValue]) -> int:
        is_counted = out is None and runner.result_shares_device
        return _result_bytes(runner, outputs, per_tile) if is_counted else 0

    limits = Limits(sizes, budget, result_bytes)
    if not is_single:
        chosen: Cover | Staged = in_stages(call_of(model, x), runners, axes, limits)
    elif halos is None:
        chosen = choose(model, runner, axes, limits)
    else:
        search = CoverSearch(runner, shape, axes, halos)
        search.warn_if_uncut(chosen := cover_within(search, limits), sizes)
        because = f": {search.doubt}" if search.doubt else ". Without it, `tiled` is exact."
        warnings.warn(
            f"With an explicit `halo`, the result is unverified and may differ from the whole "
            f"image's{because}",
            stacklevel=2,
        )
    ran_tiles.set()
    delivery = Delivery(out, per_tile, progress)
    if isinstance(chosen, Staged):
        return chosen.stages.run(chosen.schedule, delivery, scratch)
    return _run(runner, replace(chosen, padded=runner.padding.added), delivery)


def _check_budget(max_bytes: Any) -> int:
    count: Any = parse_bytes(max_bytes) if isinstance(max_bytes, str) else max_bytes
    is_number = isinstance(count, numbers.Real) and not isinstance(count, bool)
    if not (is_number and 1 <= count < math.inf):
        raise ValueError(
            '`max_bytes` must be a positive number, or a text such as "2GiB". '
            f"Received: max_bytes={max_bytes!r}"
        )
    return int(count)


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _check_axes(axes: Any, shape: tuple[int, ...]) -> list[int]:
    rank = len(shape)
    if isinstance(axes, range) and not axes:
        raise ValueError(
            "`x` must have a batch, channels and at least one more dimension, or `axes` must say "
            f"which to cut. Received: x.shape={shape}"
        )
    listed = list(axes) if isinstance(axes, Sequence) else []
    valid = listed and all(_is_integer(axis) and -rank <= axis < rank for axis in listed)
    if not valid or len({axis % rank for axis in listed}) < len(listed):
        raise ValueError(
            f"`axes` must list different dimensions of `x`. "
            f"Received: axes={axes!r}, x.shape={shape}"
        )
    return [int(axis) % rank for axis in listed]


def _per_axis(name: str, value: Any, axes: Sequence[int], least: int) -> dict[int, int]:
    listed = list(value) if isinstance(value, Sequence) else [value] * len(axes)
    if len(listed) != len(axes):
        raise ValueError(
            f"`{name}` must be an integer, or one for each of the {len(axes)} axes. "
            f"Received: {name}={value!r}"
        )
    return {axis: check_count(name, n, least) for axis, n in zip(axes, listed, strict=True)}


def _result_bytes(
    runner: TileRunner, outputs: Sequence[TraceValue], per_tile: Callable[[Any], Any] | None
) -> int:
    if per_tile is None:
        return sum(output.nbytes for output in outputs)
    total = 0
    for number, output in enumerate(outputs):
        small = [min(n, 2) if dim in output.lines else n for dim, n in enumerate(output.shape)]
        with runner.running():
            part = runner.to_numpy(per_tile(runner.blank_output(number, small)))
        shape = full_shape(output, place_dims(output, small, part.shape), part.shape)
        total += math.prod(shape) * part.itemsize
    return total


def _run(runner: TileRunner, cover: Cover, delivery: Delivery) -> Any:
    expected = [cover.output_shape(output) for output in cover.outputs]
    results: list[TiledResult] = []
    structure, seams = None, Seams(cover, runner.to_numpy)
    with contextlib.ExitStack() as stack:
        stack.enter_context(runner.running())
        bar = delivery.bar(stack, len(cover))
        for tile, (source, parts) in enumerate(cover):
            nested = runner.call(source)
            if not results:
                structure = rebuild(nested, itertools.count())
                results = delivery.open(stack, runner, structure, cover.outputs)
            tensors = flatten(nested)
            shapes = [tuple(tensor.shape) for tensor in tensors]
            if shapes != expected:
                raise ValueError(
                    f"A tile of shape {cover.tile_shape} should give {expected}: `tiled` needs "
                    f"results whose size follows the input's, also with `halo=`. Received: {shapes}"
                )
            seams.check(tile, tensors, [keep for keep, _ in parts])
            for number, result in enumerate(results):
                result.add(tensors[number], *parts[number])
            del nested, tensors  # before the next tile needs the room
            bar.update()
        return rebuild(structure, (result.finish() for result in results))
