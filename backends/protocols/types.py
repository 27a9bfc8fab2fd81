"""Names that every protocol shares."""

from typing import Any, TypeAlias

# The backend's own tensor type. Algorithms use its arithmetic operators and slicing only.
Tensor: TypeAlias = Any
Nest: TypeAlias = Any
Shape = tuple[int | None, ...]
