"""A pass through the kernels, written down once and then run as a flat list of calls.

Preparing a launch costs the host many times what the launch does, and a GPU would wait for it. So a
pass first runs on stand-ins for its tensors. Each allocation, launch and framework call becomes one
line of a Python function. Each buffer is dropped after its last use, and the small ones that only
kernels see share one workspace. The sizes in those lines are formulas (see `sizes`), so the
function serves every input that picks the same kernels.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from slimskip.backends.kernels.runtime import execution
from slimskip.backends.kernels.runtime.launch import (
    DTYPES,
    VECTOR_BYTES,
    Array,
    InPlace,
    Launch,
    Launcher,
    Multiple,
    New,
    dense_strides,
    is_compiled_in,
    leaves,
    map_leaves,
    value_of,
)
from slimskip.backends.kernels.runtime.sizes import Evaluate, Size, Trace, define, listed
from slimskip.backends.torch.kernel_runner import TorchRunner, describe

Tensors = Sequence[Tensor | None]
Watch = Callable[[Tensor], None]

# The workspace lasts for the whole pass, so a larger buffer there would raise the peak.
_LARGEST_SCRATCH = 1 << 20
_SCRATCH_ALIGNMENT = 256


@dataclasses.dataclass(frozen=True, eq=False)
class StandIn:
    """A tensor of a pass that is being recorded. Kernels take only one that has an `array`."""

    number: int
    array: Array | None

    def __repr__(self) -> str:
        return f"t{self.number}"

    @property
    def described(self) -> Array:
        assert self.array is not None
        return self.array

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.described.shape


class _Line(NamedTuple):
    source: str
    used: Sequence[StandIn]
    # A buffer that lies in the workspace needs no "allocate" or "address" line. One that a
    # framework's "call" uses cannot lie there.
    kind: Literal["allocate", "address", "launch", "call"] = "call"


def sizes_of(features: Sequence[Tensor]) -> list[int]:
    """What may differ between the runs of one recording: all but the number of channels."""
    return [size for each in features for size in (*each.shape[:-1], *each.stride())]


class LaunchRecorder:
    """A `Runner` for stand-ins.

    A recording's inputs are `features` of any size, then `fixed` tensors, and then `opaque` ones,
    which only framework calls read.
    """

    def __init__(
        self, runner: TorchRunner, features: Sequence[Tensor], fixed: Tensors, opaque: Tensors
    ) -> None:
        self._runner, self._trace = runner, Trace(sizes_of(features))
        self._lines: list[_Line] = []
        self._launches: list[Launch] = []
        self._launchers: list[Launcher] = []
        self._names: dict[str, Any] = {"empty": torch.empty_strided, "device": runner.device}
        self._names |= {name: getattr(torch, name) for name in DTYPES}
        self._count = 0
        self._addressed: set[StandIn] = set()
        sizes = iter(self._trace.inputs)
        self.inputs: list[StandIn | None] = []
        for tensor in features:
            dtype, shape, strides, alignment = describe(tensor, runner.device)
            shape = (*(next(sizes) for _ in shape[1:]), shape[-1])
            self.inputs.append(self._add(dtype, shape, [next(sizes) for _ in strides], alignment))
        for each in fixed:
            self.inputs.append(None if each is None else self._add(*describe(each, runner.device)))
        self.inputs += [None if each is None else self._add() for each in opaque]

    def shape(self, tensor: StandIn) -> tuple[Any, ...]:
        return tensor.shape

    def dtype(self, tensor: StandIn) -> str:
        return tensor.described.dtype

    def run(self, launcher: Launcher, *operands: Any, **settings: Any) -> list[StandIn]:
        tensors = [
            self.new(each) if type(each) is New else each.tensor if type(each) is InPlace else each
            for each in operands
        ]
        used = [each for each in tensors if each is not None]
        for each in used:
            if each not in self._addressed:
                self._addressed.add(each)
                self._lines.append(_Line(f"p{each.number} = {each}.data_ptr()", [each], "address"))
        self._launchers.append(launcher)
        for launch in launcher(*(each and each.described for each in tensors), **settings):
            if all(launch.grid):
                arguments = ", ".join(map(_source, launch.arguments))
                line = f"launches[{len(self._launches)}]({launch.grid}, stream, {arguments})"
                self._lines.append(_Line(line, used, "launch"))
                self._launches.append(launch)
        pairs = zip(operands, tensors, strict=True)
        return [tensor for operand, tensor in pairs if type(operand) in (New, InPlace)]

    def new(self, new: New) -> StandIn:
        strides = _strides_for(new)
        made = self._add(new.dtype, new.shape, strides)
        sizes = f"{listed(new.shape)}, {listed(strides)}"
        line = f"{made} = empty({sizes}, dtype={new.dtype}, device=device)"
        self._lines.append(_Line(line, [made], "allocate"))
        return made

    def call(
        self, function: Callable[..., Any], *arguments: Any, results: Sequence[New | None] = ()
    ) -> list[StandIn]:
        """`function` gets tensors and None. Each `New` among its results has to be contiguous."""
        made = [
            self._add(each.dtype, each.shape, dense_strides(each.shape)) if each else self._add()
            for each in results
        ]
        self._names[name := f"call{len(self._lines)}"] = function
        targets = f"{', '.join(map(repr, made))} = " if made else ""
        used = [each for each in arguments if each is not None]
        self._lines.append(_Line(f"{targets}{name}{listed(arguments)}", used + made))
        for each in made:
            if each.array:  # a slice can be contiguous, and yet start anywhere
                line = f"if {each}.data_ptr() % {VECTOR_BYTES}: {each} = {each}.clone()"
                self._lines.append(_Line(line, [each]))
        return made

    def samples(self, tensor: StandIn, start: int, stop: int) -> StandIn:
        """A view of some of the batch."""
        part = tensor.described.narrow(0, start, stop)
        view = self._add(part.dtype, part.shape, part.strides, part.alignment)
        self._lines.append(_Line(f"{view} = {tensor}[{start}:{stop}]", [tensor, view]))
        return view

    def show(self, tensor: StandIn) -> None:
        """Hand `tensor` to the `watch` of a run, if that has one."""
        self._lines.append(_Line(f"if watch: watch({tensor})", [tensor]))

    def finish(self, results: Sequence[StandIn | None]) -> "Recording":
        places, nbytes = _workspace(self._lines, {*results, *self.inputs})
        body, later = [f"return {list(results)}"], {*results, *self.inputs, *places}
        for source, used, kind in reversed(self._lines):
            if last := [each for each in dict.fromkeys(used) if each not in later]:
                body.append(f"del {listed(last)}")
            later.update(used)
            if kind == "launch" or used[0] not in places:
                body.append(source)
        start = [
            f"{listed(self._trace.sizes)} = sizes",
            f"{listed([each or '_' for each in self.inputs])} = tensors",
            f"workspace = empty(({nbytes},), (1,), dtype=uint8, device=device)",
            "base = workspace.data_ptr()",
            *(f"p{each.number} = base + {place}" for each, place in places.items()),
        ]
        parameters = "tensors, sizes, launches, stream, watch"
        function = define("run", parameters, start + body[::-1], self._names)
        # Finding the variants adds conditions on the sizes, so it must precede `evaluator`.
        variants = [execution.variant_of(each) for each in self._launches]
        parts = (function, self._launches, variants, self._launchers, self._trace.evaluator())
        return Recording(self._runner, *parts)

    def _add(
        self,
        dtype: str | None = None,
        shape: Sequence[Any] = (),
        strides: Sequence[Any] = (),
        alignment: int = VECTOR_BYTES,
    ) -> StandIn:
        number, self._count = self._count, self._count + 1
        if dtype is None:
            return StandIn(number, None)
        return StandIn(number, Array(number, dtype, tuple(shape), tuple(strides), alignment))


@dataclasses.dataclass(eq=False)
class Recording:
    runner: TorchRunner
    function: Callable[..., list[Tensor | None]]
    launches: list[Launch]
    variants: list[execution.Variant]
    launchers: list[Launcher]
    evaluate: Evaluate

    def run(
        self, tensors: Tensors, sizes: Sequence[int], watch: Watch | None = None
    ) -> list[Tensor | None]:
        """`tensors` are all of the inputs, and `sizes` what `evaluate` gave for their features."""
        if self.runner.card is None:
            launches = [functools.partial(self._interpret, each, sizes) for each in self.launches]
            return self.function(tensors, sizes, launches, 0, watch)
        with self.runner.stream() as stream:
            return self.function(tensors, sizes, self._compiled, stream, watch)

    @functools.cached_property
    def _compiled(self) -> list[execution.Enqueue]:
        assert self.runner.card is not None
        return [execution.enqueuer(each, self.runner.card) for each in self.variants]

    def _interpret(
        self, launch: Launch, sizes: Sequence[int], grid: Any, _: int, *values: Any
    ) -> None:
        """With the very values that a GPU would be given."""

        def settled(numbers: Sequence[Any]) -> tuple[int, ...]:
            return tuple(sizes[each.index] if type(each) is Size else each for each in numbers)

        given = (value for _, value in leaves(values))

        def filled(leaf: Any) -> Any:
            value = next(given)
            if isinstance(leaf, Array):
                shape, strides = settled(leaf.shape), settled(leaf.strides)
                return Array(0, leaf.dtype, shape, strides, leaf.alignment, offset=value)
            if isinstance(leaf, Multiple):
                return Multiple(value, leaf.factor)
            return leaf if value is None else value

        arguments = map_leaves(filled, launch.arguments)
        self.runner.interpret(launch._replace(grid=grid, arguments=arguments), [0])


def _workspace(lines: Sequence[_Line], outside: set[Any]) -> tuple[dict[StandIn, int], int]:
    """Where each scratch buffer starts, and the bytes that they need together."""
    outside = outside | {each for line in lines if line.kind == "call" for each in line.used}
    last_use = {each: at for at, line in enumerate(lines) for each in line.used}
    places: dict[StandIn, int] = {}
    alive: list[tuple[int, int, int]] = []  # start, stop, last use
    total = 0
    for at, (_, (made, *_), kind) in enumerate(lines):
        if kind != "allocate" or made in outside or Size in map(type, made.shape):
            continue
        nbytes = made.described.size * made.described.itemsize
        if nbytes > _LARGEST_SCRATCH:
            continue
        nbytes += -nbytes % _SCRATCH_ALIGNMENT
        alive, place = sorted(each for each in alive if each[2] > at), 0
        for start, stop, _ in alive:
            if start - place >= nbytes:
                break
            place = stop
        alive.append((place, place + nbytes, last_use[made]))
        places[made], total = place, max(total, place + nbytes)
    return places, total


def _source(argument: Any) -> str:
    if isinstance(argument, tuple):
        return listed([*map(_source, argument)])
    if isinstance(argument, Array):
        return f"p{argument.slot} + {argument.offset}".removesuffix(" + 0")
    if isinstance(argument, float) and not math.isfinite(argument):
        return f"float('{argument}')"
    return "None" if is_compiled_in(argument) else repr(value_of(argument))


def _strides_for(new: New) -> tuple[Any, ...]:
    """Features follow `like` between torch's two layouts, and weights follow its order of axes."""
    order = list(range(len(new.shape)))
    if new.like is not None:
        strides = new.like.described.strides
        if Size not in map(type, strides):
            order.sort(key=lambda axis: -strides[axis])
        elif strides[-1] != 1:
            order.insert(1, order.pop())
    ordered = dense_strides([new.shape[axis] for axis in order])
    return tuple(ordered[order.index(axis)] for axis in range(len(order)))
