"""The chains of one step: whether each runs in chunks, and what later steps learn from that."""

import math
import weakref
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from slimskip.backends.algorithms.planning import fit
from slimskip.backends.algorithms.planning.graph import Graph
from slimskip.backends.algorithms.planning.planner import Planner
from slimskip.backends.algorithms.planning.search import Plan
from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.algorithms.rows import choice
from slimskip.backends.algorithms.rows.choice import Chain, Choices
from slimskip.backends.algorithms.rows.expression import RowNode, Site
from slimskip.backends.algorithms.rows.passes import RowPass
from slimskip.backends.algorithms.rows.program import chunk_rows_at
from slimskip.backends.frameworks import warn
from slimskip.backends.sizes import format_bytes
from slimskip.backends.torch import internals
from slimskip.backends.torch.replay.holding.seals import name_of
from slimskip.backends.torch.replay.planned import PlannedTape
from slimskip.backends.torch.replay.planned_recording import PlannedRecording
from slimskip.backends.torch.replay.recording import Recording
from slimskip.backends.torch.replay.tracking import in_custom_function
from slimskip.backends.torch.replay.watching.tape import innermost_tape
from slimskip.backends.torch.rows import sources
from slimskip.backends.torch.rows.nodes import DeferredMemory
from slimskip.backends.torch.rows.sources import Held

_WORTH_A_WARNING = 1 << 25  # bytes
_COPIES_FOR_A_LOSS = 3
_NOT_ROW_WISE = "`{}` cannot work on a few of its rows at a time"

_choices: "weakref.WeakKeyDictionary[Planner, Choices]" = weakref.WeakKeyDictionary()


