"""Skip sums, skip graphs and skip concatenation, over any layers.

Only the forward passes are written out. They say what is recomputed, and backward follows:

- An edge is always recomputed on its own, so one adapter's activations exist at a time.
- In lean mode a node is forgotten as a whole. Backward merges its edges again, reruns its block,
  and then reruns the edges one by one. In fast mode the merged input is kept.
- A concatenation keeps its result, and each layer is recomputed from its part of it.

Functions that are kept until backward close over no values, only over the layers and their labels.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from slimskip.backends.algorithms import skip_fold
from slimskip.backends.algorithms.skip_plan import Plan
from slimskip.backends.protocols.skips import FoldOps, SkipOps, UserLayer, Value
from slimskip.backends.protocols.types import Shape, Tensor


@dataclass(frozen=True)
class Branch:
    source: Hashable
    label: str
    adapter: UserLayer | None


@dataclass(frozen=True)
class Merge:
    """A node: block(sum or concatenation of its branches)."""

    label: str
    branches: Sequence[Branch]
    block: UserLayer | None = None
    axis: int | None = None  # None: a sum
    widths: list[int | None] = field(default_factory=list)


@dataclass(frozen=True)
class _Term:
    """How to compute one branch from `count` consecutive inputs of its node."""

    label: str
    function: Callable[..., Tensor] | None  # None: the input itself
    layers: Sequence[Any]
    count: int
    total_applies_gate: bool = False


class Merger:
    """Runs the nodes of one forward pass, and holds the values between them."""

    def __init__(self, ops: SkipOps, mode: str, values: Mapping[Any, Value]) -> None:
        self.ops, self.mode = ops, mode
        self.values = dict(values)
        self._derived: dict[Hashable, dict[Hashable, Any]] = {}

    def free(self, source: Hashable) -> None:
        del self.values[source]
        self._derived.pop(source, None)

    def run(self, node: Merge, gates: Sequence[Value | None]) -> Value:
        terms: list[_Term] = []
        inputs: list[Value] = []
        general: list[UserLayer] = []
        for branch, gate in zip(node.branches, gates, strict=True):
            given = [] if gate is None else [gate]
            with _naming(f"{branch.label} of {node.label}"):
                folded = self._folded(branch, given, general)
            term, given = folded or self._general(branch, given, summed=node.axis is None)
            general += [] if folded or branch.adapter is None else [branch.adapter]
            terms.append(term)
            inputs += given
        function = partial(_run_node, self.ops, node, terms)
        if self.mode != "lean" or node.block is None:
            return function(*inputs)
        return self.ops.forget(
            function, [layer.original for layer in (*general, node.block)], *inputs
        )

    def _general(
        self, branch: Branch, gate: list[Value], summed: bool
    ) -> tuple[_Term, list[Value]]:
        ops, adapter = self.ops, branch.adapter
        function = partial(_run_branch, ops, adapter, ops.gated if summed else ops.scaled)
        layers = [] if adapter is None else [adapter.original]
        term = _Term(
            branch.label, function if layers or gate else None, layers, 1 + len(gate), bool(gate)
        )
        return term, [self.values[branch.source], *gate]

    def _folded(
        self, branch: Branch, gate: list[Value], earlier: Sequence[UserLayer]
    ) -> tuple[_Term, list[Value]] | None:
        """Work out the adapter's scale and offset now; None if it has to take the general path."""
        ops, adapter, x = cast(FoldOps, self.ops), branch.adapter, self.values[branch.source]
        if self.mode == "plain" or adapter is None or (fold := adapter.fold) is None:
            return None
        if not (
            skip_fold.pays_off(fold) and skip_fold.suits(fold, ops.shape(x)) and ops.can_fold(x)
        ):
            return None
        # The `earlier` adapters have yet to run, and a norm's updates must stay in order.
        if fold.update and any(part is fold.norm for layer in earlier for part in layer.parts()):
            return None
        derived = self._derived.setdefault(branch.source, {})
        if fold.pool is not None and fold.pool_key not in derived:
            derived[fold.pool_key] = ops.derive(fold.pool, x)
        pooled = x if fold.pool is None else derived[fold.pool_key]
        count, moments = None, ()
        if fold.update is not None:
            normed = pooled if fold.norm_follows_pool else x
            count = skip_fold.pixel_count(fold, ops.shape(normed))
            if count == 1:  # torch's own norm refuses this
                return None
            key = ("moments", fold.axis, fold.pool_key if fold.norm_follows_pool else None)
            if key not in derived:
                derived[key] = ops.keep(partial(ops.moments, axis=fold.axis), [], normed)
            moments = derived[key]
        function = partial(skip_fold.coefficients, ops, fold, count, bool(gate))
        given = [pooled, *ops.keep(function, [adapter.original], *moments, *gate), *moments[:1]]
        return _Term(branch.label, partial(ops.project, fold), [], len(given)), given


