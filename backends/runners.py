"""What `tiled` needs from a framework, and how the framework is chosen."""

import contextlib
import importlib
import itertools
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from slimskip.backends.algorithms.slabs.executor import Index, SlabOps
from slimskip.backends.algorithms.slabs.padding import Padding
from slimskip.backends.algorithms.slabs.spilling import Spill
from slimskip.backends.algorithms.tracing.building import Recorded, Unstageable
from slimskip.backends.algorithms.tracing.trace import ImageTrace
from slimskip.backends.frameworks import framework_of
from slimskip.backends.layers_seen import FailureAfterRefusal, TraceFailure
from slimskip.backends.libraries import is_keras_layer, library_of
from slimskip.backends.structures import flatten, rebuild

_RUNNERS = {"torch": "TorchTileRunner", "tensorflow": "TensorFlowRunner"}


class TileRunner(Protocol):
    """Holds a model and its input `x`, which it reads through `padding`."""

    channels_last: bool  # the framework's custom
    padding: Padding

    @property
    def runs_on_host(self) -> bool: ...

    @property
    def result_shares_device(self) -> bool:
        """Whether a new result takes memory where the model runs."""

    def trace(self, shape: Sequence[int], axes: Collection[int]) -> ImageTrace:
        """Follow the model on an input of this shape. Raises `TraceFailure`."""

    def record(
        self, call: Callable[..., Any], runners: Sequence[Any], axes: Collection[int]
    ) -> Recorded:
        """`call` as a program, for the whole inputs of all `runners`. Raises `Unstageable`."""

    def slab_ops(self, spill: Spill) -> contextlib.AbstractContextManager[SlabOps]: ...

    def read(self, source: Index) -> Any:
        """A copy of `x[source]`, where the model runs."""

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


def call_of(model: Callable[..., Any], x: Any) -> Callable[..., Any]:
    """The model as a function of the arrays in `x`. Outside Keras a tuple holds its arguments."""
    if hasattr(x, "shape"):
        return model
    spreads = isinstance(x, tuple) and not is_keras_layer(model)
    template = rebuild(x, itertools.count())

    def call(*inputs: Any) -> Any:
        given = rebuild(template, iter(inputs))
        return model(*given) if spreads else model(given)

    return call


def choose_runners(model: Callable[..., Any], x: Any, device: Any) -> list[TileRunner]:
    """One for each array in `x`."""
    arrays, library = [x] if hasattr(x, "shape") else flatten(x), library_of(type(model))
    kinds: list[str] = [kind for kind in map(framework_of, arrays) if kind]
    if library == "keras":
        keras = sys.modules["keras"]
        candidates: list[str] = [keras.backend.backend()]
        if not model.built:  # type: ignore[attr-defined]
            dtypes = (keras.backend.standardize_dtype(each.dtype) for each in arrays)
            call_of(model, x)(*map(keras.KerasTensor, (tuple(x.shape) for x in arrays), dtypes))
    elif framework := library or "".join(kinds[:1]):
        candidates = [framework]
    else:
        candidates = [name for name in _RUNNERS if sys.modules.get(name)]
    if strangers := [kind for kind in kinds if kind not in candidates]:
        raise TypeError(
            f"The model runs on {candidates[0]}, so `x` must be one of its tensors or a NumPy "
            f"array. Received: a {strangers[0]} tensor"
        )
    if len(candidates) == 1 and candidates[0] in _RUNNERS:
        return [_make_runner(candidates[0], model, each, device) for each in arrays]
    teams = []
    for name in filter(_RUNNERS.__contains__, candidates):
        with contextlib.suppress(RuntimeError):  # `device` is in the other's spelling
            teams.append([_make_runner(name, model, each, device) for each in arrays])
    # A function of an array belongs to whichever framework it runs on, with any padding.
    shape = arrays[0].shape
    for multiple in (1, 128):
        for runners in teams:
            axes = default_axes(runners[0].channels_last, model, len(shape))
            if not hasattr(x, "shape"):
                with contextlib.suppress(Unstageable):
                    runners[0].record(call_of(model, x), runners, axes)
                    return runners
            elif can_follow(runners[0], Padding(shape, dict.fromkeys(axes, multiple)).shape):
                return runners
    raise TypeError(
        "`model` must be a torch module, a Keras model on torch or TensorFlow, or a function that "
        "runs on either. If a function cannot be followed without data and needs `halo=`, give "
        f"`x` as that framework's tensor. Received: model of type {type(model).__name__}, x of "
        f"type {type(x).__name__}"
    )


def _make_runner(framework: str, *given: Any) -> TileRunner:
    module = importlib.import_module(f"slimskip.backends.{framework}.slabs.runner")
    return getattr(module, _RUNNERS[framework])(*given)  # type: ignore[no-any-return]


def can_follow(runner: TileRunner, shape: Sequence[int]) -> bool:
    try:
        runner.trace(shape, ())
    except TraceFailure as failure:
        return isinstance(failure, FailureAfterRefusal)
    return True


def default_axes(channels_last: bool, model: Any, rank: int) -> range:
    """All dimensions but batch and channels, which Keras and TensorFlow have last."""
    keras = sys.modules.get("keras")
    if keras and is_keras_layer(model):
        from slimskip.backends.keras.internals import flatten_layers

        layers = flatten_layers(model)
        formats = (each.data_format for each in layers if getattr(each, "data_format", None))
        last = next(formats, keras.config.image_data_format()) == "channels_last"
    else:
        last = channels_last
    return range(1, rank - 1) if last else range(2, rank)


def must_be_called(model: Any) -> bool:
    """Stages run a trace, which a hook, a compiler or a function's own state would not see."""
    if not (torch := sys.modules.get("torch")) or not isinstance(model, torch.nn.Module):
        return not is_keras_layer(model)
    from slimskip.backends.torch import guards, internals

    return internals.has_global_hooks() or any(
        internals.has_hooks(x) or guards.is_compiled(x) for x in model.modules()
    )
