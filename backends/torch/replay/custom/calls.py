"""What a recording knows of a custom autograd function."""

from collections.abc import Set
from dataclasses import dataclass

from slimskip.backends.algorithms.planning.summary import Avoidable
from slimskip.backends.torch.replay.storages import Entry


def shared_with_numpy(name: str) -> str:
    return Avoidable(
        f"`{name}` shares it with NumPy, which may write it at any time. Use torch's ops there, "
        "or give a kernel the address from `data_ptr()`"
    )


@dataclass
class FunctionCall:
    """The call of a custom autograd function that is under way, or else the latest.

    Attributes:
        obstacle: why none of its ops is replayed, if so.
        exposure: why a tensor is kept that it has touched with no op.
        checked: the storages that it has left behind, and that are as the tape has them.
        last_node: autograd's count when its `forward` returned. It is None until then.
    """

    name: str
    obstacle: str | None
    exposure: str
    checked: Set[Entry] = frozenset()
    last_node: int | None = None

    @property
    def is_open(self) -> bool:
        return self.last_node is None
