"""Correcting an op's scratch memory from the CPU's allocator, before a budget relies on it.

The op itself may be too large to try. So both its passes run on two miniatures of its tensors. The
part of a block that differs between the runs is taken to grow as the tensor that grows most. The
guess stays if the runs take different paths, or if they look at their data.

The runs have a thread of their own, which no mode, hook or profiler of the step reaches.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from slimskip.backends import allocator, host_memory
from slimskip.backends.algorithms.planning.graph import GradientLayout
from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.structures import flatten
from slimskip.backends.torch import internals
from slimskip.backends.torch.layouts import inverse
from slimskip.backends.torch.ops.costs import OpCost, is_guessed
from slimskip.backends.torch.ops.onednn_buffers import for_further_threads
from slimskip.backends.torch.ops.scratch import SUNDRIES
from slimskip.backends.torch.ops.traits import Traits

_LEAST_BYTES = 1 << 17  # of an op's largest tensor and guessed scratch, to be worth measuring
_SLIGHT = 1 / 64  # of an automatic budget, likewise
_MOST_BYTES = 8 << 20  # that a miniature may take, going by the guess
_LEAST_FACTOR = 4  # by which it is smaller than the op
_SHORTEST, _SHORTEST_SIDE = 4, 16  # an axis of the larger miniature, and a side of its image
_ADDRESSES_FOR_A_THREAD = 1 << 30  # with its heap, and the stacks of the threads that it starts
_READS_OF_DATA = {"aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select"}


class _Blank(NamedTuple):
    """Describes a tensor that has no gaps. `order` has its axes, the outermost in memory first."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def zeros(self) -> Tensor:
        """Zero is a valid index."""
        dense = torch.zeros([self.shape[axis] for axis in self.order], dtype=self.dtype)
        return dense.permute(inverse(self.order)).requires_grad_(self.requires_grad)


class _Call(NamedTuple):
    run: Any
    args: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]
    is_convolution: bool
    settings: object  # that choose the kernel

    @property
    def blanks(self) -> list[_Blank]:
        return [each for each in self.args if isinstance(each, _Blank)]


class _Run(NamedTuple):
    """`changes` has the bytes that were allocated or freed: in forward, and in each backward."""

    sizes: list[int]  # of the operands, and then of the results
    layout: GradientLayout
    changes: list[list[int]]


def corrected(
    cost: OpCost, goal: Goal, traits: Traits, args: Any, kwargs: Any, result: Any
) -> OpCost:
    """`cost`, with the scratch that the allocator shows, if that matters and can be measured.

    The size of a fixed budget has no say in it, since the least one that an error names must work.
    """
    if goal.max_bytes is None:
        return cost
    if is_guessed(traits):
        least = max(_LEAST_BYTES, _SLIGHT * goal.max_bytes * goal.is_automatic)
        cost = _corrected(cost, least, traits, args, kwargs, result)
    return with_sundries(cost)


def with_sundries(cost: OpCost) -> OpCost:
    return cost._replace(allowance=cost.allowance + SUNDRIES)


def _corrected(
    cost: OpCost, least: float, traits: Traits, args: Any, kwargs: Any, result: Any
) -> OpCost:
    made = [each for each in flatten(result) if isinstance(each, Tensor)]
    guess = cost.backward_scratch + cost.allowance
    largest = max(each.nbytes for each in (*args, *made) if isinstance(each, Tensor))
    if guess + largest < least or not (call := _described(traits, args, kwargs)):
        return cost
    sizes = (*(each.nbytes for each in call.blanks), *(each.nbytes for each in made))
    if (measured := _measured(call, sizes, guess)) is None:
        return cost
    peaks, layout = measured
    if call.is_convolution:  # its miniature may leave threads idle
        peaks = [each + for_further_threads(call.blanks[1].nbytes) for each in peaks]
    gradients = sum(each.nbytes for each in call.blanks if each.requires_grad)
    forward = max(0, peaks[0] - sum(each.nbytes for each in made))
    backward, strided = (max(0, each - gradients) for each in peaks[1:])
    if not made[0].is_contiguous():
        backward = max(backward, strided)
    return cost._replace(
        scratch=forward,
        backward_scratch=backward,
        allowance=0,
        gradient_layout=cost.gradient_layout if layout == "unknown" else layout,
        strided_copies=max(0, strided - backward),
    )


