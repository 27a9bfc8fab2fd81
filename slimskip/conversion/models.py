"""`convert`, its report and its rules, for whichever library a model belongs to."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.frameworks import warn
from slimskip.backends.libraries import check_model, library_of
from slimskip.conversion.findings import Finding
from slimskip.conversion.goals import check_goal
from slimskip.layers.checks import Mode
from slimskip.text import table

Model = TypeVar("Model")


@dataclass(frozen=True)
class Report:
    """The parts of a model, in its own order. Print it for a table.

    `plan` is that of the latest training step, and None before the first. A stock torch DenseNet
    that is fused throughout has one only under a budget.
    """

    findings: tuple[Finding, ...]
    plan: Summary | None = None

    @property
    def converted(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.path != "left")

    @property
    def left(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.path == "left")

    def __str__(self) -> str:
        rows = table([("Part", "Kind", "Path", "Why"), *self.findings])
        counts = f"{len(self.converted)} converted, {len(self.left)} left"
        return "\n".join([rows, counts, *([str(self.plan)] if self.plan else [])])


def convert(
    model: Model, mode: Mode = "lean", *, max_bytes: int | str | None = None, bitwise: bool = False
) -> Model:
    """A new model with the same results in less memory. It shares `model`'s weights and buffers.

    Args:
        model: any torch module, or Keras model. It is not changed.
        mode: "lean" (least memory), "fast" (keeps what is costly to recompute) or "plain"
            (ordinary ops).
        max_bytes: instead of a mode, the most that forward and backward may take,
            as a number, a text such as "6GiB", or "auto" for what the device has left.
            As little as possible is then recomputed.
            A step that cannot fit raises `BudgetError` at the end of its forward pass.
        bitwise: only recompute, so that no sum is taken in another order than in plain code.
    """
    converter = _converter(model)
    lean: Model = converter.convert(model, check_goal(mode, max_bytes, bitwise))
    list(converter.findings(lean))  # a faulty rule of the user's raises now, not in the first step
    if not converter.is_converted(lean):
        warn(f"Nothing in this {type(lean).__name__} is converted: {report(lean).left[-1].reason}.")
    return lean


def report(model: object) -> Report:
    """Which parts of a converted model take which path now, and which are left and why.

    For a model that is not converted, this tells what `convert(model)` would do.
    """
    converter = _converter(model)
    lean = model if converter.is_converted(model) else converter.convert(model, Goal())
    return Report(tuple(converter.findings(lean)), converter.plan_of(lean))


def register_rule(
    block_type: type,
    *,
    dense_layers: Callable[[Any], Any] | None = None,
    forward: Callable[..., Any] | None = None,
) -> None:
    """Teach `convert` a torch module class. With neither option, the block gets a plan.

    Args:
        dense_layers: for a block whose layers each read the concatenation of all features before
            them, and which returns all features. `dense_layers(block)` lists the layers, each a
            module or a list of modules that makes the new features.
        forward: `forward(block, mode, *args, **kwargs)` replaces the block's own `forward`.
    """
    if not isinstance(block_type, type) or library_of(block_type) != "torch":
        raise TypeError(
            "`block_type` must be a subclass of `torch.nn.Module`; Keras models are converted by "
            f"their structure. Received: block_type={block_type!r}"
        )
    given = {"dense_layers": dense_layers, "forward": forward}
    for name, function in given.items():
        if function is not None and not callable(function):
            raise TypeError(f"`{name}` must be a function. Received: {name}={function!r}")
    if None not in given.values():
        raise ValueError("Give `dense_layers` or `forward`. Received: both")
    from slimskip.conversion.torch import models as torch_models

    torch_models.register(block_type, forward, dense_layers)


def _converter(model: object) -> Any:
    return importlib.import_module(f"slimskip.conversion.{check_model('model', model)}.models")
