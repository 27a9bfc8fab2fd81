"""What stands for the parts of a pickle that are not plain values."""

from dataclasses import dataclass

from slimskip.backends.buffers import Bytes
from slimskip.storage.dtypes import DType
from slimskip.storage.views import View


@dataclass(frozen=True)
class Name:
    dotted: str


@dataclass(frozen=True)
class FunctionCall:
    function: str
    arguments: tuple[object, ...]


@dataclass(frozen=True)
class StorageId:
    kind: str
    key: str
    location: str
    count: int
    is_legacy: bool = False  # of the format from before torch 1.6


@dataclass(eq=False)
class Storage:
    """One mention of a storage. `dtype` is None for a kind that we do not know.

    If it is the storage of a tensor, `view` is that tensor, and `span` is the part of the pickle
    that gives the storage, the offset, the shape and the strides. `part` is the bytes of `buffer`
    that are meant, since a storage could be a slice of another until torch 0.4.
    """

    id: StorageId
    buffer: Bytes
    dtype: DType | None
    part: Bytes
    view: View | None = None
    span: tuple[int, int] | None = None
