"""Backward runs the stages again, so what they read must still be what forward read."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from slimskip.backends.algorithms.slabs.program import Node, Program
from slimskip.backends.torch import internals
from slimskip.backends.torch.checksums import Checksums
from slimskip.backends.torch.replay.holding.seals import can_seal, modified
from slimskip.conversion.torch.slabs.tracing import Step


class _Watched(NamedTuple):
    """`version` is set for a tensor that may be changed in ways that autograd sees."""

    tensor: Tensor
    subject: str
    version: int | None = None


class Guard:
    def __init__(self, step: Step, results: Sequence[Tensor]) -> None:
        self._watched = [each for each in _to_watch(step, results) if can_seal(each.tensor)]
        self._before = [each.tensor.detach() for each in self._watched]
        self._checksums, self._model = Checksums(self._before), step.model

    def check(self) -> None:
        changed = self._checksums.changed()
        for at, (tensor, subject, version) in enumerate(self._watched):
            is_excused = version not in (None, internals.version_of(tensor))
            if (at in changed and not is_excused) or _has_other_data(tensor, self._before[at]):
                raise modified(tensor.untyped_storage(), subject, [self._model])


def _to_watch(step: Step, results: Sequence[Tensor]) -> Iterator[_Watched]:
    """Backward reads no result, but plain code's may. There, two results may also share memory."""
    for node in _read_again(step.program):
        subject = step.inputs.get(node, f"a tensor of shape {node.shape} that the model reads")
        yield _Watched(step.given[node], subject)
    for number, (node, result) in enumerate(zip(step.program.outputs, results, strict=True)):
        if number in step.shared:
            yield _Watched(result.detach(), f"the model's result {number}, which shares memory")
        elif _may_be_saved(step.program, node):
            subject = f"the model's result {number}"
            yield _Watched(result.detach(), subject, internals.version_of(result))


def _read_again(program: Program) -> list[Node]:
    """The given tensors that backward may read, whatever the schedule."""
    found = set[Node]()
    for node in reversed(program.nodes):
        if node.needs_gradient or (node in found and node.links):
            found.update(node.inputs)
    return [node for node in program.nodes if node in found and node.run is None]


def _may_be_saved(program: Program, output: Node) -> bool:
    """A convolution or a product does not save its own result."""
    (source,) = output.inputs
    readers = (x for x in program.nodes if source in x.inputs and x is not output)
    return not source.work or any(readers)


def _has_other_data(now: Tensor, before: Tensor) -> bool:
    """After `.data = ...`."""
    if now.untyped_storage() is before.untyped_storage():
        return False
    return now.device != before.device or not torch.equal(now, before)
