"""A converted module that `torch.compile` traces. It claims the graph that its call ends up in.

Modules of one class share their compiled code, so a graph's plan is found again by its weights.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.frameworks import warn
from slimskip.backends.private import MissingInternal
from slimskip.backends.torch import internals, memory
from slimskip.backends.torch.backend import BACKEND
from slimskip.backends.torch.compiled.callbacks import can_plan_graphs
from slimskip.conversion.findings import COMPILED
from slimskip.conversion.policy import run_step
from slimskip.conversion.scope import Scope


class Claim(NamedTuple):
    """What a converted class asks of each call. `role` is as in `classes`."""

    goal: Goal
    subject: str
    role: str | None


_claims: dict[str, Claim] = {}
_scopes_by_weight: dict[Claim, Any] = {}


def compiled_scope(module: nn.Module, claim: Claim) -> Scope | None:
    """That of the graph in which the module last ran."""
    scopes = _scopes_by_weight.get(claim)
    return next((scopes[x] for x in module.parameters() if x in scopes), None) if scopes else None


class _GraphOwner:
    """`claims` has the outermost converted calls in the graph."""

    def __init__(self) -> None:
        self.claims: list[Claim] = []
        self.depth = 0
        self._is_new = True

    @property
    def is_part(self) -> bool:
        return all(claim.role != "model" for claim in self.claims)

    def goal_for(self, weights: Sequence[nn.Parameter]) -> Goal:
        roles, goal = {claim.role for claim in self.claims}, _joint_goal(self.claims)
        self._scope = scope = Scope(
            goal,
            self.claims[0].subject,
            warns=roles != {"part"},
            is_part=self.is_part,
            is_model=not self.is_part,
            part_of=COMPILED if roles == {"part"} else None,
        )
        scope.why_no_slabs = COMPILED if scope.is_model else ""
        scope.begin_call(memory, self._layer(weights), is_outermost=False)
        return scope.planner.goal

    def _layer(self, weights: Sequence[nn.Parameter]) -> nn.Module | None:
        """An automatic budget asks for the device and the sizes of the weights."""
        return nn.ParameterList(weights) if self._scope.goal.is_automatic else None

    def on_plan(self, plan: Summary) -> None:
        is_new, self._is_new = self._is_new, False
        self._scope.on_plan(plan, is_new)

    def run(self, call: Callable[[], Any], weights: Sequence[nn.Parameter], on_tape: bool) -> Any:
        for claim in set(self.claims) if weights else ():
            scopes = _scopes_by_weight.setdefault(claim, WeakIdKeyDictionary())
            if any(scopes.get(each) is not self._scope for each in (weights[0], weights[-1])):
                scopes.update((each, self._scope) for each in weights)
        if on_tape:
            return run_step(self._scope, BACKEND, self._layer(weights), call, (), {}, True)
        return self._scope.run(memory, self._layer(weights), call)


def _joint_goal(claims: Sequence[Claim]) -> Goal:
    """Each model or block may take its own budget, and a model's parts share theirs."""
    parts = {claim.goal for claim in claims if claim.role == "part"}
    goals = [*(claim.goal for claim in claims if claim.role != "part"), *parts]
    budgets = [goal.max_bytes for goal in goals if goal.max_bytes is not None]
    if 0 < len(budgets) < len(goals):
        warn(
            f"{claims[0].subject} is compiled into one graph with other converted modules, and "
            "only some of them have `max_bytes`. So none is checked. Results are unchanged."
        )
    mode = "fast" if all(goal.mode == "fast" for goal in goals) else "lean"
    total = sum(budgets) if len(budgets) == len(goals) else None
    joint = Goal(mode, total, any(goal.bitwise for goal in goals))
    automatic = next((goal for goal in goals if goal.is_automatic and total), None)
    return automatic._replace(bitwise=joint.bitwise) if automatic else joint


def _owner() -> Any:
    from slimskip.backends.torch.compiled.compiler import owner_of_traced_graph

    return owner_of_traced_graph(_GraphOwner, compiles=can_plan_graphs())


def name_of(claim: Claim) -> str:
    """Traced code passes a text, since the compiler may turn a number into a symbol."""
    _claims[repr(claim)] = claim
    return repr(claim)


def begin_claim(name: str) -> bool:
    """False if this version of torch hides the traced graph, so that the caller has to break it."""
    claim, owner, is_found = _claims[name], None, True
    try:
        owner = _owner()
    except MissingInternal:
        is_found = False
    if not (is_found and can_plan_graphs()):
        warn(
            f"slimskip cannot plan the graphs of this version of torch, so {claim.subject} runs "
            "uncompiled. Results and the saving are unchanged."
        )
    if owner is not None:
        if owner.depth == 0:
            owner.claims.append(claim)
        owner.depth += 1
    return is_found


def end_claim() -> bool:
    if (owner := _owner()) is not None:
        owner.depth -= 1
    return True


for _function in (begin_claim, end_claim):
    internals.run_while_compiling(_function)
