"""Checks on what a file says about itself, none of which is trusted."""

import json
import math
import reprlib
from typing import Any, TypeVar

Expected = TypeVar("Expected")

MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
MAX_AXES = 32


def check_header_size(size: int) -> None:
    if size > MAX_HEADER_BYTES:
        raise ValueError(
            f"A header may have at most {MAX_HEADER_BYTES:,} bytes; large data belongs in "
            f"tensors. Received: {size:,} bytes"
        )


def parse_json(text: bytes | str, what: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError(f"{what} is nested too deeply.") from None
    except ValueError as error:
        raise ValueError(f"{what} is not valid JSON ({error}).") from None
    return expect(parsed, dict, what)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("an object has the same key twice")
    return members


def expect(value: object, kind: type[Expected], what: str) -> Expected:
    if not isinstance(value, kind):
        raise ValueError(f"{what} must be a {kind.__name__}. Received: {reprlib.repr(value)}")
    return value


def expect_count(value: object, what: str, low: int = 0) -> int:
    if type(value) is not int or not low <= value < 2**62:
        raise ValueError(
            f"{what} must be an integer from {low} to 2**62. Received: {reprlib.repr(value)}"
        )
    return value


def expect_shape(value: object, what: str) -> tuple[int, ...]:
    shape = expect_counts(value, what)
    if math.prod(max(size, 1) for size in shape) >= 2**58:
        raise ValueError(f"{what} must have fewer than 2**58 elements. Received: {shape}")
    return shape


def expect_counts(value: object, what: str) -> tuple[int, ...]:
    if not isinstance(value, list | tuple) or len(value) > MAX_AXES:
        raise ValueError(
            f"{what} must be a list of at most {MAX_AXES} integers. Received: {reprlib.repr(value)}"
        )
    return tuple(expect_count(count, f"Each number in {what.lower()}") for count in value)


def check_version(found: object, known: int) -> None:
    if expect_count(found, "The format version", low=1) > known:
        raise ValueError(
            f"This release reads format versions up to {known}; upgrade slimskip. "
            f"Received: version {found}"
        )