def _run_layer(ops: SkipOps, layer: UserLayer, shared: bool, x: Tensor) -> Tensor:
    return layer.run(ops.private(x) if shared and layer.may_write_input else x)


def _run_branch(
    ops: SkipOps,
    adapter: UserLayer | None,
    apply_gate: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    gate: Tensor | None = None,
) -> Tensor:
    term = x if adapter is None else _run_layer(ops, adapter, True, x)
    return term if gate is None else apply_gate(term, gate)


def _run_node(ops: SkipOps, node: Merge, terms: Sequence[_Term], *inputs: Value) -> Value:
    computed = _computed_terms(ops, node, terms, inputs)
    alone = len(terms) == 1 and not terms[0].total_applies_gate and node.block is not None
    if alone:
        [(merged, _)] = computed
    elif node.axis is None:
        merged = ops.total(computed)
    else:
        collector = ops.collector(node.axis, node.widths, reverse=False, reread=False)
        for piece, _ in computed:
            collector.append(piece)
            del piece  # or it would live while the next one is computed
        merged = collector.finish()
    if node.block is None:
        return merged
    with _naming(f"the block of {node.label}, fed by {terms[0].label}"):
        output = ops.keep(
            partial(_run_layer, ops, node.block, alone), [node.block.original], merged
        )
        ops.shape(output)
    return output


def _computed_terms(
    ops: SkipOps, node: Merge, terms: Sequence[_Term], inputs: Sequence[Value]
) -> Iterator[tuple[Value, Value | None]]:
    agreement = _Agreement(ops, node.label, node.axis)

    def compute(term: _Term, given: Sequence[Value]) -> Value:
        with _naming(f"{term.label} of {node.label}"):
            run = ops.recompute if term.layers else ops.keep
            value = given[0] if term.function is None else run(term.function, term.layers, *given)
            agreement.check(term.label, value)
        return value

    start = 0
    for term in terms:
        given = inputs[start : start + term.count]
        start += term.count
        yield compute(term, given), given[-1] if term.total_applies_gate else None


def run_graph(
    ops: SkipOps,
    mode: str,
    plan: Plan,
    order: Sequence[str],
    nodes: Mapping[str, Merge],
    inputs: Sequence[Value],
    gates: Mapping[tuple[str, str], Value],
    on_output: Callable[[str, Value], None] | None = None,
) -> list[Value]:
    merger = Merger(ops, mode, dict(zip(plan.inputs, inputs, strict=True)))
    for name, dying in zip(order, plan.freed(order), strict=True):
        edge_gates = [gates.get((source, name)) for source in plan.sources[name]]
        merger.values[name] = merger.run(nodes[name], edge_gates)
        if on_output is not None:
            on_output(name, merger.values[name])
        for source in dying:
            merger.free(source)
    return [merger.values[name] for name in plan.outputs]