def _described(traits: Traits, args: Sequence[Any], kwargs: dict[str, Any]) -> _Call | None:
    """None if miniatures would say too little of the op."""
    tensors = [each for each in args if isinstance(each, Tensor)]
    if traits.draws or traits.writes or traits.statistics or not torch.is_grad_enabled():
        return None
    if not tensors or len(tensors) < sum(map(torch.is_tensor, flatten((args, kwargs)))):
        return None
    if not all(map(_is_whole_on_cpu, tensors)):
        return None
    mkldnn, is_exact = torch.backends.mkldnn.enabled, torch.are_deterministic_algorithms_enabled()
    return _Call(
        traits.run,
        tuple(map(_hashable, args)),
        tuple((name, _hashable(each)) for name, each in kwargs.items()),
        traits.name == "convolution",
        (torch.get_num_threads(), mkldnn, is_exact),
    )


def _is_whole_on_cpu(x: Tensor) -> bool:
    """The backward of a slice or an expansion takes memory too, which the guess has room for."""
    return x.is_cpu and all(x.stride()) and x.nbytes == x.untyped_storage().nbytes()


def _hashable(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return tuple(x) if isinstance(x, list) else x
    order = sorted(range(x.ndim), key=lambda axis: (-x.stride()[axis], -x.shape[axis]))
    return _Blank(tuple(x.shape), tuple(order), x.dtype, x.requires_grad)


@functools.lru_cache(maxsize=4096)
def _measured(
    call: _Call, sizes: tuple[int, ...], guess: int
) -> tuple[list[int], GradientLayout] | None:
    """The peaks at the op's own size: of forward, and of backward from each kind of gradient."""
    if (host_memory.free_addresses() or math.inf) < _ADDRESSES_FOR_A_THREAD:
        return None
    factor = max(_LEAST_FACTOR, (guess + 2 * sum(sizes)) / _MOST_BYTES)
    # Whatever fails, such as an op whose other arguments name its sizes, keeps its guess.
    with (
        contextlib.suppress(Exception),
        allocator.returning_memory(),  # or the thread's own heap would stay in the process
        # A new thread learns of `set_num_threads` only by asking, and oneDNN does not ask.
        ThreadPoolExecutor(1, initializer=torch.get_num_threads) as thread,
    ):
        small, large = thread.submit(lambda: [_run(x) for x in _miniatures(call, factor)]).result()
        growth = max(own / x for own, x in zip(sizes, large.sizes, strict=True) if x)
        peaks = []
        for few, many in zip(small.changes, large.changes, strict=True):
            changes = (_grown(*sizes, growth) for sizes in zip(few, many, strict=True))
            peaks.append(math.ceil(max(itertools.accumulate(changes, initial=0))))
        return peaks, large.layout
    return None


def _grown(small: int, large: int, growth: float) -> float:
    """A block at the op's own size. Whatever part of it grows was at least halved in `small`."""
    growing = min(abs(large), 2 * abs(large - small))
    return large + math.copysign(growing, large) * (growth - 1)


def _miniatures(call: _Call, factor: float) -> list[_Call]:
    """Two, of which even the larger is `factor` times smaller than the op. Or else none."""
    most = _MOST_BYTES // _LEAST_FACTOR
    for lengths in _shorter_axes(call, factor):
        pair = [_shrunk(call, {axis: n // by for axis, n in lengths.items()}) for by in (2, 1)]
        is_small = sum(each.nbytes for each in pair[1].blanks) <= most
        if is_small and len({_kernel_of(each) for each in (call, *pair)}) == 1:
            return pair
    return []


def _shorter_axes(call: _Call, factor: float) -> Iterator[dict[int, int]]:
    """Ways to shrink the first operand. A convolution keeps its channels, and maybe its batch."""
    shape = call.blanks[0].shape
    sides = range(2, len(shape))
    if call.is_convolution and max(call.blanks[1].shape[2:]) == 1 < max(call.args[3]):
        sides = range(0)  # oneDNN corrupts memory on some sizes of a pointwise one with a stride
    for axes in ([0, *sides], sides) if call.is_convolution else [range(len(shape))]:
        lengths, left = {}, factor
        for axis in axes:
            shortest = _SHORTEST_SIDE if call.is_convolution and axis else _SHORTEST
            length = max(shortest, int(shape[axis] / left) // 2 * 2)
            if left > 1 and length < shape[axis]:
                lengths[axis], left = length, left * length / shape[axis]
        if left <= 1:
            yield lengths


def _shrunk(call: _Call, lengths: dict[int, int]) -> _Call:
    """Other operands shrink wherever they have the first one's length, unless they are a kernel."""
    first = call.blanks[0]

    def shrink(x: Any) -> Any:
        if not isinstance(x, _Blank) or len(x.shape) != len(first.shape):
            return x
        if call.is_convolution and x is not first:
            return x
        sizes = enumerate(zip(x.shape, first.shape, strict=True))
        return x._replace(shape=tuple(lengths.get(at, n) if n == m else n for at, (n, m) in sizes))

    return call._replace(args=tuple(map(shrink, call.args)))


def _kernel_of(call: _Call) -> object:
    """torch chooses a convolution's by its sizes."""
    if not call.is_convolution:
        return None
    args = (
        torch.zeros((), dtype=x.dtype).expand(x.shape) if isinstance(x, _Blank) else x
        for x in call.args
    )
    return internals.convolution_backend(*args)


def _run(call: _Call) -> _Run:
    with internals.profiled_thread() as events:
        sizes, layout = _run_passes(call)
    if not _READS_OF_DATA.isdisjoint(events):
        raise ValueError("It may take another path on other data.")
    marks = [at for at, event in enumerate(events) if event == __name__]
    passes = (events[start:end] for start, end in zip(marks[::2], marks[1::2], strict=True))
    return _Run(sizes, layout, [[x for x in each if isinstance(x, int)] for each in passes])


def _run_passes(call: _Call) -> tuple[list[int], GradientLayout]:
    """Forward, and backward from a dense and from a strided gradient. Each is between two marks."""
    args = [x.zeros() if isinstance(x, _Blank) else x for x in call.args]
    operands = list(filter(torch.is_tensor, args))
    with _marked():
        results = flatten(call.run(*args, **dict(call.options)))
    sources, tracked = ([x for x in each if x.requires_grad] for each in (operands, results))
    dense, strided = (
        _run_backward(tracked, sources, make) for make in (torch.zeros_like, _strided)
    )
    layout: GradientLayout = "unknown"
    if dense and all(each.is_contiguous() for each in (*operands, *results)):
        layout = "contiguous" if strided else "given"
    return [each.nbytes for each in (*operands, *results)], layout


def _run_backward(
    results: list[Tensor], sources: list[Tensor], gradient_for: Callable[[Tensor], Tensor]
) -> bool:
    """Returns whether it gives contiguous gradients."""
    # A plan counts the first result's gradient, and those of the others only if they are used.
    given = [gradient_for(each) for each in results[:1]]
    with _marked():
        given += map(gradient_for, results[1:])
        found = results and internals.gradients(results, sources, given)
    return all(each.is_contiguous() for each in flatten(found))


def _strided(like: Tensor) -> Tensor:
    """Zeros with gaps, and with the axes in the reverse order."""
    return like.new_zeros((*like.shape[::-1], 2))[..., 0].permute([*range(like.ndim)][::-1])


@contextlib.contextmanager
def _marked() -> Iterator[None]:
    with internals.profiler_scope(__name__):
        pass
    yield
    with internals.profiler_scope(__name__):
        pass
