"""Finding frameworks without loading them."""

import importlib
import re
import sys
import warnings
from types import ModuleType
from typing import Any, Literal

Framework = Literal["torch", "tensorflow"]


class SlimskipWarning(UserWarning):
    """A result is still right, but was reached with more memory or time than promised."""


def warn(message: str, stacklevel: int = 3) -> None:
    """`stacklevel` counts from the caller, as in `warnings.warn`."""
    warnings.warn(message, SlimskipWarning, stacklevel=stacklevel + 1)


def warn_of_plain_mode(cause: str) -> None:
    warn(f'{cause}, so it runs in plain mode; pass mode="plain" to say so yourself.', 4)


def require(module: str, extra: str | None = None) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        missing = (error.name or module).partition(".")[0]
        # If Keras fails because its backend is missing, the user needs that backend's extra.
        if missing in ("torch", "tensorflow") or extra is None:
            extra = missing if missing in ("torch", "tensorflow") else module.partition(".")[0]
        advice = ""
        if module == missing == "keras":
            advice = " Keras needs a backend too: slimskip[tensorflow] or slimskip[torch]."
        elif module == "keras" and missing in ("torch", "tensorflow"):
            other = "torch" if missing == "tensorflow" else "tensorflow"
            advice = f" Or have Keras use another backend, as with KERAS_BACKEND={other}."
        raise ModuleNotFoundError(
            f"This part of slimskip needs `{missing}`, which is not installed. Install the extra "
            f'slimskip[{extra}]: in a clone, `pip install ".[{extra}]"`.{advice}',
            name=missing,
        ) from error


def version_of(module: ModuleType) -> tuple[int, ...]:
    """Its major and minor number."""
    return tuple(int(part) for part in re.findall(r"\d+", module.__version__)[:2])


def framework_of(tensor: object) -> Framework | None:
    """The framework that owns `tensor`, among those already imported."""
    torch, tensorflow = sys.modules.get("torch"), sys.modules.get("tensorflow")
    if torch is not None and isinstance(tensor, torch.Tensor):
        return "torch"
    if tensorflow is not None and tensorflow.is_tensor(tensor):
        return "tensorflow"
    return None


def dtype_name(array: Any) -> str:
    """As NumPy spells it, for an array of any framework."""
    return str(getattr(array.dtype, "name", array.dtype)).removeprefix("torch.")
