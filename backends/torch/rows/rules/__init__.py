"""Which ops can be put off. A rule gives the deferred result, or raises `NotRowWise`."""

from typing import Any

import torch
from torch import Tensor

from slimskip.backends.algorithms.rows.expression import NotRowWise
from slimskip.backends.torch.rows.rules import computing, moving
from slimskip.backends.torch.rows.rules.op_call import OpCall, is_in_place
from slimskip.backends.torch.rows.tensor import Deferred

PRODUCTS = {"mm", "addmm", "bmm"}
BLANKS = {"zeros", "empty", "full", "new_zeros", "new_empty", "new_full"}
CHOICES = {"argmax", "argmin", "max", "min", "topk", "all", "any"}
_ALONG_THE_WIDTH = {
    *("_softmax", "_log_softmax", "logsumexp", "sum", "mean", "amax", "amin", "var", "std"),
    *("linalg_vector_norm", "gather", "glu", *CHOICES),
}
_MOVES = {"clone", "stack", "cat", "index", "index_select"}
_UNTAGGED = {"_to_copy", "masked_fill", "masked_fill_", "gelu_", "leaky_relu_", "hardswish"}


def extend(call: OpCall) -> Any:
    """The deferred result of an op that reads a deferred tensor. Raises `NotRowWise`."""
    name, op = call.name, call.op
    if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags:
        raise NotRowWise
    if is_in_place(op) and not (name.endswith("_") and _may_be_overwritten(call.tensors[0])):
        raise NotRowWise
    if name in PRODUCTS:
        return computing.product(call)
    if name in _MOVES:
        return moving.move(call)
    if name == "copy_":
        return moving.copy(call)
    if name == "nll_loss_forward":
        return computing.pick(call)
    if name in _ALONG_THE_WIDTH and (name == "topk" or "dim" in call.named):
        return computing.along_the_width(call)
    if torch.Tag.pointwise in op.tags or name in _UNTAGGED:
        return computing.pointwise(call)
    raise NotRowWise


def _may_be_overwritten(tensor: Tensor) -> bool:
    """A write that autograd does not follow must not change where gradients go."""
    if not isinstance(tensor, Deferred) or not tensor.is_pending:
        return False
    return tensor.is_tracked if torch.is_grad_enabled() else not tensor.memory.node.needs_gradient
