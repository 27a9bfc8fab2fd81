"""Whether code can run under a plan here, and a warning where it cannot."""

from typing import Any

import torch

from slimskip.backends.frameworks import warn
from slimskip.backends.torch import guards, internals
from slimskip.backends.torch.replay.holding.packing import are_of_checkpoint
from slimskip.backends.torch.replay.watching.tape import active_tape, innermost_tape


def can_plan(mode: str, subject: str, warns: bool) -> bool:
    """False too where an outer plan or region is in charge, and covers this code."""
    if mode == "plain" or not torch.is_grad_enabled():
        return False
    if torch.compiler.is_compiling():
        if warns and not internals.under_export():
            _warn_once_compiled(subject)
        return False
    if active_tape() is not None or torch.is_inference_mode_enabled():
        return False
    if guards.exporting():
        cause = "`torch.fx`" if internals.under_fx() and not internals.under_export() else None
    elif guards.transformed():
        cause = "`torch.func` or forward-mode differentiation"
    elif are_of_checkpoint(internals.saved_tensor_hooks(False)):
        # Its second run must save just what its first did, and no plan can promise that.
        reported = innermost_tape() is not None or internals.backward_pass() != -1
        cause = None if reported else "`checkpoint`"
    else:
        return True
    if cause and warns:
        _warn_of(subject, cause)
    return False


def between_graphs(function: Any, name: str) -> Any:
    """For the forward pass of a Keras model, which keeps its plan by leaving the compiler.

    Keras traces backward into the same graph, so that there would be no two passes to plan.
    """
    if not torch.compiler.is_compiling() or not torch.is_grad_enabled() or internals.under_export():
        return function
    _warn_of_graph_break(name)
    return guards.uncompiled(function)


def _warn_of(subject: str, cause: str) -> None:
    warn(
        f"Under {cause}, {subject} follows no plan, so it loses its saving and any budget. Results "
        'are unchanged. Pass mode="plain" to say so yourself.'
    )


def _warn_once_compiled(subject: str) -> None:
    _warn_of(subject, "`torch.compile`")


def _warn_of_graph_break(name: str) -> None:
    warn(
        f"To follow its plan, `{name}` runs uncompiled in training, and only the rest of the step "
        "is compiled. Results and the saving are unchanged."
    )


for _function in (_warn_once_compiled, _warn_of_graph_break):
    internals.run_while_compiling(_function)
