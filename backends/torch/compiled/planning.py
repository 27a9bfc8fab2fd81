"""A compiled step for the planner, and its plan as an order of kernels.

The planner knows a backward pass only as the mirror of a forward pass. So each kernel of backward
becomes an idle op of forward, whose backward it is. That op saves the activations that the kernel
reads, and its gradients are the kernel's results.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from torch import fx

from slimskip.backends.algorithms.liveness import Stay, loads
from slimskip.backends.algorithms.planning import fit
from slimskip.backends.algorithms.planning.graph import Graph, Op
from slimskip.backends.algorithms.planning.leases import end_of_lease
from slimskip.backends.algorithms.planning.search import Goal, Plan, make_plan
from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.torch.compiled import bounds
from slimskip.backends.torch.compiled.kernels import CHANGED, Kernel, Step
from slimskip.backends.torch.compiled.sizes import Sizes
from slimskip.backends.torch.ops.costs import CUBLAS_WORKSPACES
from slimskip.backends.torch.ops.scratch import SUNDRIES

_SMALL = 1 << 16  # bytes; such an input is copied, so that the caller may change it
# A compiled `checkpoint` repeats less than a whole pass, and a model's plan should be no slower.
_SLOWDOWN = 1.5
_TIGHTENINGS = (1.0, 0.95, 0.85, 0.0)  # of a budget, if following its plan takes more than planned


class Usage(NamedTuple):
    """A step's bytes on its fullest device.

    Attributes:
        held: what forward leaves behind, with its results.
        given: the gradients that backward gets and returns.
    """

    forward_peak: int
    backward_peak: int
    held: int
    given: int

    @property
    def peak(self) -> int:
        return max(self.forward_peak, self.backward_peak)

    @property
    def backward_scratch(self) -> int:
        return max(0, self.backward_peak - self.held - self.given)


class Order:
    """The kernels of both passes. `backward` has kernels of forward among its own.

    `copies` has the inputs that those may not read, each with the copy that they read instead.
    """

    def __init__(self, step: Step, backward: list[Kernel], copies: dict[fx.Node, fx.Node]) -> None:
        self.step, self.backward, self.copies = step, backward, copies
        self.repeated = [each for each in backward if each.node.graph is step.graphs[0]]
        self.forward_cost = max(1, sum(kernel.cost for kernel in step.forward))
        self.repeated_cost = sum(kernel.cost for kernel in self.repeated)
        # What backward reads before it has made it.
        self.kept: dict[fx.Node, None] = {}
        made = set(step.tangents)
        for kernel in backward:
            self.kept.update({each: None for each in kernel.reads if each not in made})
            made.update(kernel.makes)

    def plain(self) -> "Order":
        return Order(self.step, self.step.backward, {})

    def usage(self, sizes: Sizes, has_budget: bool = False) -> Usage:
        """What is expected, or for a budget what it may come to."""
        step, passes = self.step, [self.step.forward, self.backward]
        devices = {kernel.device for kernels in passes for kernel in kernels}
        if has_budget:
            passes = list(map(partial(bounds.at_worst, step), passes, step.graphs))
        usages = (self._usage_on(device, sizes, *passes) for device in devices)
        usage = max(usages, key=lambda each: each.peak, default=Usage(0, 0, 0, 0))
        if not has_budget:
            return usage
        copy = max((sizes.bytes_of(x.meta["val"]) for x in step.permuted_gradients), default=0)
        results = sum(sizes.bytes_of(x.meta.get("val")) for x in step.results)
        backward_peak = max(usage.backward_peak, results + usage.given + copy)
        margin = int(usage.peak * bounds.MARGIN) * step.fuses + SUNDRIES
        return Usage(usage.forward_peak + margin, backward_peak + margin, *usage[2:])

    def _usage_on(
        self, device: object, sizes: Sizes, forward: list[Kernel], backward: list[Kernel]
    ) -> Usage:
        step = self.step

        def size(value: fx.Node) -> int:
            tensor = value.meta["val"]
            return sizes.bytes_of(tensor) * (getattr(tensor, "device", None) == device)

        def scratch(kernel: Kernel) -> int:
            """It is known for the traced sizes, and grows no faster than the kernel's tensors."""
            tensors = (each.meta["val"] for each in (*kernel.reads, *kernel.makes))
            growth = (sizes.bytes_of(x) / max(1, step.sizes.bytes_of(x)) for x in tensors)
            is_here = kernel.scratch and kernel.device == device
            return int(kernel.scratch * max(growth, default=1)) if is_here else 0

        def total(values: Collection[fx.Node]) -> int:
            return sum(size(each) for each in values if each.op == "call_function")

        # Backward's inputs are made by a kernel before its own. The caller holds the tangents.
        kept = tuple(x for x in self.kept if x.op == "call_function" and x not in step.results)
        start = Kernel(step.graphs[1].output_node(), (), kept, 0, 0, None, device)
        backward_peak = _peak([start, *backward], step.gradients, size, scratch)
        copying = start._replace(makes=tuple(set(self.copies.values()).intersection(kept)))
        forward_peak = _peak([copying, *forward], [*step.results, *kept], size, scratch)
        results, tangents = total(step.results), sum(map(size, step.tangents))
        copies = sum(map(size, (*step.relaid, *step.unsaved_results.intersection(self.kept))))
        return Usage(
            forward_peak + copies,
            backward_peak + copies + results + tangents,
            copies + results + total(kept),
            tangents + total(step.gradients),
        )

    def summary(self, sizes: Sizes, has_budget: bool) -> Summary:
        usage, plain = (order.usage(sizes, has_budget) for order in (self, self.plain()))
        kept = Counter[str]()
        for kernel in self.step.forward:
            for value in filter(self.kept.__contains__, kernel.makes if kernel.obstacle else ()):
                kept[kernel.obstacle or ""] += sizes.bytes_of(value.meta["val"])
        figures = usage.peak, plain.peak, usage.held, usage.given
        peak, plain_peak, held, left = (fit.peak_of(x + _workspaces(self.step)) for x in figures)
        share, reasons = self.repeated_cost / self.forward_cost, tuple((+kept).most_common())
        assumes = "a size of 1 wherever that depends on the data" * self.step.has_unknown_sizes
        return Summary(peak, plain_peak, share, reasons, assumes, held_bytes=held, left_bytes=left)


