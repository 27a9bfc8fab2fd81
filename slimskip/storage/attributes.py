"""The attributes of a torch tensor, and the subclass that gives them their meaning.

A file only names the subclass. It is looked up among those that the running program has declared
safe to torch, so nothing is imported, and no constructor is called.
"""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from slimskip.storage.views import View

_OF_A_BUFFER = {"_is_buffer", "persistent"}


def of_torch(tensor: Any) -> tuple[dict[str, Any], str | None]:
    """The attributes, and the subclass if it has any. As in torch, a parameter keeps none."""
    torch, kind = sys.modules["torch"], type(tensor)
    state = tensor.__getstate__()
    if not state:
        return {}, None
    if kind is torch.Tensor or issubclass(kind, torch.nn.Parameter):
        name, is_restorable = None, True
    else:
        name = _name_of(kind)
        is_importable = getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is kind
        is_restorable = is_importable and _needs_no_code(kind)
    if not is_restorable or not isinstance(state, dict):
        slots = state[-1] if isinstance(state, tuple) and isinstance(state[-1], dict) else {}
        raise ValueError(
            "A tensor's attributes can be stored only if its class is at the top of a module, and "
            "has no `__slots__` or `__setstate__`. To leave them out, pass "
            "`.as_subclass(torch.Tensor)`. "
            f"Received: a {kind.__name__} with {_listed([*vars(tensor), *slots])}"
        )
    return dict(state), name


def check_array(array: Any) -> None:
    """A subclass's attributes may say what its numbers mean, as a unit does."""
    if (names := getattr(array, "__dict__", ())) and not isinstance(array, np.memmap | np.matrix):
        raise ValueError(
            "An array's attributes cannot be stored; pass them beside `numpy.asarray` of it. "
            f"Received: a {type(array).__name__} with {_listed(names)}"
        )


def check_field(view: View) -> None:
    if names := [name for name in view.attributes if name not in _OF_A_BUFFER]:
        raise ValueError(
            "A shard cannot hold a tensor's attributes. Pass `.as_subclass(torch.Tensor)`, and "
            f"those that you need as fields of their own. Received: a tensor with {_listed(names)}"
        )


def check_fits_an_array(view: View) -> None:
    """Flags and labels, like those that make a tensor an `nn.Buffer`, are no part of its data."""
    names = [name for name, x in view.attributes.items() if not isinstance(x, int | str | None)]
    if names or view.subclass:
        raise ValueError(
            'An array cannot hold a tensor\'s attributes. Pass framework="torch" to keep them, or '
            'framework="numpy" to leave them out. '
            f"Received: a {view.subclass or 'tensor':.200} with {_listed(names or view.attributes)}"
        )


def subclass_named(name: str) -> Any:
    torch = sys.modules["torch"]
    for kind in torch.serialization.get_safe_globals():
        is_tensor = isinstance(kind, type) and issubclass(kind, torch.Tensor)
        if is_tensor and _name_of(kind) == name and _needs_no_code(kind):
            return kind
    raise ValueError(
        "A subclass of Tensor is read only once it has been given to "
        "`torch.serialization.add_safe_globals`, which importing its library may do, and if it has "
        f"no `__setstate__`. Received: {name!r:.200}"
    )


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _needs_no_code(kind: Any) -> bool:
    tensor = sys.modules["torch"].Tensor
    wraps_others = kind.__torch_dispatch__ is not tensor.__torch_dispatch__
    return kind.__setstate__ is tensor.__setstate__ and not wraps_others


def _listed(names: Iterable[object]) -> str:
    return f"the attributes {list(names)!r:.300}"
