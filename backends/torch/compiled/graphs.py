"""One graph on its way through AOTAutograd, and then as it runs.

AOTAutograd's cache knows nothing of plans, so it is off, and a graph is planned in every process.
The plan is the same each time, so Inductor finds the kernels in its own cache.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from slimskip.backends.algorithms.planning import fit
from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.algorithms.planning.summary import InnerPlan, Summary
from slimskip.backends.frameworks import warn
from slimskip.backends.torch import internals as core
from slimskip.backends.torch.compiled import internals, nodes
from slimskip.backends.torch.compiled.kernels import Step, returned
from slimskip.backends.torch.compiled.planning import Order, plan_step
from slimskip.backends.torch.compiled.recording import Forward, record_forward, saving_later
from slimskip.backends.torch.compiled.rewriting import rewrite
from slimskip.backends.torch.compiled.sizes import Sizes, is_symbol
from slimskip.backends.torch.ops.costs import OpCost
from slimskip.backends.torch.replay.rereading import seal_for_backward
from slimskip.backends.torch.replay.watching.tape import Tape, active_tape
from slimskip.backends.torch.replay.watching.watcher import Paused

_REMEMBERED_SIZES = 1024


class _Figures(NamedTuple):
    summary: Summary
    cost: OpCost
    inner_plan: InnerPlan


class _Call(threading.local):
    """What a graph's two wrappers tell each other. torch's autograd function is between them."""

    tape: Tape | None = None
    reread: Sequence[Tensor] = ()


class CompiledGraph:
    """`goal` is None for a graph in a region, which needs no plan.

    Args:
        is_part: other code runs between its two passes.
        is_alone: no other graph or op shares the goal's budget.
    """

    def __init__(self, goal: Goal | None, *, is_part: bool, is_alone: bool) -> None:
        self._goal, self._is_part, self._is_alone = goal, is_part, is_alone
        self._has_budget = goal is not None and goal.max_bytes is not None
        self.order: Order | None = None
        self.has_backward = False
        self.on_plan: Callable[[Summary], None] | None = None
        self._fuses = self._is_replayable = False
        self._symbols: list[fx.Node] = []
        self._reread: list[int] = []  # the inputs that backward's copies of kernels read
        self._call = _Call()
        self._figures = functools.lru_cache(_REMEMBERED_SIZES)(self._find_figures)

    def compile(self, aot: Any, module: Any, inputs: Any, **options: Any) -> Callable[..., Any]:
        """In place of `aot(module, inputs, **options)`."""
        partition = options.get("partition_fn") or internals.default_partition()
        self._fuses = internals.is_inductor(partition)
        untrained = list(map(_is_untrained, inputs))  # the inputs themselves must not be held
        options |= {
            "partition_fn": partial(self._partition, partition, untrained),
            "fw_compiler": partial(self._compile_forward, options["fw_compiler"]),
            "bw_compiler": partial(self._compile_backward, options["bw_compiler"]),
            "inference_compiler": partial(self._compile_forward, options["inference_compiler"]),
        }
        with internals.without_aot_cache():
            compiled = aot(module, inputs, **options)
        if self._goal is None and self.has_backward and not self._is_replayable:
            return module.forward  # type: ignore[no-any-return]  # the tape replays what it can
        return partial(self._run, compiled)

    def _partition(
        self, partition: Any, is_untrained: list[bool], joint: Any, inputs: Any, **options: Any
    ) -> Any:
        forward, backward = partition(joint, inputs, **options)
        if not isinstance(inputs, tuple):  # the body of a higher-order op
            return forward, backward
        count = options["num_fwd_outputs"]
        step = Step(forward.graph, backward.graph, count, self._fuses)
        self.order, self.has_backward = Order(step, step.backward, {}), True
        if self._goal is None:
            return forward, backward
        given = forward.graph.find_nodes(op="placeholder")
        untrained = {x for x in given if internals.argument_of(x, is_untrained)}
        self.order = self._plan(step, self._goal, untrained)
        read = {each for kernel in self.order.repeated for each in kernel.reads}
        self._reread = _positions(forward.graph, read)
        return forward, rewrite(self.order, forward, backward)

    def _plan(self, step: Step, goal: Goal, untrained: set[fx.Node]) -> Order:
        """A plan that is to serve other sizes, or to share a budget, takes as little as it can."""
        plan = partial(plan_step, step, is_part=self._is_part, untrained=untrained)
        if goal.max_bytes is not None and step.has_unknown_sizes:
            warn(
                "Some sizes in a compiled graph depend on the data, and `max_bytes` does not "
                "count those tensors. Results are unchanged."
            )
        if goal.max_bytes is None or (self._is_alone and not _symbols(step)):
            return plan(goal)
        least = plan(Goal())
        fits = fit.fits(least.summary(step.sizes, has_budget=True).peak_bytes, goal.max_bytes)
        return least if fits or not self._is_alone else plan(goal)

    def _as_planned(self) -> contextlib.AbstractContextManager[object]:
        is_planned = self._fuses and self.has_backward and self._goal is not None
        return internals.inductor_as_planned() if is_planned else contextlib.nullcontext()

    def _compile_forward(self, compiler: Any, module: Any, inputs: Any) -> Any:
        graph = module.graph
        if self.order is None:
            (nothing := fx.Graph()).output(())
            step = Step(graph, nothing, len(returned(graph)), self._fuses)
            self.order = Order(step, [], {})
        step = self.order.step
        is_pure = not any(nodes.impurity(x) for x in graph.nodes if not nodes.written_by(x))
        is_in_region = self._goal is None and self.has_backward
        self._is_replayable = is_in_region and is_pure and not internals.captures_cuda_graphs()
        facts = (
            _positions(graph, step.written),
            _positions(graph, {x for x in graph.find_nodes(op="placeholder") if not x.users}),
            self._is_replayable,
            self._is_replayable and any(map(nodes.draws, graph.nodes)),
        )
        self._symbols = _symbols(step)
        symbol_places = _positions(graph, set(self._symbols))
        with self._as_planned():
            forward = Forward(internals.as_boxed(compiler(module, inputs)), *facts)

        def run(args: list[Any]) -> Any:
            call, numbers = self._call, tuple(args[at] for at in symbol_places)
            call.reread = [args[at] for at in self._reread]
            if self.on_plan:
                self.on_plan(self._figures(numbers).summary)
            if call.tape is None:
                return forward.run(args)
            _, cost, plan = self._figures(numbers)
            return record_forward(call.tape.recording, forward, args, cost, plan)

        return internals.mark_boxed(run)

    @core.hide_from_compiler
    def _compile_backward(self, compiler: Any, module: Any, inputs: Any) -> Any:
        with self._as_planned():
            return compiler(module, inputs)

    def _find_figures(self, numbers: tuple[Any, ...]) -> _Figures:
        order = self.order
        assert order is not None
        sizes = Sizes(self._symbols, numbers)
        usage, plain = order.usage(sizes), order.plain().usage(sizes)
        cost = OpCost(order.forward_cost, usage.forward_peak - usage.held, usage.backward_scratch)
        most = order.usage(sizes, has_budget=True)
        excess = most.forward_peak - usage.forward_peak, most.backward_peak - usage.backward_peak
        cost = cost._replace(allowance=max(excess))
        more_scratch = max(0, usage.backward_scratch - plain.backward_scratch)
        inner_plan = InnerPlan(plain.held - usage.held, more_scratch, order.repeated_cost)
        return _Figures(order.summary(sizes, self._has_budget), cost, inner_plan)

    def _run(self, compiled: Callable[..., Any], *args: Any) -> Any:
        call, tape = self._call, active_tape()
        try:
            if tape is None:
                return self._sealed(compiled(*args))
            with Paused(tape) as pause:
                if not pause.is_alone:
                    return self._sealed(compiled(*args))
                call.tape = tape
                return self._sealed(saving_later(tape, lambda: compiled(*args)))
        finally:
            call.tape, call.reread = None, ()

    def _sealed(self, results: Any) -> Any:
        """A fused optimiser moves no version counter, and backward must not replay its weights."""
        if not self._call.reread:
            return results
        tensors = [each for each in results if isinstance(each, Tensor)]
        for each in (*tensors, *filter(_requires_grad, map(core.base, tensors))):
            if each.grad_fn is not None and each.grad_fn.name() == internals.BACKWARD_NODE:
                seal_for_backward(each, "a compiled graph", self._call.reread, ())
                break
        return results


def _requires_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _is_untrained(value: object) -> bool:
    is_weight = isinstance(value, nn.Parameter)
    return isinstance(value, Tensor) and not (value.requires_grad or is_weight)


def _symbols(step: Step) -> list[fx.Node]:
    return list(filter(is_symbol, step.graphs[0].find_nodes(op="placeholder")))


def _positions(graph: fx.Graph, among: set[fx.Node]) -> list[int]:
    return [at for at, node in enumerate(graph.find_nodes(op="placeholder")) if node in among]