def run_sum(
    ops: SkipOps,
    mode: str,
    branches: Sequence[UserLayer | None],
    inputs: Sequence[Value],
    gates: Sequence[Value] | None,
) -> Value:
    """Σ gates[i] * branches[i](inputs[i]). One input serves every branch."""
    sources = [inputs[0]] * len(branches) if len(inputs) == 1 else inputs
    node = Merge(
        "the SkipSum",
        [
            Branch(id(source), f"branch {index}", layer)
            for index, (source, layer) in enumerate(zip(sources, branches, strict=True))
        ],
    )
    merger = Merger(ops, mode, {id(source): source for source in sources})
    return merger.run(node, [None] * len(branches) if gates is None else gates)


@dataclass(frozen=True)
class Concatenation:
    dense: bool
    keep_input: bool
    new_first: bool
    axis: int


def run_concat(
    ops: SkipOps,
    mode: str,
    options: Concatenation,
    layers: Sequence[UserLayer],
    widths: list[int | None],
    x: Value,
) -> Value:
    """`widths` guesses the width of each piece of the output, in the order they are made."""
    agreement = _Agreement(ops, "the SkipConcat", options.axis)
    collector = ops.collector(options.axis, widths, options.new_first, reread=True)
    if options.keep_input or (options.dense and len(layers) > 1):
        agreement.check("the input", x)
    pieces = [collector.append(x) if options.keep_input else x]
    given = [x]
    for index, layer in enumerate(layers):
        with _naming(f"layer {index} of the SkipConcat"):
            output = _run_concat_layer(ops, mode, options, layer, given)
            agreement.check(f"layer {index}", output)
        pieces.append(collector.append(output))
        given = pieces if options.dense else [output]
        del output
    del given
    return collector.finish()


def _run_concat_layer(
    ops: SkipOps, mode: str, options: Concatenation, layer: UserLayer, given: Sequence[Value]
) -> Value:
    def on_pieces(run: Callable[[Tensor], Tensor], *pieces: Tensor) -> Tensor:
        if len(pieces) > 1:
            return run(ops.concatenate(pieces[::-1] if options.new_first else pieces, options.axis))
        return run(ops.private(pieces[0]) if layer.may_write_input else pieces[0])

    if mode == "fast" and len(given) == 1:
        return ops.keep(partial(on_pieces, layer.run), [layer.original], *given)
    if mode == "fast" and layer.halves is not None:
        head, tail = layer.halves
        narrow = ops.recompute(partial(on_pieces, head), [layer.original], *given)
        return ops.keep(tail, [layer.original], narrow)
    return ops.recompute(partial(on_pieces, layer.run), [layer.original], *given)


class _Agreement:
    """Checks that values can be summed, or concatenated along `axis`. Nothing is broadcast."""

    def __init__(self, ops: SkipOps, owner: str, axis: int | None) -> None:
        self.ops, self.owner, self.axis = ops, owner, axis
        self.first: tuple[str, Shape] | None = None

    def check(self, label: str, value: Value) -> None:
        shape = self.ops.shape(value)
        if shape is None:
            return
        if self.axis is not None and not -len(shape) <= self.axis < len(shape):
            raise ValueError(
                f"In {self.owner}, `axis` must be an axis of what is concatenated. "
                f"Received: axis={self.axis}, and shape {shape} from {label}"
            )
        first_label, first = self.first = self.first or (label, shape)
        free = None if self.axis is None else self.axis % len(shape)
        if len(first) != len(shape) or any(
            axis != free and None not in sizes and sizes[0] != sizes[1]
            for axis, sizes in enumerate(zip(first, shape, strict=True))
        ):
            rule = "be equal" if free is None else f"be equal but for axis {self.axis}"
            raise ValueError(
                f"In {self.owner}, the shapes to merge must {rule}; adapt one of them. "
                f"Received: {first} from {first_label}, and {shape} from {label}"
            )


@contextlib.contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        note = f"Raised in {place}."
        # Keras raises a new error from the first argument alone, which would lose a note.
        if len(error.args) == 1 and str(error) == error.args[0]:
            error.args = (f"{error}\n{note}",)
        else:
            error.add_note(note)
        raise
