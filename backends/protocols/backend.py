"""All that a Keras layer asks of the framework under it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from slimskip.backends.protocols.skips import Float64, SkipOps, Value
from slimskip.backends.protocols.types import Tensor

Feature = Literal["dense", "recompute", "plan", "skips", "decoder", "step_buffer"]
# (ops, mode, inputs) -> outputs
SkipPass = Callable[[SkipOps, str, list[Value]], list[Value]]


class Planning(Protocol):
    """The plans of one layer. `on_plan` gets each step's `Summary`, and whether it is new."""

    planner: Any
    plan: Any
    subject: str
    batch_size: int | None  # the largest that is to come, if a trace will not show it

    def on_plan(self, plan: Any, is_new: bool) -> None: ...


@dataclass
class Backend:
    """A `Feature` that is None runs in ordinary Keras ops, with a warning."""

    name: str
    # `run_dense(x, layers, *, channel_axis, keep_input, keep_bottlenecks)` gives the output of a
    # block or a transition, and each stage's `Moments` if it measured them.
    # `keep_mask(dropped_ones, channel_axis)` gives a layer's mask from its dropout's work on ones.
    dense: Any = None
    # (function, layers, *inputs) -> function(*inputs), keeping only `inputs` for backward
    recompute: Any = None
    # (function, a `Planning`, the layer that it calls) -> function(), under a plan
    plan: Any = None
    # (a `SkipPass`, mode, layers, inputs, dtype) -> the outputs, or None to use Keras's ops
    skips: Any = None
    # (step or None, head, mode, segment_steps, training) -> `DecoderOps`, and whether to read head
    decoder: Any = None
    step_buffer: Any = None  # the base class of `StepBuffer`
    # (head, features) -> a context in which a call leaves no trace but in Keras's own state. It
    # gives a function that says whether the head has changed any other.
    rehearsal: Any = None

    index_dtype: str = "int32"  # of the `arange` of `decoder`
    mutable_tensors: bool = False  # `x += y` in a user's layer writes in place
    trains_in_slabs: bool = False
    keeps_activations: bool = False  # `SkipOps.keep` does not recompute
    exporting: Callable[[], bool] = lambda: False
    is_traced: Callable[[Any], bool] = lambda value: False  # a graph's tensor, of unknown value
    is_hooked: Callable[[Any], bool] = lambda layer: False
    uncompiled: Callable[[Any], Any] = lambda function: function
    can_rehearse: Callable[[Tensor], bool] = lambda features: True
    escapes_keras: Callable[[Any], bool] = lambda call: False  # it does what no rehearsal undoes
    as_tensor: Callable[[Any], Tensor] = lambda stored_value: stored_value
    own_layout: Callable[[Tensor], Tensor] = lambda keras_kernel: keras_kernel
    float64_of: Callable[[Tensor], Float64] = lambda weight: "missing"
