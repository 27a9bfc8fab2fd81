"""The element types that can be stored, and their names in each format."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from slimskip.backends.frameworks import require


@dataclass(frozen=True)
class DType:
    name: str  # the same in NumPy, torch and TensorFlow
    size: int
    safetensors: str | None
    torch_storage: str | None = None  # newer types have no storage class of their own

    @property
    def raw(self) -> np.dtype[Any]:
        """A NumPy type of the same width, which moves the bits without needing ml_dtypes."""
        return np.dtype(f"u{self.size}" if self.size <= 8 else "complex128")

    def for_numpy(self) -> np.dtype[Any]:
        if self.name.startswith(("bfloat", "float8")):
            require("ml_dtypes", "bfloat16")  # importing it teaches NumPy these names
        return np.dtype(self.name)


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("bool", 1, "BOOL", "BoolStorage"),
        DType("uint8", 1, "U8", "ByteStorage"),
        DType("uint16", 2, "U16"),
        DType("uint32", 4, "U32"),
        DType("uint64", 8, "U64"),
        DType("int8", 1, "I8", "CharStorage"),
        DType("int16", 2, "I16", "ShortStorage"),
        DType("int32", 4, "I32", "IntStorage"),
        DType("int64", 8, "I64", "LongStorage"),
        DType("float8_e4m3fn", 1, "F8_E4M3"),
        DType("float8_e4m3fnuz", 1, "F8_E4M3FNUZ"),
        DType("float8_e5m2", 1, "F8_E5M2"),
        DType("float8_e5m2fnuz", 1, "F8_E5M2FNUZ"),
        DType("float8_e8m0fnu", 1, "F8_E8M0"),
        DType("bfloat16", 2, "BF16", "BFloat16Storage"),
        DType("float16", 2, "F16", "HalfStorage"),
        DType("float32", 4, "F32", "FloatStorage"),
        DType("float64", 8, "F64", "DoubleStorage"),
        DType("complex64", 8, "C64", "ComplexFloatStorage"),
        DType("complex128", 16, None, "ComplexDoubleStorage"),
    )
}
BYTE = DTYPES["uint8"]
NUMPY_CODE = re.compile(r"[<>|=](b1|[iu][1248]|f[248]|c8|c16|[SU][0-9]{1,6})")


def dtype_named(name: object) -> DType:
    if not isinstance(name, str) or name not in DTYPES:
        raise ValueError(
            f"The dtype must be one of {', '.join(DTYPES)}. Received: dtype={name!r:.80}"
        )
    return DTYPES[name]
