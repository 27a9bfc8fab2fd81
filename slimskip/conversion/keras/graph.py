"""The graph of a Functional model: who makes each tensor, who reads it, and in which order.

Keras has no public view of its graph, so every use of its node objects is in this file.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from slimskip.backends.algorithms import liveness
from slimskip.backends.keras import internals
from slimskip.layers.keras.dispatch import keras
from slimskip.layers.keras.stock import is_stock

Symbol = Any  # a KerasTensor. It overloads `==`, so symbols are compared by identity.
Values = dict[int, Any]
Functional = internals.functional_class()


def overrides(training: bool | None) -> bool:
    """Whether a model's `training` replaces that of every call in it, as before Keras 3.16."""
    return internals.MODEL_OVERRIDES and training is not None


class LayerNode:
    """One call of a layer or an op."""

    def __init__(self, node: Any, position: int) -> None:
        self.position = position
        self.operation: Any = node.operation
        self.inputs: list[Symbol] = list(node.input_tensors)
        self.outputs: list[Symbol] = list(node.outputs)
        self.arguments: tuple[Any, ...] = tuple(node.arguments.args)
        self.keywords: dict[str, Any] = dict(node.arguments.kwargs)
        self.filled_in = node.arguments.fill_in  # values -> (args, kwargs)
        # A call with an explicit `training=` pins that value for every later call too. `pinned`
        # holds the value that reaches this call, and is empty if it gets the model's.
        self.graph_has_pins = False
        self.pinned: tuple[bool | None, ...] = ()

    @property
    def takes_only_tensors(self) -> bool:
        """Whether nothing but tensors is passed, apart from `training` and an empty `mask`."""
        keywords = {
            name: value
            for name, value in self.keywords.items()
            if name != "training" and not (name == "mask" and value is None)
        }
        return len(keras.tree.flatten((self.arguments, keywords))) == len(self.inputs)

    def is_layer(self, *types: type) -> bool:
        """Whether reading the layer's weights in place of this call changes nothing."""
        return is_stock(self.operation, *types) and self.takes_only_tensors

    def is_op(self, *names: str) -> bool:
        """Whether it is one of these classes behind `keras.ops`, which Keras does not export."""
        cls = type(self.operation)
        return cls.__module__.startswith(internals.OPS) and cls.__name__ in names

    def training(self, inherited: bool | None) -> bool | None:
        return self.pinned[0] if self.pinned else inherited

    def run(self, values: Values, caller: Any, training: bool | None) -> None:
        """Add the call's results to `values`. `caller` is the layer that is now running."""
        if self.graph_has_pins or overrides(training):
            set_training(caller, self.training(training))
        args, kwargs = self.filled_in(values)
        if overrides(training) and "training" in kwargs:
            kwargs = {**kwargs, "training": training}
        results = self.operation(*args, **kwargs)
        values.update(zip(map(id, self.outputs), keras.tree.flatten(results), strict=False))


class Region(NamedTuple):
    """Calls, in order, that make `result` from `source` alone."""

    source: Symbol
    calls: tuple[LayerNode, ...]
    result: Symbol

    @property
    def is_linear(self) -> bool:
        made = [self.source, *(call.outputs[0] for call in self.calls)]
        return all(
            len(call.inputs) == len(call.outputs) == 1 and call.inputs[0] is before
            for call, before in zip(self.calls, made, strict=False)
        )


class Graph:
    def __init__(self, model: Any) -> None:
        by_depth = internals.nodes_by_depth(model)
        nodes = [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]
        nodes = [node for node in nodes if node.operation is not None and not node.is_input]
        self.calls = [LayerNode(node, position) for position, node in enumerate(nodes)]
        self.inputs: list[Symbol] = list(model.inputs)
        self.outputs: list[Symbol] = list(model.outputs)
        self._returned = set(map(id, self.outputs))
        self._makers = {id(symbol): call for call in self.calls for symbol in call.outputs}
        self._readers: dict[int, list[LayerNode]] = defaultdict(list)
        for call in self.calls:
            for symbol in call.inputs:
                self._readers[id(symbol)].append(call)
        self.last_pin = self._follow_training()

    def maker(self, symbol: Symbol) -> LayerNode | None:
        return self._makers.get(id(symbol))

    def readers(self, symbol: Symbol) -> list[LayerNode]:
        return self._readers.get(id(symbol), [])

    def position(self, symbol: Symbol) -> int:
        maker = self.maker(symbol)
        return -1 if maker is None else maker.position

    def returns(self, symbol: Symbol) -> bool:
        return id(symbol) in self._returned

    def escapes(self, symbol: Symbol, calls: set[LayerNode]) -> bool:
        """Whether anything but `calls` needs `symbol`."""
        return self.returns(symbol) or not calls.issuperset(self.readers(symbol))

    def tap_in(self, region: Region) -> LayerNode | None:
        """A call inside `region` whose result is needed outside it."""
        inside = set(region.calls)
        for call in region.calls:
            if any(s is not region.result and self.escapes(s, inside) for s in call.outputs):
                return call
        return None

    def _follow_training(self) -> tuple[bool | None, ...]:
        """Tell each call which explicit `training=` reaches it, and return the last of them."""
        pin: tuple[bool | None, ...] = ()
        for call in self.calls:
            if isinstance(call.keywords.get("training", ...), bool | None):
                pin = (call.keywords["training"],)
            call.pinned = pin
            if (inner := functional_of(call.operation)) is not None:
                pin = Graph(inner).last_pin or pin
        if internals.MODEL_OVERRIDES:
            # Here a pin counts only if the model gets `training=None`. False then changes nothing,
            # so only a True is reported, and `LeanGraph` leaves such a call to Keras.
            trains = (True,) in (pin, *(call.pinned for call in self.calls))
            for call in self.calls:
                call.pinned = ()
            return (True,) * trains
        for call in self.calls:
            call.graph_has_pins = bool(pin)
        return pin


def functional_of(model: Any) -> Any:
    """The Functional model that a call of `model` runs, or None."""
    if isinstance(model, keras.Sequential):
        return internals.inner_functional(model)
    return model if isinstance(model, keras.Model) and isinstance(model, keras.Function) else None


def has_call_context() -> bool:
    return internals.get_state("current_call_ctx") is not None


@contextlib.contextmanager
def call_context(model: Any) -> Iterator[None]:
    """Close the context that `get_training` opens under a direct `model.call(x)`.

    Left open, it would hand the `training` of one later call on to the next, of any model.
    """
    direct = not has_call_context()
    try:
        yield
    finally:
        if direct:
            internals.close_call_context(model)


def get_training(caller: Any) -> bool | None:
    return internals.call_context(caller).get_value("training")  # type: ignore[no-any-return]


def set_training(caller: Any, training: bool | None) -> None:
    internals.call_context(caller).set_value("training", training)


def last_uses(steps: Sequence[Any], kept: Iterable[Symbol]) -> list[list[int]]:
    """For each step, the ids of the symbols that are not needed after it."""
    return liveness.dying([map(id, (*s.outputs, *s.inputs)) for s in steps], map(id, kept))
