"""All that a Keras layer or a plan asks of the framework under it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from slimskip.backends.algorithms.budget_corrections import Measurable
from slimskip.backends.algorithms.dense import Layer
from slimskip.backends.algorithms.loss.row_check import Followed, Shape
from slimskip.backends.algorithms.planning.planner import Planner
from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.protocols.decoder import DecoderOpsMaker, Recurrence
from slimskip.backends.protocols.dense import Moments
from slimskip.backends.protocols.loss import CompiledHeads
from slimskip.backends.protocols.memory import Memory
from slimskip.backends.protocols.skips import Float64, SkipRunner
from slimskip.backends.protocols.types import Tensor

Feature = Literal["dense", "recompute", "plan", "skips", "decoder", "step_buffer"]


class Planning(Protocol):
    """The plans of one layer. `plan` describes the latest step's."""

    planner: Planner
    plan: Summary | None
    subject: str
    batch_size: int | None  # the largest that is to come, if a trace will not show it
    is_measured: bool  # whether the compiler will be asked for the step's peak

    def on_plan(self, plan: Summary, is_new: bool) -> None: ...


class CompiledStep(Measurable, Protocol):
    def run(self) -> Any: ...


CompiledStepMaker = Callable[[Callable[[Any], Any], Any], CompiledStep]  # (the step, its data)


class DenseBridge(Protocol):
    def run_dense(
        self,
        x: Tensor,
        layers: Sequence[Layer],
        *,
        channel_axis: int,
        keep_input: bool = True,
        keep_bottlenecks: bool = False,
    ) -> tuple[Tensor, list[Moments | None]]:
        """The output of a block or a transition, and each stage's moments if it measured them."""

    def keep_mask(self, dropped_ones: Tensor, channel_axis: int) -> Tensor:
        """A layer's mask, from what its dropout has made of ones."""


class Recomputer(Protocol):
    def __call__(self, function: Callable[..., Any], layers: Sequence[Any], *inputs: Tensor) -> Any:
        """`function(*inputs)`, which calls `layers`. Only `inputs` are kept for backward."""


@dataclass
class Backend:
    """A `Feature` that is None runs in ordinary Keras ops, with a warning."""

    name: str
    dense: DenseBridge | None = None
    recompute: Recomputer | None = None
    # (function, planning, the layer that it calls) -> function(), under a plan
    plan: Callable[[Callable[[], Any], Planning, Any], Any] | None = None
    memory: Memory | None = None  # needed with `plan`
    skips: SkipRunner | None = None
    decoder: DecoderOpsMaker | None = None
    recurrence: Recurrence | None = None
    step_buffer: type | None = None  # the base class of `StepBuffer`
    # (real features, a call of a head, a shape, an axis) -> what a run without data shows
    follow_head: Callable[[Tensor, Callable[[Tensor], Tensor], Shape, int], Followed] | None = None
    compiled_heads: CompiledHeads | None = None  # not needed if the plan itself cuts up logits

    # a step's data -> how to trace that step, if a compiler can tell what it will take
    compiled_step: Callable[[Any], CompiledStepMaker | None] = lambda data: None
    traces_steps: bool = False
    index_dtype: str = "int32"  # of the `arange` of `decoder`
    mutable_tensors: bool = False  # `x += y` in a user's layer writes in place
    trains_in_slabs: bool = False
    keeps_activations: bool = False  # `SkipOps.keep` does not recompute
    exporting: Callable[[], bool] = lambda: False
    is_traced: Callable[[Any], bool] = lambda value: False  # a graph's tensor, of unknown value
    is_hooked: Callable[[Any], bool] = lambda layer: False
    uncompiled: Callable[[Any], Any] = lambda function: function
    # (a planned forward pass, its layer's name) -> that function, uncompiled if it is to train
    between_graphs: Callable[[Any, str], Any] = lambda function, name: function
    has_values: Callable[[Tensor], bool] = lambda features: True  # and not only a shape
    as_tensor: Callable[[Any], Tensor] = lambda stored_value: stored_value
    own_layout: Callable[[Tensor], Tensor] = lambda keras_kernel: keras_kernel
    float64_of: Callable[[Tensor], Float64] = lambda weight: "missing"