def _peak(
    kernels: Sequence[Kernel],
    lasting: Collection[fx.Node],
    size: Callable[[fx.Node], int],
    scratch: Callable[[Kernel], int],
) -> int:
    """A value that is made twice is read from its latest maker. `lasting` ones stay to the end."""
    stays, needed_until = list[Stay](), dict.fromkeys(lasting, len(kernels))
    for at, kernel in reversed(list(enumerate(kernels))):
        stays.append((scratch(kernel), at, at + 1))
        stays += [(size(each), at, needed_until.pop(each, at + 1)) for each in kernel.makes]
        for each in kernel.reads:
            needed_until.setdefault(each, at + 1)
    return max(loads(stays, len(kernels)))


def _workspaces(step: Step) -> int:
    is_on_cuda = any(getattr(kernel.device, "type", "") == "cuda" for kernel in step.forward)
    return CUBLAS_WORKSPACES * is_on_cuda


def plan_step(step: Step, goal: Goal, is_part: bool, untrained: Collection[fx.Node]) -> Order:
    """If no order meets the budget, this is the one with the least peak."""
    copies = _copy_inputs(step, untrained)
    forward = [Kernel(x, (), (x,), 0, 0, CHANGED, x.meta["val"].device) for x in copies.values()]
    for kernel in step.forward:
        reads = tuple(copies.get(each, each) for each in kernel.reads)
        obstacle = kernel.obstacle if step.written.isdisjoint(reads) else CHANGED
        forward.append(kernel._replace(reads=reads, obstacle=obstacle))
    variants = {tuple(forward): None, _from_saved_only(step, forward): None}
    orders = [_order(_Mirror(step, each, copies, goal), goal, is_part) for each in variants]

    def rank(order: Order) -> tuple[bool, int]:
        plan = order.summary(step.sizes, goal.max_bytes is not None)
        if goal.max_bytes is not None and plan.peak_bytes <= (goal.share_bytes or goal.max_bytes):
            return False, order.repeated_cost
        return True, plan.peak_bytes + plan.held_bytes * (is_part and goal.max_bytes is None)

    return min([orders[0].plain(), *orders], key=rank)