class RowsOfStep:
    def __init__(self, planner: Planner, tape: PlannedTape) -> None:
        self.choices = _choices.setdefault(planner, Choices(planner.goal))
        self.choices.begin_step(planner.goal)
        self._goal, self._owners, self._tape = planner.goal, tape.owners, weakref.ref(tape)
        self._has_early_gradient = self._has_cut = False
        self._copies: sources.Copies = {}
        self._memories: list[weakref.ref[DeferredMemory]] = []
        self._chains: list[Chain] = []
        self._planned: list[Chain] = []
        self._returned: list[Chain] = []
        self._spared: set[frozenset[Site]] = set()
        self._made: dict[frozenset[Site], tuple[int, str | None]] = {}

    @property
    def recording(self) -> PlannedRecording | None:
        """None once the forward pass has ended."""
        tape = self._tape()
        return tape.recording if tape is not None and tape.is_on else None

    def name(self, site: Site, weight: Tensor) -> None:
        if site not in self.choices.names:
            found = name_of(weight.untyped_storage(), self._owners)
            text = f"{site.inner} features widened to {site.width}"
            self.choices.names[site] = f"{text}, first by {found}" if found else text

    def capture(self, tensor: Tensor, data: Tensor, is_for_all_rows: bool) -> Held:
        tape = innermost_tape()
        recording = self.recording or (tape.recording if tape else Recording(None))
        copies = self._copies if recording is self.recording else {}
        return sources.capture(tensor, data, is_for_all_rows, recording, copies, self._owners)

    def note_memory(self, memory: DeferredMemory) -> None:
        if self.recording is not None:
            self._memories.append(weakref.ref(memory))

    def admits(self, job: RowPass, is_final: bool = True) -> bool:
        sites, chain = job.program.sites, _chain_of(job)
        if self.recording is None or not self.choices.is_open(sites):
            return self.choices.is_open(sites) and chain.wide > chain.scratch / job.copies
        if self.choices.is_cut(sites):
            return True
        if not is_final and sites in self._spared:
            return False
        is_cut = self.choices.guess(chain, self.recording.sketch, self._gradient_bytes())
        if is_cut or is_final:
            self.choices.choose(sites, is_cut)
        else:
            self._spared.add(sites)
        return is_cut

    def _gradient_bytes(self) -> int:
        return sum(x.nbytes for x in self._weights() if x.requires_grad)

    def may_fill(self, width: int) -> bool:
        """Whether a buffer of this width could be for the results of one of the model's layers."""
        return not self._owners or any(x.ndim == 2 and width in x.shape for x in self._weights())

    def _weights(self) -> list[Tensor]:
        models = [x for reference in self._owners if isinstance(x := reference(), nn.Module)]
        return [x for model in models for x in model.parameters() if not is_lazy(x)]

    def allows_early_gradient(self) -> bool:
        """Each is as large as the head, so a step that has many losses gets only one."""
        is_first, self._has_early_gradient = not self._has_early_gradient, True
        return is_first

    def note_cut(self, job: RowPass) -> None:
        self._has_cut = True
        if self.recording is not None:
            self._chains.append(_chain_of(job)._replace(op=len(self.recording.ops) - 1))

    def note_whole(self, node: RowNode, cause: str | None) -> None:
        sites = node.sites
        if not self.choices.is_open(sites):
            return
        is_head = any(site.inner and choice.is_head(site.inner, site.width) for site in sites)
        if self.recording is not None and is_head:
            self._made[sites] = max(self._made.get(sites, (0, "")), (node.nbytes, cause or ""))
        elif self.recording is not None:
            self.choices.choose(sites, cut=False)
        elif cause and _is_training(node):
            if self.choices.is_cut(sites):
                self.warn(sites, node.nbytes, _NOT_ROW_WISE.format(cause))
            # A budget has to count it from now on.
            if not self._has_cut and (self._goal.max_bytes is not None or not is_head):
                self.choices.choose(sites, cut=False)

    def warn(self, sites: frozenset[Site], nbytes: int, reason: str) -> None:
        if nbytes >= min(_WORTH_A_WARNING, (self._goal.max_bytes or math.inf) * fit.SAVING):
            warn(
                f"A tensor of {format_bytes(nbytes)} ({self._name_of(sites)}) is made whole, "
                f"because {reason}. Results are unchanged."
            )

    def after_backward(self) -> None:
        """A budget has no room set aside for a copy, so there it waits for the optimiser."""
        if self._goal.max_bytes is None:
            internals.after_backward(sources.copy_trained_weights)

    def before_plan(self, recording: PlannedRecording) -> None:
        """What is still deferred, the caller may finish. Its weights' gradients are the step's."""
        sizes, weights = Counter[frozenset[Site]](), dict[Any, Tensor]()
        alive = (x for reference in self._memories if (x := reference()) and x.data is None)
        ended = {chain.sites for chain in self._chains}
        for memory in (x for x in alive if x.node.sites not in ended):
            sizes[memory.node.sites] += memory.node.nbytes
            trained = (each for each in memory.held.values() if each.is_trained)
            weights |= {each.source.identity: each.tensor(may_wait=False) for each in trained}
        self._returned = [_returned_chain(sites, size) for sites, size in sizes.items()]
        if scratch := max((chain.scratch for chain in self._returned), default=0):
            recording.note_later_use(list(weights.values()), scratch)
        self._planned, self._chains = self._chains, []

    def after_plan(self, summary: Summary, plan: Plan, graph: Graph | None) -> Summary:
        """`graph` is given if the plan is new."""
        chains, choices = [*self._planned, *self._returned], self.choices
        chains = [x for x in chains if any(site.inner for site in x.sites)]
        if graph is not None and chains:
            choices.settle([x for x in chains if choices.is_open(x.sites)], graph, plan)
        for sites, (nbytes, cause) in self._made.items():
            # The next step may not need it whole, and much depends on that.
            if nbytes < fit.SAVING * summary.peak_bytes:
                choices.choose(sites, cut=False)
            elif cause and graph is not None:
                self.warn(sites, nbytes, _NOT_ROW_WISE.format(cause))
        choices.end_step()
        chains = [x for x in chains if x in self._planned or choices.is_open(x.sites)]
        sizes = Counter[str]()
        for chain in chains:
            sizes[self._name_of(chain.sites)] = max(sizes[self._name_of(chain.sites)], chain.wide)
        self._made.clear()
        plain = summary.plain_peak_bytes + choice.plain_bytes(chains)
        return replace(summary, plain_peak_bytes=plain, rows=tuple(sizes.most_common()))

    def close(self) -> None:
        self._copies.clear()
        self._memories.clear()

    def _name_of(self, sites: frozenset[Site]) -> str:
        return self.choices.names.get(max(sites), "a buffer")


def _chain_of(job: RowPass) -> Chain:
    program = job.program
    return Chain(program.sites, program.wide_bytes, program.copies, job.scratch)


def _returned_chain(sites: frozenset[Site], nbytes: int) -> Chain:
    site = max(sites)
    chunk = chunk_rows_at(site, 1, on_cpu=True) * site.width * 4
    return Chain(sites, nbytes, _COPIES_FOR_A_LOSS, min(nbytes, chunk))


def _is_training(node: Any) -> bool:
    is_tracked = torch.is_grad_enabled() or in_custom_function()
    return bool(node.needs_gradient and is_tracked and internals.backward_pass() == -1)
