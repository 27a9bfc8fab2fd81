"""How kernels are described, so that any framework can launch them.

A launcher is a pure function from `Array`s (shapes, strides and dtypes, but no addresses) and
settings to `Launch`es. Each kernel's grid and panels so stand once, and launches can be cached,
compiled without a GPU or counted without being run. A framework's `Runner` supplies the memory.
A size may be a `sizes.Size`, so launchers use that module's functions in place of `max` and `gcd`.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from slimskip.backends.kernels.runtime.sizes import common_factor, reaches
from slimskip.backends.protocols.types import Tensor

# Each dtype's name in Triton, and its size in bytes.
DTYPES = {
    "float16": ("fp16", 2),
    "bfloat16": ("bf16", 2),
    "float32": ("fp32", 4),
    "uint8": ("u8", 1),
    "int32": ("i32", 4),
    "int64": ("i64", 8),
}
VECTOR_BYTES = 16
_GRID_LIMITS = (2**31 - 1, 65535, 65535)


@dataclass(frozen=True, slots=True)
class Array:
    """A launcher's operand, or a part of it. A kernel receives a pointer to its first element."""

    slot: int  # its place among the operands
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    alignment: int = VECTOR_BYTES  # a power of two that divides its address
    offset: int = 0  # in bytes, from the operand's address

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype][1]

    def unhinted(self) -> "Array":
        """This array without its known alignment, where that varies and would only add variants."""
        return replace(self, alignment=self.itemsize)

    def narrow(self, axis: int, start: int, stop: int) -> "Array":
        if not 0 <= start <= stop <= self.shape[axis]:
            raise ValueError(f"Expected a part of axis {axis} of {self}. Received: {start}:{stop}")
        shape, shift = list(self.shape), start * self.strides[axis] * self.itemsize
        shape[axis] = stop - start
        alignment = common_factor(self.alignment, shift)
        return replace(self, shape=tuple(shape), alignment=alignment, offset=self.offset + shift)


@dataclass(frozen=True, slots=True)
class Multiple:
    """An integer argument, and a factor of it that the compiler may rely on."""

    value: int
    factor: int


@dataclass(frozen=True, slots=True)
class Constant:
    """A positional argument that is compiled in."""

    value: Any


@dataclass(frozen=True, slots=True)
class ByCard:
    """A constexpr or an option that depends on the card. It must not change results."""

    usually: int
    on_hopper: int
    on_blackwell: int

    def on(self, architecture: int) -> int:
        if architecture >= 100:
            return self.on_blackwell
        return self.on_hopper if architecture == 90 else self.usually


def aligned(*values: int) -> tuple[Multiple | Constant, ...]:
    """Sizes and strides, with what vector loads need to know: which are 1, and a common factor.

    The factor is 8 at most, so any number of widths makes four compiled variants at most.
    """
    factor = common_factor(8, *(value for value in values if value != 1))
    return tuple(Constant(1) if value == 1 else Multiple(value, factor) for value in values)


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    num_warps: int
    num_stages: int | ByCard


def launch(
    kernel: Any,
    grid: Sequence[int],
    *arguments: Any,
    num_warps: int = 4,
    num_stages: int | ByCard = 3,
    **constants: Any,
) -> Launch:
    """Describe `kernel[grid](*arguments, **constants)`.

    An argument is an `Array`, an int, a float, None, one of `aligned`'s results, or a flat tuple or
    named tuple of these. Nothing is specialised on a plain int or float. Keywords are constexpr.
    """
    full = (*grid, 1, 1)[:3]
    if any(size > limit for size, limit in zip(full, _GRID_LIMITS, strict=True)):
        raise ValueError(
            f"A kernel's grid may be {_GRID_LIMITS} at most. Use a smaller input, or set "
            f"SLIMSKIP_KERNELS=off. Received: grid={full} for {kernel.__name__}"
        )
    names = kernel.arg_names[len(arguments) :]
    if set(names) != set(constants):
        raise TypeError(f"{kernel.__name__} expects the keywords {names}. Received: {[*constants]}")
    fixed = tuple(Constant(constants[name]) for name in names)
    return Launch(kernel, full, arguments + fixed, num_warps, num_stages)


def blocks(size: Any, block: int) -> Any:
    """How many blocks cover `size`, which may be one of `Runner.shape`'s scalar tensors."""
    return (size + block - 1) // block


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def merged_stride(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """The one stride that walks these axes in order, if there is one."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    if any(axes[at - 1][1] != axes[at][0] * axes[at][1] for at in range(1, len(axes))):
        return None
    return axes[-1][1] if axes else 0


Launcher: TypeAlias = Callable[..., Iterable[Launch]]
_Launcher = TypeVar("_Launcher", bound=Launcher)

# A compiled XLA program names its launchers, and can reach no function but these.
LAUNCHERS: dict[str, Launcher] = {}


def launcher(function: _Launcher) -> _Launcher:
    """Register a launcher. Its settings are keywords: numbers, strings, truth values or None."""
    LAUNCHERS[name_of(function)] = function
    return function


def name_of(function: Launcher) -> str:
    return f"{function.__module__}.{function.__name__}"


class New(NamedTuple):
    """An operand that the launcher fills. It is dense, and starts with arbitrary contents."""

    shape: Sequence[Any]
    dtype: str
    like: Tensor = None  # in a recording, it follows this tensor's order of axes in memory


class InPlace(NamedTuple):
    """An operand that the launcher changes. It is consumed: use the tensor that comes back."""

    tensor: Tensor


class Runner(Protocol):
    """Runs launchers on one framework's tensors."""

    def run(self, launcher: Launcher, *operands: Any, **settings: Any) -> list[Tensor]:
        """Operands are tensors to read, `New`, `InPlace` or None. Returns those written."""

    def shape(self, tensor: Tensor) -> tuple[Any, ...]:
        """Ints, or scalar tensors for sizes that are not known yet. Do only arithmetic on them."""

    def dtype(self, tensor: Tensor) -> str: ...


def leaves(arguments: tuple[Any, ...]) -> Iterator[tuple[tuple[int, ...], Any]]:
    for place, argument in enumerate(arguments):
        if isinstance(argument, tuple):
            yield from (((place, inner), leaf) for inner, leaf in enumerate(argument))
        else:
            yield (place,), argument


def map_leaves(function: Callable[[Any], Any], argument: Any) -> Any:
    if not isinstance(argument, tuple):
        return function(argument)
    mapped = [map_leaves(function, each) for each in argument]
    return type(argument)(*mapped) if hasattr(argument, "_fields") else tuple(mapped)


def is_compiled_in(leaf: Any) -> bool:
    return leaf is None or isinstance(leaf, Constant)


def type_of(leaf: Any) -> str:
    if is_compiled_in(leaf):
        return "constexpr"
    if isinstance(leaf, Array):
        return "*" + DTYPES[leaf.dtype][0]
    if isinstance(leaf, float):
        return "fp32"
    # Half the range, so that rounding an index up to a whole panel cannot overflow.
    return "i64" if reaches(value_of(leaf), 2**30) else "i32"


def value_of(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, Multiple | Constant) else leaf