def _from_saved_only(step: Step, forward: list[Kernel]) -> tuple[Kernel, ...]:
    """The planner keeps whatever a replay could need and cannot make, though torch may not save it.

    So it gets a second try, in which no replay starts from a large value of that kind.
    """
    saved, lost, kernels = step.saved_values, dict[fx.Node, str](), []
    for kernel in forward:
        obstacle = kernel.obstacle or next((lost[x] for x in kernel.reads if x in lost), None)
        kernels.append(kernel._replace(obstacle=obstacle))
        for value in kernel.makes:
            if obstacle and value not in saved and step.sizes.bytes_of(value.meta["val"]) > _SMALL:
                lost[value] = obstacle
    return tuple(kernels)


def _order(mirror: "_Mirror", goal: Goal, is_part: bool) -> Order:
    graph = mirror.graph._replace(slowdown=1.0 if is_part else _SLOWDOWN)
    for share in _TIGHTENINGS:
        budget = goal.max_bytes and max(1, int(goal.max_bytes * share))
        plan = make_plan(graph, goal._replace(max_bytes=budget), is_part=is_part)
        order = mirror.order_of(plan)
        peak = order.summary(order.step.sizes, budget is not None).peak_bytes
        if fit.fits(peak, goal.max_bytes) or not fit.fits(plan.peak, budget):
            break
    return order


