"""An XLA custom call that runs a launcher on XLA's buffers. It imports no framework.

One handler serves every call. What to run travels in the compiled program, as the text of a
`Request`, so a trace leaves nothing behind here.
"""

import contextlib
import ctypes
import functools
import json
import math
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from slimskip.backends.kernels.runtime import execution, selection
from slimskip.backends.kernels.runtime import xla_abi as abi
from slimskip.backends.kernels.runtime.launch import (
    LAUNCHERS,
    VECTOR_BYTES,
    InPlace,
    Launcher,
    New,
    dense_strides,
    name_of,
)

TARGET = "slimskip_launch"
ATTRIBUTE = "request"
_READ, _IN_PLACE, _NEW, _ABSENT = "read", "in place", "new", "absent"


class Request(NamedTuple):
    """A call's arguments are its read and in-place operands, its results the in-place and new."""

    launcher: Launcher
    roles: tuple[str, ...]
    settings: execution.Settings


def encode(launcher: Launcher, operands: Sequence[Any], settings: Mapping[str, Any]) -> str:
    roles = {type(None): _ABSENT, InPlace: _IN_PLACE, New: _NEW}
    named = [roles.get(type(operand), _READ) for operand in operands]
    return json.dumps([name_of(launcher), named, settings])


def arguments_of(operands: Sequence[Any]) -> tuple[list[Any], list[Any], dict[int, int]]:
    """A call's tensors, the operands that it writes, and which argument each result overwrites."""
    arguments: list[Any] = []
    written: list[Any] = []
    aliases = {}
    for operand in operands:
        if isinstance(operand, InPlace):
            aliases[len(written)] = len(arguments)
            arguments.append(operand.tensor)
        if isinstance(operand, InPlace | New):
            written.append(operand)
        elif operand is not None:
            arguments.append(operand)
    return arguments, written, aliases


def register(api_address: int) -> None:
    """Make the handlers known to the XLA whose `XLA_FFI_GetApi` gave this address."""
    api = abi.read_api(api_address)
    for platform, handler in HANDLERS.items():
        arguments = abi.RegisterHandler(
            name=TARGET.encode(),
            name_length=len(TARGET),
            platform=platform.encode(),
            platform_length=len(platform),
            execute=ctypes.cast(handler, ctypes.c_void_p),
        )
        _check(api, abi.call(api.register_handler, arguments), f"register a {platform} handler")


@functools.lru_cache(maxsize=4096)
def _decode(text: bytes) -> Request:
    name, roles, settings = json.loads(text)
    if name not in LAUNCHERS:
        raise ValueError(f"Expected one of slimskip's launchers. Received: {name!r}")
    return Request(LAUNCHERS[name], tuple(roles), tuple(settings.items()))


def _check(api: abi.Api, error: int | None, action: str) -> None:
    if error:
        abi.call(api.destroy_error, abi.DestroyError(error=error))
        raise abi.UnknownInterfaceError(f"XLA refused to {action}")


def _handle(on_gpu: bool, address: int) -> int | None:
    # These first fields and `create_error` are all that reporting a mismatch has to rely on.
    head = abi.CallFrame.from_address(address)
    try:
        frame = abi.read(abi.CallFrame, address)
        if not _answer_query(frame):
            _run(frame, on_gpu)
    except BaseException:  # ctypes would print it and report success
        text = (
            f"A slimskip kernel failed (SLIMSKIP_KERNELS=off avoids it).\n{traceback.format_exc()}"
        )
        error = abi.CreateError(message=text.encode(errors="replace"), code=abi.INTERNAL_ERROR)
        return abi.call(abi.Api.from_address(head.api).create_error, error)
    return None


def _answer_query(frame: abi.CallFrame) -> bool:
    """On registration XLA asks which version a handler speaks."""
    if not frame.extension:
        return False
    if abi.read(abi.Extension, frame.extension, may_be_longer=True).kind != abi.METADATA_EXTENSION:
        return False
    metadata = abi.read(abi.Metadata, abi.read(abi.MetadataExtension, frame.extension).metadata)
    version = abi.read_api(frame.api).version
    metadata.version = abi.Version(abi.size_of(abi.Version), None, version.major, version.minor)
    metadata.traits = 0
    return True


def _run(frame: abi.CallFrame, on_gpu: bool) -> None:
    api, attributes = abi.read_api(frame.api), abi.inner(frame.attributes)
    if attributes.count != 1 or attributes.kinds[0] != abi.STRING_ATTRIBUTE:
        raise ValueError(f"Expected one string attribute. Received: {attributes.count} attributes")
    span = attributes.items[0].contents
    request = _decode(ctypes.string_at(span.start, span.length))
    buffers = _in_order(request.roles, _buffers(frame.arguments), _buffers(frame.results))
    operands = tuple(_describe(buffer) if buffer else None for buffer in buffers)
    addresses = [(buffer.data or 0) if buffer else 0 for buffer in buffers]
    call = (request.launcher, operands, request.settings, addresses)
    if on_gpu:
        asked = abi.GetStream(context=frame.context)
        _check(api, abi.call(api.get_stream, asked), "name its stream")
        with _device_of(asked.stream) as device:
            execution.execute(*call, device, asked.stream or 0)
    elif selection.interpreting():
        execution.execute(*call, None)
    else:
        raise RuntimeError("This function was traced for a GPU, but it runs on a CPU.")


def _buffers(group: abi.Buffers) -> list[abi.Buffer]:
    return [abi.read(abi.Buffer, item) for item in abi.inner(group).items[: group.count]]


def _in_order(
    roles: Sequence[str], arguments: list[abi.Buffer], results: list[abi.Buffer]
) -> list[abi.Buffer | None]:
    buffers = []
    for role in roles:
        argument = arguments.pop(0) if role in (_READ, _IN_PLACE) else None
        result = results.pop(0) if role in (_NEW, _IN_PLACE) else None
        if argument and result and argument.data != result.data:
            raise RuntimeError("XLA gave an in-place operand and its result two buffers.")
        buffers.append(result or argument)
    return buffers


def _describe(buffer: abi.Buffer) -> execution.Description:
    if buffer.dtype not in abi.DTYPES:
        raise TypeError(
            f"Expected one of {[*abi.DTYPES.values()]}. Received: XLA type {buffer.dtype}"
        )
    shape = tuple(buffer.sizes[: buffer.rank])
    alignment = math.gcd(buffer.data or 0, VECTOR_BYTES)
    return abi.DTYPES[buffer.dtype], shape, dense_strides(shape), alignment


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _cuda(function: str, *arguments: Any) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise RuntimeError(f"{function} failed with CUDA error {status}.")


@contextlib.contextmanager
def _device_of(stream: int | None) -> Iterator[int]:
    """Make the stream's context current: XLA's thread need not have one, and Triton asks it."""
    context, device = ctypes.c_void_p(), ctypes.c_int()
    _cuda("cuStreamGetCtx", ctypes.c_void_p(stream), ctypes.byref(context))
    _cuda("cuCtxPushCurrent_v2", context)
    try:
        _cuda("cuCtxGetDevice", ctypes.byref(device))
        yield device.value
    finally:
        _cuda("cuCtxPopCurrent_v2", ctypes.byref(context))


# By XLA's name for the platform. XLA keeps their addresses, so they live as long as the process.
HANDLERS = {
    "Host": abi.Function(functools.partial(_handle, False)),
    "CUDA": abi.Function(functools.partial(_handle, True)),
}
