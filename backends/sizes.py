"""Numbers of bytes as people write them."""

import re
from decimal import Decimal

BYTE_UNITS = (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))
_FACTORS = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_FACTORS |= {unit.lower(): size for unit, size in BYTE_UNITS}


def format_bytes(count: float) -> str:
    for unit, size in BYTE_UNITS:
        if count >= size:
            return f"{count / size:.{2 if size >= 2**30 else 1}f} {unit}"
    return f"{count:.0f} B"


def parse_bytes(text: str) -> int | None:
    """The bytes in a text such as "6GiB" or "1.5 GB". None for any other text."""
    found = re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?) ?([a-z]+)", text.strip().lower())
    return int(Decimal(found[1]) * _FACTORS[found[2]]) if found and found[2] in _FACTORS else None