class _Mirror:
    """`graph` is the step for the planner, and `_kernels` has the kernel of each of its ops."""

    def __init__(
        self, step: Step, forward: Sequence[Kernel], copies: dict[fx.Node, fx.Node], goal: Goal
    ) -> None:
        self._step, self._copies = step, copies
        self._has_budget = goal.max_bytes is not None
        self._numbers: dict[fx.Node, int] = defaultdict(itertools.count().__next__)
        self._makers = {value: kernel for kernel in forward for value in kernel.makes}
        self._kernels = _interleaved(list(forward), step.backward)
        self._places = {kernel.node: at for at, kernel in enumerate(self._kernels)}
        self.graph = self._describe()

    def _is_forward(self, kernel: Kernel) -> bool:
        return kernel.node.graph is self._step.graphs[0]

    def _describe(self) -> Graph:
        step, ops = self._step, []
        dropped: dict[fx.Node, int] = {}
        # A gradient is freed by the last kernel of backward that reads it, which is met first.
        freed = {*step.gradients, *step.tangents}
        for at, kernel in enumerate(self._kernels):
            own = [each for each in kernel.reads if each in self._makers]
            reads, makes = self._number(own), self._number(kernel.makes)
            scratch = kernel.scratch + kernel.allowance * self._has_budget
            if self._is_forward(kernel):
                op = Op(reads, makes, kernel.cost, not kernel.obstacle, scratch=scratch)
                dropped.update(dict.fromkeys((*own, *kernel.makes), at + 1))
            else:
                is_gradient = (x for x in kernel.reads if x.graph is step.graphs[1])
                last = [each for each in is_gradient if each not in freed]
                freed.update(last)
                dropped.update(dict.fromkeys(last, at))
                makes = self._number([each for each in kernel.makes if each in freed])
                op = Op((), self._number(last), 0, False, reads, makes, backward_scratch=scratch)
            ops.append(op._replace(device=kernel.device))
        # A replay never starts from the caller's tensor, so an unsaved result counts twice.
        for value in step.saved_values.intersection(step.results):
            dropped.pop(value, None)
        tangents = self._number(step.tangents)
        sizes = [step.sizes.bytes_of(value.meta["val"]) for value in self._numbers]
        returned = sum(step.sizes.bytes_of(x.meta.get("val")) for x in step.unsaved_results)
        device = next((kernel.device for kernel in step.backward), None)
        ops.append(Op((), (len(sizes),), 0, False, device=device))
        ops.append(Op((), (), 0, False, gradients=tangents, device=device))
        relaid = sum(step.sizes.bytes_of(each.meta["val"]) for each in step.relaid)
        ends = [*map(dropped.get, self._numbers), None]
        return Graph(ops, [*sizes, returned], ends, _workspaces(step) + relaid)

    def _number(self, values: Sequence[fx.Node]) -> tuple[int, ...]:
        return tuple(self._numbers[each] for each in values)

    def order_of(self, plan: Plan) -> Order:
        return Order(self._step, list(self._follow(plan)), self._copies)

    def _follow(self, plan: Plan) -> Iterator[Kernel]:
        """Backward's kernels, each after the kernels of forward that make what it lacks."""
        values, end = list(self._numbers), len(self.graph.ops)
        leases = {values[at]: held for at, held in plan.leases.items() if at < len(values)}
        starting: dict[int, list[fx.Node]] = defaultdict(list)
        for value, held in leases.items():
            for first, _ in held:
                starting[first].append(value)
        present = set(starting[end])
        for due in reversed(range(len(self._kernels))):
            kernel = self._kernels[due]
            wanted = [*starting[due], *(() if self._is_forward(kernel) else kernel.reads)]
            for again in self._missing(wanted, present):
                present.update(again.makes)
                yield again
            if not self._is_forward(kernel):
                yield kernel
                present = {x for x in present if end_of_lease(leases.get(x, ()), due) is not None}

    def _missing(self, wanted: list[fx.Node], present: set[fx.Node]) -> list[Kernel]:
        found: dict[fx.Node, Kernel] = {}
        while wanted:
            maker = self._makers.get(value := wanted.pop())
            if maker and not maker.obstacle and value not in present and maker.node not in found:
                found[maker.node] = maker
                wanted += maker.reads
        return sorted(found.values(), key=lambda kernel: self._places[kernel.node])


def _copy_inputs(step: Step, untrained: Collection[fx.Node]) -> dict[fx.Node, fx.Node]:
    """Those that the step changes, and small ones that the caller may change before backward."""
    saved, copies = step.saved_values, {}
    largest = max(
        (step.sizes.bytes_of(x.meta["val"]) for k in step.forward for x in k.makes), default=0
    )
    for value in {each: None for kernel in step.forward for each in kernel.reads}:
        if value.op != "placeholder":
            continue
        size = step.sizes.bytes_of(value.meta["val"])
        is_loose = size <= _SMALL and value not in saved and value in untrained
        if (is_loose or (value in step.written and size <= largest)) and (
            copy := step.copy_input(value)
        ):
            copies[value] = copy
    return copies


def _interleaved(forward: list[Kernel], backward: list[Kernel]) -> list[Kernel]:
    """Backward's kernels in reverse, each as soon as all that it and later ones read is made."""
    places = {value: at for at, kernel in enumerate(forward) for value in kernel.makes}
    merged, count = list[Kernel](), 0
    for kernel in reversed(backward):
        needed = max((places.get(each, -1) + 1 for each in kernel.reads), default=0)
        merged += [*forward[count:needed], kernel]
        count = max(count, needed)
    return merged + forward[count:]
