"""A user's own torch module with another `forward`.

The module keeps its children, its attributes and so its state dict. Only its class changes, to a
subclass of the same name. Its `forward` follows a rule, or runs under a plan, or both.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.torch import guards, internals
from slimskip.backends.torch.backend import BACKEND
from slimskip.backends.torch.compiled.callbacks import with_compiler, without_compiler
from slimskip.backends.torch.replay.admission import can_plan
from slimskip.backends.torch.replay.watching.writes import watching_writes
from slimskip.conversion.goals import check_goal
from slimskip.conversion.policy import run_step
from slimskip.conversion.scope import Scope
from slimskip.conversion.torch.compiling import (
    Claim,
    begin_claim,
    compiled_scope,
    end_claim,
    name_of,
)
from slimskip.conversion.torch.rules.rule import Converted, Rule, run_original
from slimskip.conversion.torch.rules.table import RULES
from slimskip.conversion.torch.stand_ins import standing_in
from slimskip.layers.checks import Mode

Key = type | str | None
# The outermost call opens the plan, and may be a part's: models have more methods than `forward`.
# A "model" warns when its plan saves little or cannot run. A "part" does not.
# A "block" warns too, and is planned as one of many.
Role = Literal["model", "block", "part"] | None
# An attribute of each planned module inside a model. Those with the same value share a budget.
PART_OF = "_slimskip_part_of"

_scopes: "weakref.WeakKeyDictionary[object, Scope]" = weakref.WeakKeyDictionary()


class Planned:
    """Marks a module that runs under a plan."""

    _slimskip_goal: Goal
    _slimskip_claim: Claim


def rebuild(
    original: type[nn.Module],
    key: Key,
    mode: Mode,
    max_bytes: int | str | None = None,
    role: Role = None,
    patched: bool = False,
    bitwise: bool = False,
) -> Any:
    """An empty converted module. Pickles name this function, so it must take what it took."""
    if key is not None and key not in RULES:
        raise RuntimeError(
            "This model was converted by a rule of its author's. Call "
            "`slimskip.conversion.register_rule` before loading it. "
            f"Received: a {original.__name__}"
        )
    return object.__new__(
        converted_class(original, key, check_goal(mode, max_bytes, bitwise), role, patched)
    )


def original_class(module: nn.Module) -> type[nn.Module]:
    return vars(type(module)).get("_slimskip_original", type(module))  # type: ignore[no-any-return]


def set_class(module: nn.Module, cls: type) -> None:
    object.__setattr__(module, "__class__", cls)  # a scripted module's own method refuses


def twin(module: nn.Module) -> Any:
    """A second handle on the same attributes."""
    other = object.__new__(type(module))
    object.__setattr__(other, "__dict__", vars(module))
    return other


def planned(module: Any, goal: Goal, role: Role) -> Any:
    """Put `module` itself under a plan. It keeps the rule that it has. Pickles name this too."""
    key = vars(type(module)).get("_slimskip_key")
    patched = "forward" in vars(module) or isinstance(module, torch.jit.ScriptModule)
    patched |= role == "block" and guards.is_compiled(module)  # that calls the other handle
    set_class(module, converted_class(original_class(module), key, goal, role, patched))
    return module


rebuild.__module__ = planned.__module__ = "slimskip.layers.torch.converted"  # as in pickles


def scope_of(module: Any) -> Scope | None:
    return _scopes.get(module)


def scopes_of(module: Any) -> list[Scope]:
    """Its own, and that of the compiled graph that it last ran in."""
    claim = getattr(type(module), "_slimskip_claim", None)
    return list(filter(None, (scope_of(module), claim and compiled_scope(module, claim))))


def converted_class(
    original: Any, key: Key, goal: Goal, role: Role = None, patched: bool = False
) -> type:
    return _converted_class(original, key, None if key is None else RULES[key], goal, role, patched)


@functools.cache
def _converted_class(
    original: Any, key: Key, rule: Rule | None, goal: Goal, role: Role, patched: bool
) -> type:
    def by_rule(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if rule is None or goal.mode == "plain" or guards.exporting():
            return original.forward(self, *args, **kwargs)
        if not rule.runs_own_forward:
            guards.refuse_transforms(f"A converted {rule.kind}")
        return rule.run(self, goal.mode, *args, **kwargs)  # type: ignore[arg-type]

    def plain_twin(self: Any) -> Any:
        set_class(other := twin(self), original)
        return other

    def reduce(self: Any, protocol: Any) -> tuple[Any, ...]:
        if original.__reduce__ is not object.__reduce__:
            return planned, (plain_twin(self), goal, role)
        # The class is made on demand, so pickle cannot find it by its name.
        arguments = original, key, goal.mode, goal.given_bytes, role, patched, goal.bitwise
        return rebuild, arguments, self.__getstate__()

    members: dict[str, Any] = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
        "__reduce_ex__": reduce,
        "_slimskip_original": original,
        "_slimskip_key": key,
        "_slimskip_goal": goal,
    }
    if hasattr(original, "__deepcopy__") and rule is None:
        members["__deepcopy__"] = lambda self, memo: planned(
            copy.deepcopy(plain_twin(self), memo), goal, role
        )
    claim = Claim(goal, f"`{original.__name__}`", role)
    as_block = claim._replace(role="block")
    members["_slimskip_claim"] = claim if role else as_block
    if patched:  # a `forward` on the instance hides any on the class
        members["__call__"] = _under_plan(original.__call__, claim)
    else:
        if role:
            by_rule.__code__ = by_rule.__code__.replace()
            internals.skip_own_frame(by_rule)
        forward = _under_plan(by_rule, claim) if role else by_rule
        # Export, and libraries that pick a batch's columns, read the signature.
        members["forward"] = functools.wraps(original.forward, ("__doc__",), ())(forward)
    bases: tuple[type, ...] = (original,)
    if role and not issubclass(original, Planned):
        bases = (Planned, *bases)
    if rule is not None:
        members |= {"_slimskip_rule": rule, "_slimskip_mode": goal.mode}
        members["_slimskip_planned_forward"] = _under_plan(run_original, as_block)
        bases = (Converted, *bases)
    return type(original)(original.__name__, bases, members)  # type: ignore[no-any-return]


def _under_plan(run: Callable[..., Any], claim: Claim) -> Any:
    goal, subject, role = claim
    warns, name = role != "part", name_of(claim)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return enter(self, args, kwargs)

    def enter(self: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The compiler traces this only as a whole. After a graph break inside, it just runs."""
        if not torch.compiler.is_dynamo_compiling():
            return without_compiler(untraced, self, args, kwargs)
        if goal.mode == "plain" or not torch.is_grad_enabled() or internals.under_export():
            with standing_in(self):
                return run(self, *args, **kwargs)
        if not begin_claim(name):
            return guards.uncompiled(untraced)(None, self, args, kwargs)
        with standing_in(self):
            result = run(self, *args, **kwargs)
        end_claim()
        return result

    def untraced(callback: Any, self: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """`callback` is the compiler's, if that is on for the frames of this call."""
        call = partial(with_compiler, callback, run, self) if callback else partial(run, self)
        with standing_in(self):
            if can_plan(goal.mode, subject, warns):
                return run_step(scope_for(self), BACKEND, self, call, args, kwargs, bool(callback))
            with watching_writes():
                return call(*args, **kwargs)

    def scope_for(self: Any) -> Scope:
        # `DataParallel` makes new replicas for every step.
        owner = type(self) if vars(self).get(internals.IS_REPLICA) else self
        if owner not in _scopes:
            _scopes[owner] = Scope(
                goal,
                subject,
                warns=warns,
                is_part=role == "block",
                is_model=role == "model",
                part_of=None if role == "block" else vars(self).get(PART_OF),
            )
        return _scopes[owner]

    internals.skip_own_frame(enter)
    # The compiler keeps a few graphs for each code object, and the sizes it has met for each name.
    forward.__code__ = forward.__code__.replace(co_name=f"forward_of_{subject.strip('`')}")
    return forward
