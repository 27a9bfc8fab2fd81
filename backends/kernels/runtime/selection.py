"""Whether kernels are used: the setting, what the machine allows, and a check on first use."""

import contextlib
import functools
import importlib
import importlib.util
import os
import shutil
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slimskip.backends.frameworks import version_of, warn
from slimskip.backends.protocols.types import Tensor

FLOAT_DTYPES = ("float32", "bfloat16", "float16")
# Of a result's norm. They allow for TF32, and for rounding at other places.
TOLERANCES = {"float32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2}
OLDEST_TRITON = (3, 5)
OLDEST_SAFE_TENSORFLOW = (2, 22)
UNFIT_CARD = "kernels need an NVIDIA GPU of compute capability 8.0 or more"

# sample(shape, dtype=the dtype under test): seeded normal values on the device under test.
Sample = Callable[..., Tensor]
# trial(runner, sample, *options): results for sampled inputs, by plain ops if `runner` is None.
Trial = Callable[..., Sequence[Tensor]]
Results = Sequence[NDArray[Any]]
# evaluate(with_kernels): a trial's results.
Evaluate = Callable[[bool], Results]


class Obstacle(NamedTuple):
    """Why the framework's ops are used. Only what the user would not expect is warned of."""

    reason: str
    unexpected: bool = False


_verdicts: dict[Hashable, Obstacle | None] = {}
_warned: set[Hashable] = set()
_collections: list[list[Obstacle]] = []
_checking = threading.RLock()


def setting() -> Literal["auto", "on", "off"]:
    value = os.environ.get("SLIMSKIP_KERNELS") or "auto"
    if value not in ("auto", "on", "off"):
        raise ValueError(
            'SLIMSKIP_KERNELS must be "auto", "on" or "off". Correct it or unset it. '
            f"Received: {value!r}"
        )
    return value  # type: ignore[return-value]


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def find_obstacle(device_type: str, dtype: str, *, opt_in: bool = False) -> Obstacle | None:
    """What rules kernels out before any is tried. With `opt_in`, "auto" means off."""
    chosen = setting()
    forced = chosen == "on"
    if chosen == "off":
        return Obstacle("SLIMSKIP_KERNELS=off")
    if opt_in and not forced:
        return Obstacle("kernels are opt-in here (SLIMSKIP_KERNELS=on)")
    if dtype not in FLOAT_DTYPES:
        return Obstacle(f"there are no kernels for {dtype}")
    if device_type == "cuda" and interpreting():
        return Obstacle("TRITON_INTERPRET=1 runs kernels on CPU tensors only", forced)
    if device_type == "cpu" and not (forced and interpreting()):
        return Obstacle("on a CPU, kernels need SLIMSKIP_KERNELS=on and TRITON_INTERPRET=1", forced)
    if device_type not in ("cpu", "cuda"):
        return Obstacle(f"there are no kernels for {device_type} devices")
    missing = _import_triton()
    return Obstacle(missing, forced) if missing else None


@functools.cache
def _import_triton() -> str | None:
    if "triton" not in sys.modules:
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed (the extra slimskip[kernels] brings it)"
        tensorflow = sys.modules.get("tensorflow")
        if tensorflow and version_of(tensorflow) < OLDEST_SAFE_TENSORFLOW:
            return (
                f"importing Triton after TensorFlow {tensorflow.__version__} can crash the process "
                "(import triton first, or upgrade to TensorFlow 2.22)"
            )
    try:
        triton = importlib.import_module("triton")
    except Exception as error:
        return f"Triton cannot be imported ({error})"
    if version_of(triton) < OLDEST_TRITON:
        return f"Triton {triton.__version__} is older than 3.5"
    return None


def check_once(key: Hashable, dtype: str, evaluate: Evaluate) -> Obstacle | None:
    """`compare`, the first time that `key` is seen."""
    if key not in _verdicts:
        with _checking:
            if key not in _verdicts:
                _verdicts[key] = compare(evaluate, TOLERANCES[dtype])
    return _verdicts[key]


def trial_rows() -> int:
    """Enough to fill every panel and pipeline several times. The interpreter has no pipelines."""
    return 16 if interpreting() else 4096


def is_checked(key: Hashable) -> bool:
    return key in _verdicts


def normal_values(seed: int, shape: Sequence[int]) -> NDArray[np.float32]:
    """From a generator of its own, so that a check never moves the user's random stream."""
    return np.random.default_rng(seed).standard_normal(tuple(shape), np.float32)


@contextlib.contextmanager
def collecting() -> Iterator[list[Obstacle]]:
    """Gather the obstacles that layers meet, in place of warning of them."""
    found: list[Obstacle] = []
    _collections.append(found)
    try:
        yield found
    finally:
        _collections.pop()


def warn_once(obstacle: Obstacle) -> None:
    if _collections:
        _collections[-1].append(obstacle)
    elif obstacle.unexpected and obstacle.reason not in _warned:
        _warned.add(obstacle.reason)
        warn(
            f"slimskip uses the framework's ops in place of its kernels: {obstacle.reason}. "
            "Results are unchanged. `python -m slimskip info` tells more; SLIMSKIP_KERNELS=off "
            "ends this warning.",
            stacklevel=4,
        )


def compare(evaluate: Evaluate, tolerance: float) -> Obstacle | None:
    try:
        # A new thread is free of the caller's autocast, hooks, graph, tapes and strategy.
        with ThreadPoolExecutor(1) as pool:
            both = [pool.submit(evaluate, with_kernels).result() for with_kernels in (True, False)]
        pairs = list(zip(*both, strict=True))
    except Exception as error:
        if not interpreting() and not compiler():
            return Obstacle("Triton needs a C compiler at its first launch, and found none", True)
        last_line = (str(error).strip().splitlines() or [""])[-1]
        return Obstacle(f"the first-use check raised {type(error).__name__}: {last_line}", True)
    for found, wanted in pairs:
        # Written so that NaN fails.
        if found.shape != wanted.shape or not (
            np.linalg.norm(found - wanted) <= tolerance * np.linalg.norm(wanted)
        ):
            return Obstacle("the first-use check found that their results differ", True)
    return None


def compiler() -> str | None:
    """The C compiler that Triton would build its launcher with."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return next(filter(None, map(shutil.which, names)), None)
