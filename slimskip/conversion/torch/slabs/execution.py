"""Running a training step's program in slabs, as one node of autograd's graph."""

import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from slimskip.backends.algorithms.slabs.executor import Execution
from slimskip.backends.algorithms.slabs.program import Program, SlabNode
from slimskip.backends.algorithms.slabs.schedule import SlabSchedule
from slimskip.backends.runners import default_axes
from slimskip.backends.torch import internals
from slimskip.backends.torch.guards import refuse_second_derivative
from slimskip.backends.torch.replay.holding.seals import described, tensors_of
from slimskip.backends.torch.replay.rereading import Reader, verify_before_backward
from slimskip.backends.torch.slabs.ops import TorchSlabOps
from slimskip.backends.torch.slabs.translation import Translation
from slimskip.backends.torch.tracing.recorder import TracedRun


def is_image(tensor: Any) -> bool:
    return torch.is_tensor(tensor) and tensor.ndim > 2 and tensor.layout == torch.strided


class SlabStep:
    """Making it raises `Unstageable`."""

    def __init__(self, model: nn.Module, run: TracedRun, inputs: Sequence[Tensor]) -> None:
        rank = next(filter(is_image, inputs)).ndim
        axes, gradients = default_axes(False, model, rank), [x.requires_grad for x in inputs]
        translation = Translation(run, axes, rank, gradients)
        self._model, self.program = model, translation.program
        self._inputs = dict(zip(translation.inputs, inputs, strict=True))
        self._given = self._inputs | translation.stores()
        self.on_cpu = all(each.is_cpu for each in self._given.values())
        memories = [each.memory for each in run.results]
        self._is_shared = [
            memories.count(each.memory) > 1 or translation.is_outside(each) for each in run.results
        ]

    def run(self, schedule: SlabSchedule) -> Sequence[Tensor]:
        given = {node: x for node, x in self._given.items() if node in self.program.position}
        results: Sequence[Tensor] = _InSlabs.apply(
            self.program, schedule, list(given), *given.values()
        )
        if tracked := [each for each in results if each.requires_grad]:
            verify_before_backward(tracked[0], self._to_verify(results))
        return results

    def _to_verify(self, results: Sequence[Tensor]) -> Iterator[tuple[str, Reader]]:
        """Backward reads no result, but plain code's may. There, results may also share memory."""
        names = {id(x): f"`{name}`" for name, x in tensors_of([weakref.ref(self._model)])}
        names |= {id(x): f"the model's input {at}" for at, x in enumerate(self._inputs.values())}
        for tensor in map(self._given.__getitem__, _read_again(self.program)):
            subject = names.get(id(tensor)) or described(tensor.shape, tensor.dtype)
            yield subject, partial(_unless_edited, tensor, None)
        for at, (node, result) in enumerate(zip(self.program.outputs, results, strict=True)):
            subject, read = f"the model's result {at}", partial(_unless_edited, result.detach())
            if self._is_shared[at]:
                yield f"{subject}, which shares memory", partial(read, None)
            elif _may_be_saved(self.program, node):
                yield subject, partial(read, internals.version_of(result))


def _unless_edited(tensor: Tensor, version: int | None) -> Tensor | None:
    """With a `version`, an edit that autograd has seen needs no check."""
    return tensor if version in (None, internals.version_of(tensor)) else None


def _read_again(program: Program) -> list[SlabNode]:
    """The given tensors that backward may read, whatever the schedule."""
    found = set[SlabNode]()
    for node in reversed(program.nodes):
        if node.needs_gradient or (node in found and node.links):
            found.update(node.inputs)
    return [node for node in program.nodes if node in found and node.run is None]


def _may_be_saved(program: Program, output: SlabNode) -> bool:
    """A convolution or a product does not save its own result."""
    (source,) = output.inputs
    readers = (x for x in program.nodes if source in x.inputs and x is not output)
    return not source.work or any(readers)


class _InSlabs(internals.AutogradFunction):
    @staticmethod
    def forward(
        ctx: Any,
        program: Program,
        schedule: SlabSchedule,
        nodes: Sequence[SlabNode],
        *given: Tensor,
    ) -> tuple[Tensor, ...]:
        stores = dict(zip(nodes, given, strict=True))
        ctx.execution, ctx.nodes = Execution(program, schedule, stores), nodes
        with internals.without_autocast():  # its casts are in the program
            ctx.execution.forward(TorchSlabOps())
        ctx.outputs = program.outputs
        results = [ctx.execution.stores.pop(node) for node in program.outputs]
        pairs = zip(program.outputs, results, strict=True)
        ctx.mark_non_differentiable(*(x for node, x in pairs if not node.needs_gradient))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*given)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("A model that runs in slabs")
        _ = ctx.saved_tensors  # raises in a second backward
        gradients = {
            node: each for node, each in zip(ctx.outputs, upstream, strict=True) if each is not None
        }
        keeps = internals.keeps_graph()
        with internals.without_autocast():
            found = ctx.execution.backward(TorchSlabOps(), gradients, keeps=keeps)
        if not keeps:
            ctx.execution = None
        return None, None, None, *(found.get(node) for node in ctx.nodes)
