"""`torch.compile` as a peer."""

import types
from collections.abc import Callable

import torch

from benchmarks.harness import Step


def compiled(function: Callable, fullgraph: bool = False) -> Callable:
    """Dynamo caches by code object, so rivals in one process would share the first one's graph."""

    def call(*arguments, **options):
        return function(*arguments, **options)

    let_checkpoints_compile()
    own = types.FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
    return torch.compile(own, fullgraph=fullgraph)


def let_checkpoints_compile() -> None:
    """Transformers' blocks have side effects, and a `checkpoint` round one would run uncompiled."""
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True


def with_memory_budget(step: Step, budget: float) -> Step:
    """The budget is read when compiling, which the first step does."""
    with torch._functorch.config.patch(activation_memory_budget=budget):
        step()
    return step
