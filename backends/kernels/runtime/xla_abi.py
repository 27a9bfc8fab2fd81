"""The part of XLA's foreign function interface (`xla/ffi/api/c_api.h`) that the handler uses.

Every struct starts with its own size, which is compared with ours before any other field is read.
"""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any, TypeVar

# The versions whose headers were compared with the structs below.
KNOWN_VERSIONS = ((0, 4),)
DTYPES = {4: "int32", 5: "int64", 6: "uint8", 10: "float16", 11: "float32", 16: "bfloat16"}
METADATA_EXTENSION = 1
STRING_ATTRIBUTE = 4
INTERNAL_ERROR = 13

_HEAD: list[tuple[str, Any]] = [("struct_size", c_size_t), ("extension", c_void_p)]


class UnknownInterfaceError(RuntimeError):
    """XLA's interface is not the one described here."""


class Version(ctypes.Structure):
    _fields_ = (*_HEAD, ("major", c_int32), ("minor", c_int32))


class Api(ctypes.Structure):
    """Its first functions only; more follow."""

    _fields_ = (
        *_HEAD,
        ("version", Version),
        ("internal", c_void_p),
        ("create_error", c_void_p),
        ("describe_error", c_void_p),
        ("destroy_error", c_void_p),
        ("register_handler", c_void_p),
        ("get_stream", c_void_p),
    )


class Span(ctypes.Structure):
    _fields_ = (("start", c_void_p), ("length", c_size_t))


class Buffer(ctypes.Structure):
    _fields_ = (
        *_HEAD,
        ("dtype", c_int32),
        ("data", c_void_p),
        ("rank", c_int64),
        ("sizes", POINTER(c_int64)),
    )


class Buffers(ctypes.Structure):
    _fields_ = (*_HEAD, ("count", c_int64), ("kinds", c_void_p), ("items", POINTER(c_void_p)))


class Attributes(ctypes.Structure):
    _fields_ = (
        *_HEAD,
        ("count", c_int64),
        ("kinds", POINTER(c_int32)),
        ("names", c_void_p),
        ("items", POINTER(POINTER(Span))),
    )


class CallFrame(ctypes.Structure):
    _fields_ = (
        *_HEAD,
        ("api", c_void_p),
        ("context", c_void_p),
        ("stage", c_int32),
        ("arguments", Buffers),
        ("results", Buffers),
        ("attributes", Attributes),
    )


class Metadata(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("version", Version), ("traits", c_uint32))


class Extension(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("kind", c_int32), ("next", c_void_p))


class MetadataExtension(ctypes.Structure):
    _fields_ = (*Extension._fields_, ("metadata", c_void_p))


class CreateError(ctypes.Structure):
    _fields_ = (*_HEAD, ("message", c_char_p), ("code", c_int32))


class DestroyError(ctypes.Structure):
    _fields_ = (*_HEAD, ("error", c_void_p))


class GetStream(ctypes.Structure):
    _fields_ = (*_HEAD, ("context", c_void_p), ("stream", c_void_p))


class RegisterHandler(ctypes.Structure):
    _fields_ = (
        *_HEAD,
        ("name", c_char_p),
        ("name_length", c_size_t),
        ("platform", c_char_p),
        ("platform_length", c_size_t),
        ("earlier_stages", c_void_p * 3),
        ("execute", c_void_p),
        ("record", c_void_p),
        ("traits", c_uint32),
    )


Function = ctypes.CFUNCTYPE(c_void_p, c_void_p)
_Struct = TypeVar("_Struct", bound=ctypes.Structure)


def size_of(struct: type[ctypes.Structure]) -> int:
    """As XLA counts it: to the end of the last field, without padding."""
    last = getattr(struct, struct._fields_[-1][0])
    return int(last.offset + last.size)


def read(struct: type[_Struct], address: int, *, may_be_longer: bool = False) -> _Struct:
    found, known = c_size_t.from_address(address).value, size_of(struct)
    if found < known or (found > known and not may_be_longer):
        raise UnknownInterfaceError(f"XLA's {struct.__name__} has {found} bytes, not {known}")
    return struct.from_address(address)


def inner(struct: _Struct) -> _Struct:
    """A struct that lies inside another, once its size is checked."""
    return read(type(struct), ctypes.addressof(struct))


def read_api(address: int) -> Api:
    api = read(Api, address, may_be_longer=True)
    version = inner(api.version)
    if (version.major, version.minor) not in KNOWN_VERSIONS:
        raise UnknownInterfaceError(
            f"version {version.major}.{version.minor} of XLA's interface is not a known one"
        )
    return api


def call(function: int, arguments: ctypes.Structure) -> int | None:
    """Call one of the API's functions. The result is an error, or None."""
    arguments.struct_size = size_of(type(arguments))
    error: int | None = Function(function)(ctypes.addressof(arguments))
    return error
