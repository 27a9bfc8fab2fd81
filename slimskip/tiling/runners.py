"""What a run needs from a framework, and how the framework is chosen."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from slimskip.backends.frameworks import framework_of
from slimskip.libraries import is_keras_layer, library_of
from slimskip.tiling.cover import Index
from slimskip.tiling.layers_seen import FailureAfterRefusal, TraceFailure
from slimskip.tiling.padding import Padding
from slimskip.tiling.trace import Trace

_RUNNERS = {"torch": "TorchRunner", "tensorflow": "TensorFlowRunner"}


class Runner(Protocol):
    """Holds a model and its input `x`, which it reads through `padding`."""

    channels_last: bool  # the framework's custom
    padding: Padding

    @property
    def result_shares_device(self) -> bool:
        """Whether a new result takes memory where the model runs."""

    def trace(self, shape: Sequence[int], axes: Collection[int]) -> Trace:
        """Follow the model on an input of this shape. Raises `TraceFailure`."""

    def running(self) -> contextlib.AbstractContextManager[object]:
        """The setting for `call` and `store`: no gradients."""

    def call(self, source: Index) -> Any:
        """The model's result for a copy of `x[source]`."""

    def blank_output(self, number: int, shape: Sequence[int]) -> Any:
        """Zeros of the dtype and device that this output had in the last trace."""

    def allocate(self, shape: Sequence[int], like: Any) -> Any:
        """An array to `store` into, with the dtype of the tensor `like`."""

    def to_numpy(self, tensor: Any) -> Any: ...

    def store(self, array: Any, target: Index, tensor: Any) -> None: ...

    def finish(self, array: Any) -> Any:
        """An array from `allocate`, as the kind of array that `x` is."""


def choose_runner(model: Callable[[Any], Any], x: Any, device: Any) -> Runner:
    library = library_of(type(model))
    if library == "keras":
        keras = sys.modules["keras"]
        candidates = [keras.backend.backend()]
        layer: Any = model
        if not layer.built:
            layer(keras.KerasTensor(tuple(x.shape), keras.backend.standardize_dtype(x.dtype)))
    elif framework := library or framework_of(x):
        candidates = [framework]
    else:
        candidates = [name for name in _RUNNERS if sys.modules.get(name)]
    if framework_of(x) not in (None, *candidates):
        raise TypeError(
            f"The model runs on {candidates[0]}, so `x` must be one of its tensors or a NumPy "
            f"array. Received: a {framework_of(x)} tensor"
        )
    if len(candidates) == 1 and candidates[0] in _RUNNERS:
        return _make_runner(candidates[0], model, x, device)
    runners = []
    for name in filter(_RUNNERS.__contains__, candidates):
        with contextlib.suppress(RuntimeError):  # `device` is in the other's spelling
            runners.append(_make_runner(name, model, x, device))
    # A function of an array belongs to whichever framework it runs on, with any padding.
    for multiple in (1, 128):
        for runner in runners:
            axes = default_axes(runner, model, len(x.shape))
            if can_follow(runner, Padding(x.shape, dict.fromkeys(axes, multiple)).shape):
                return runner
    raise TypeError(
        "`model` must be a torch module, a Keras model on torch or TensorFlow, or a function that "
        "runs on either. If a function cannot be followed without data and needs `halo=`, give "
        f"`x` as that framework's tensor. Received: model of type {type(model).__name__}, x of "
        f"type {type(x).__name__}"
    )


def _make_runner(framework: str, *given: Any) -> Runner:
    module = importlib.import_module(f"slimskip.tiling.{framework}.runner")
    return getattr(module, _RUNNERS[framework])(*given)  # type: ignore[no-any-return]


def can_follow(runner: Runner, shape: Sequence[int]) -> bool:
    try:
        runner.trace(shape, ())
    except TraceFailure as failure:
        return isinstance(failure, FailureAfterRefusal)
    return True


def default_axes(runner: Runner, model: Any, rank: int) -> range:
    """All dimensions but batch and channels, which Keras and TensorFlow have last."""
    keras = sys.modules.get("keras")
    if keras and is_keras_layer(model):
        from slimskip.backends.keras.internals import flatten_layers

        layers = flatten_layers(model)
        formats = (each.data_format for each in layers if getattr(each, "data_format", None))
        last = next(formats, keras.config.image_data_format()) == "channels_last"
    else:
        last = runner.channels_last
    return range(1, rank - 1) if last else range(2, rank)
