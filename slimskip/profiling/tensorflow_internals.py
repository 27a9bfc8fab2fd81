"""Makes TensorFlow's CPU allocator report to the profiler, through switches that only C++ has.

The documented flag, `TF_CPU_ALLOCATOR_USE_BFC`, is too late once TensorFlow has started.

The default allocator reports when it is told to. With oneDNN on there is another, which sends large
tensors to a pool that always reports, and those under 256 KiB to a part that never does. That part
and the default allocator both only call `malloc` and `free`, so either can free the other's blocks,
and a default allocator stands in for it during the step.

No object is used before its C++ class has been read, and no read can fault.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

_WORD = ctypes.sizeof(ctypes.c_void_p)
# Classes, by the ends of their mangled names.
_DEFAULT = b"12CPUAllocatorE"
_DEFAULT_FACTORY = b"19CPUAllocatorFactoryE"
_ONEDNN = b"15MklCPUAllocatorE"
_ONEDNN_SMALL = b"21MklSmallSizeAllocatorE"

_FIND_FACTORY = (
    "_ZNK3tsl24AllocatorFactoryRegistry9FindEntry"
    "ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEEi"
)
_DEFAULT_NAME, _DEFAULT_PRIORITY = b"DefaultCPUAllocator", 100
_CREATE_ALLOCATOR = 3  # among a factory's virtual functions
_MEMBERS_SEARCHED = 10


class _String(ctypes.Structure):
    """libstdc++'s `std::string`."""

    _fields_ = (("text", ctypes.c_char_p), ("size", ctypes.c_size_t), ("rest", ctypes.c_char * 16))


@contextlib.contextmanager
def reporting() -> Iterator[bool]:
    """Yields whether the allocator now reports every tensor."""
    with contextlib.ExitStack() as undo:
        try:
            _switch_on(undo)
            complete = True
        except (LookupError, OSError, AttributeError):
            complete = False
        yield complete


def _switch_on(undo: contextlib.ExitStack) -> None:
    library = _library()
    enabled = library["_ZN3tsl24CPUAllocatorStatsEnabledEv"]
    enabled.restype = ctypes.c_bool
    if not enabled():
        undo.callback(library["_ZN3tsl24DisableCPUAllocatorStatsEv"])
        library["_ZN3tsl23EnableCPUAllocatorStatsEv"]()
    allocator = _call("_ZN3tsl18cpu_allocator_baseEv")
    if not _is(allocator, _DEFAULT):
        part = _member(_checked(allocator, _ONEDNN), _ONEDNN_SMALL)
        undo.callback(setattr, part, "value", part.value)
        part.value = _stand_in()


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(
        str(sorted(Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework.*"))[0])
    )


@functools.cache
def _stand_in() -> int:
    """A new default allocator. It is never freed, since a thread may still be inside it."""
    registry = ctypes.c_void_p(_call("_ZN3tsl24AllocatorFactoryRegistry9singletonEv"))
    name = _String(_DEFAULT_NAME, len(_DEFAULT_NAME))
    entry = _call(_FIND_FACTORY, registry, ctypes.byref(name), _DEFAULT_PRIORITY)
    factory = _member(entry, _DEFAULT_FACTORY).value or 0
    create = _word(_word(factory) + _CREATE_ALLOCATOR * _WORD)
    return _checked(ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(create)(factory), _DEFAULT)


def _call(symbol: str, *arguments: object) -> int:
    function = _library()[symbol]
    function.restype = ctypes.c_void_p
    return function(*arguments) or 0


def _member(owner: int, kind: bytes) -> ctypes.c_void_p:
    """The field of `owner` that points at an object of this class."""
    for address in range(owner, owner + _MEMBERS_SEARCHED * _WORD, _WORD):
        if _is(_word(address), kind):
            return ctypes.c_void_p.from_address(address)
    raise LookupError(kind)


def _checked(address: int, kind: bytes) -> int:
    if not _is(address, kind):
        raise LookupError(kind)
    return address


def _is(address: int, kind: bytes) -> bool:
    """Whether the C++ object at `address` is of this class.

    An object starts with a pointer to its virtual table. The word before that table points to the
    type's information, which holds its name.
    """
    try:
        name = _read(_word(_word(_word(address) - _WORD) + _WORD), 64)
    except OSError:
        return False
    return name.partition(b"\0")[0].endswith(kind)


def _word(address: int) -> int:
    return ctypes.c_size_t.from_buffer_copy(_read(address, _WORD)).value


def _read(address: int, size: int) -> bytes:
    """Through a pipe, so that a bad address raises OSError and does not end the process."""
    if address <= 0:
        raise OSError("a null pointer")
    source, sink = os.pipe()
    try:
        if os.write(sink, (ctypes.c_char * size).from_address(address)) < size:
            raise OSError("the end of a mapping")
        return os.read(source, size)
    finally:
        os.close(source)
        os.close(sink)
