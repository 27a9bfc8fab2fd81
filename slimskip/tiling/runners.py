"""What a run needs from a framework, and how the framework is chosen."""

import contextlib
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from slimskip.backends.frameworks import framework_of
from slimskip.libraries import is_keras_layer, library_of
from slimskip.tiling.cover import Index
from slimskip.tiling.trace import Trace


class Runner(Protocol):
    """Holds a model and its input `x`."""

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
    framework: str | None
    library = library_of(type(model))
    if library == "keras":
        keras = sys.modules["keras"]
        framework = keras.backend.backend()
        layer: Any = model
        if not layer.built:
            layer(keras.KerasTensor(tuple(x.shape), keras.backend.standardize_dtype(x.dtype)))
    elif library == "torch":
        framework = "torch"
    else:
        loaded = [name for name in ("torch", "tensorflow") if sys.modules.get(name)]
        framework = framework_of(x) or (loaded[0] if len(loaded) == 1 else None)
    if framework_of(x) not in (None, framework):
        raise TypeError(
            f"The model runs on {framework}, so `x` must be one of its tensors or a NumPy array. "
            f"Received: a {framework_of(x)} tensor"
        )
    if framework == "torch":
        from slimskip.tiling.torch.runner import TorchRunner

        return TorchRunner(model, x, device)
    if framework == "tensorflow":
        from slimskip.tiling.tensorflow.runner import TensorFlowRunner

        return TensorFlowRunner(model, x, device)
    raise TypeError(
        "`model` must be a torch module, a Keras model on torch or TensorFlow, or a function of "
        f"such a framework's tensor `x`. Received: model of type {type(model).__name__}, x of "
        f"type {type(x).__name__}"
    )


def default_axes(model: Any, x: Any) -> range:
    """All dimensions but batch and channels, which Keras and TensorFlow have last."""
    keras, torch = sys.modules.get("keras"), sys.modules.get("torch")
    if keras and is_keras_layer(model):
        from slimskip.backends.keras.internals import flatten_layers

        layers = flatten_layers(model)
        formats = (each.data_format for each in layers if getattr(each, "data_format", None))
        last = next(formats, keras.config.image_data_format()) == "channels_last"
    else:
        last = torch is None or framework_of(x) == "tensorflow"
    return range(1, len(x.shape) - 1) if last else range(2, len(x.shape))
