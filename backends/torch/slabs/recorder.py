"""Records a run on fake tensors as a program, in which no op changes its input."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from slimskip.backends.algorithms.slabs.program import Node, Program, Reduction
from slimskip.backends.algorithms.tracing.building import Builder, Rule, Unstageable, elementwise
from slimskip.backends.algorithms.tracing.trace import RANDOM, Lines, Trace, Value
from slimskip.backends.layers_seen import LayersSeen, NotBuilt
from slimskip.backends.structures import flatten, rebuild
from slimskip.backends.torch.internals import is_fake
from slimskip.backends.torch.ops import reach
from slimskip.backends.torch.slabs import calls, convolution, expansions
from slimskip.backends.torch.tracing.following import Call, Follower, without_data
from slimskip.backends.torch.tracing.layouts import order_of

_OF_MEMORY = ("as_strided", "set_", "resize", "_nested", "_sparse", "to_sparse")


class _Known(NamedTuple):
    node: Node
    place: object
    writes: int


class Recorder(Follower):
    """`given` has the real tensors that the model read, such as its weights."""

    def __init__(self, in_training: torch.nn.Module | None = None) -> None:
        super().__init__()
        self.trains = in_training is not None
        self.builder, self.layers = Builder(), LayersSeen(in_training)
        self.given: dict[Node, Tensor] = {}
        self.known = WeakIdKeyDictionary()
        self._writes = WeakIdKeyDictionary()  # by storage
        # The storages whose writes somebody else would see, each with the real one that it views.
        self._borrowed = WeakIdKeyDictionary()
        self._written: dict[Node, Node] = {}  # each given tensor's last value
        self._where = ""

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Inside it, tensors are fake. Enter `following` too, round the model's call."""
        caches = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # or a later step could be given a fake weight
        try:
            with self.layers.watching(), without_data(), torch.set_grad_enabled(self.trains):
                yield
        except NotBuilt:
            raise
        except Exception as error:
            # Keras raises an error anew, with a preamble, at each layer that it passes.
            if own := next((x for x in _chain(error)[::-1] if isinstance(x, Unstageable)), None):
                raise own from None
            raise Unstageable(str(self.layers.failure(error))) from error
        finally:
            torch.set_autocast_cache_enabled(caches)

    def add_input(self, fake: Tensor, axes: Collection[int], needs_gradient: bool = False) -> Node:
        node = self.builder.given(fake.shape, fake.itemsize, fake.dtype, axes)
        node.needs_gradient = needs_gradient
        if self.trains:
            self._borrowed[fake.untyped_storage()] = None
        self._note(fake, node)
        return node

    def finish(self, results: Sequence[Tensor]) -> Program:
        outputs = [self.builder.output(self.node_of(x), self._handing_over(x)) for x in results]
        for old, new in self._written.items():
            tensor = self.given[old]

            def commit(value: Tensor, tensor: Tensor = tensor) -> Tensor:
                return tensor.copy_(value)

            with torch.no_grad():
                self.emit(commit, [new], old.shape, old.dtype).has_effect = True
        return self.builder.finish(outputs)

    def _handing_over(self, result: Tensor) -> calls.Run:
        """In training a result is a tensor of its own, laid out as plain code would have it."""
        if not self.trains:
            return lambda inputs, _: inputs[0]
        order = order_of(result.stride())
        like: dict[str, Any] = {"dtype": result.dtype, "device": result.device}
        return lambda inputs, part: torch.empty_permuted(part.shape, order, **like).copy_(inputs[0])

    def stores(self) -> dict[Node, Tensor]:
        """What the program reads of `given`. Backward still reads what a tensor was before."""
        return {
            node: tensor.clone() if self._count_writes(tensor) or tensor.is_inference() else tensor
            for node, tensor in self.given.items()
        }

    def node_of(self, tensor: Tensor) -> Node:
        if tensor not in self.known:
            if is_fake(tensor) or tensor.layout != torch.strided:
                raise Unstageable(f"{self._where} reads a tensor that cannot be followed")
            node = self.builder.given(tensor.shape, tensor.itemsize, tensor.dtype, ())
            node.needs_gradient, self.given[node] = self.trains and tensor.requires_grad, tensor
            self.known[tensor] = _Known(node, self._state_of(tensor)[0], 0)
        known: _Known = self.known[tensor]
        if known[1:] != self._state_of(tensor):
            raise Unstageable(f"{self._where} reads a tensor that was changed through another one")
        return known.node

    def _state_of(self, tensor: Tensor) -> tuple[object, int]:
        storage = tensor.untyped_storage()
        place = id(storage), tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return place, self._count_writes(tensor)

    def _count_writes(self, tensor: Tensor) -> int:
        viewed = self._borrowed.get(storage := tensor.untyped_storage())
        return self._writes.get(storage if viewed is None else viewed, 0)  # type: ignore[no-any-return]

    def _note(self, tensor: Tensor, node: Node) -> None:
        self.known[tensor] = _Known(node, *self._state_of(tensor))

    def write(self, tensor: Tensor, node: Node) -> None:
        old, storage = self.node_of(tensor), tensor.untyped_storage()
        hides_a_change = old.needs_gradient and not (torch.is_grad_enabled() and is_fake(tensor))
        if hides_a_change or storage in self._borrowed:
            raise Unstageable(f"{self._where} writes into an input, a weight or a view of one")
        if not is_fake(tensor):
            self._written[next(x for x, given in self.given.items() if given is tensor)] = node
        self._writes[storage] = self._writes.get(storage, 0) + 1
        self._note(tensor, node)

    def emit(
        self,
        function: Callable[..., Tensor],
        inputs: Sequence[Node],
        shape: Sequence[int],
        dtype: torch.dtype,
        *,
        is_local: bool = False,
        reduction: Reduction | None = None,
    ) -> Node:
        """A node of `function(*inputs)`. If `is_local`, it keeps the positions of the first."""
        node = self._node(lambda given, _: function(*given), inputs, shape, dtype)
        node.reduction = reduction

        def rule(trace: Trace, operands: list[Value], output: Value) -> Lines:
            alike = (x for x in operands if len(x.shape) == len(output.shape))
            return elementwise(trace, list(alike), output)

        cuts_channels = is_local and len(inputs[-1].shape) > len(shape)
        cuts_channels = cuts_channels and any(inputs[-1].shape[d + 1] > 1 for d in inputs[0].lines)
        return self._add(node, rule if is_local and not cuts_channels else None)

    def _node(
        self, run: calls.Run, inputs: Sequence[Node], shape: Sequence[int], dtype: torch.dtype
    ) -> Node:
        node = Node(tuple(shape), dtype.itemsize, dtype, self._where, inputs, run)
        is_float = dtype.is_floating_point or dtype.is_complex
        follows = torch.is_grad_enabled() and any(each.needs_gradient for each in inputs)
        node.needs_gradient = is_float and follows
        return node

    def _add(self, node: Node, rule: Rule | None) -> Node:
        if not node.needs_gradient and any(each.needs_gradient for each in node.inputs):
            run = node.run
            assert run is not None
            node.run = lambda inputs, part: run([each.detach() for each in inputs], part)
        return self.builder.add(node, rule)

    def follow(self, call: Call) -> None:
        self._where = f"{self.layers.current}: `{call.op}`"
        self._check(call)
        nodes = [self._result(call, number) for number in range(len(call.tensors))]
        first = call.args[0] if call.args and torch.is_tensor(call.args[0]) else None
        for tensor, node in zip(call.tensors, nodes, strict=True):
            if call.written:
                self.write(tensor, node)
                continue
            is_view = call.func.is_view and call.op != "lift_fresh"
            if is_view and first is not None and not is_fake(first):
                self._borrowed[tensor.untyped_storage()] = first.untyped_storage()
            self._note(tensor, node)

    def _check(self, call: Call) -> None:
        first = call.args[0] if call.args else None
        if call.written and (len(call.tensors) > 1 or call.written[0] is not first):
            raise Unstageable(f"{self._where} writes into an argument other than its first")
        hides_writes = "running_mean" in call.arguments and call.rule is None
        is_foreign = call.func.namespace != "aten"
        if call.op.startswith(_OF_MEMORY) or hides_writes or (is_foreign and self.trains):
            raise Unstageable(f"{self._where} is not an op that can run on a part of a tensor")
        if calls.is_random(call) and not self.trains:
            raise Unstageable(f"{self._where} {RANDOM}")

    def _result(self, call: Call, number: int) -> Node:
        if expansions.needs_statistics(call):
            return expansions.norm(self, call)
        is_random = calls.is_random(call)
        if is_random and "dropout" in call.op and (found := expansions.dropout(self, call)):
            return found
        given, like = calls.given_arguments(call), call.tensors[number]
        read = flatten(given)[calls.reads_only_layout(call) :]
        inputs = [self.node_of(leaf) for leaf in read if torch.is_tensor(leaf)]
        node = self._node(calls.run_of(call, number), inputs, like.shape, like.dtype)
        node.needs_gradient &= not call.op.startswith("detach") and not call.op.endswith("_like")
        node.has_effect = is_random
        if is_random and (node.needs_gradient or len(call.tensors) > 1):
            raise Unstageable(f"{self._where} draws random numbers, which backward would need")
        if node.needs_gradient and call.op.endswith("forward_only"):  # chosen for lack of a graph
            raise Unstageable(f"{self._where} has no gradient")
        if not is_random and not calls.reads_only_layout(call):
            self.builder.link(node, _rule_of(call, number))
        if node.refusal and (found := expansions.reduction(self, call, number)):
            return found
        calls.estimate(node, call, inputs)
        if reach.is_convolution(call.op):
            convolution.describe(node, call.op, call.arguments)
        elif call.op == "expand" and not inputs[0].lines:
            self.builder.spread(node)
        return self._add(node, None)


def _chain(error: BaseException | None) -> list[BaseException]:
    return [] if error is None else [error, *_chain(error.__context__)]


def _rule_of(call: Call, number: int) -> Rule:
    given = calls.given_arguments(call)

    def rule(trace: Trace, operands: list[Value], output: Value) -> Lines:
        values = iter(operands)
        named = rebuild(given, (next(values) if torch.is_tensor(x) else x for x in flatten(given)))
        arguments = call.arguments | {name: x for name, x in named.items() if x is not None}
        return (call.rule or reach.refuse)(
            trace, call.op, arguments | {"output_number": number}, output
        )

    return rule
