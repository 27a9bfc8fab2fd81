"""A gated sum of branches."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, fx, nn

from slimskip.backends.algorithms.skips import run_sum
from slimskip.backends.protocols.skips import SkipOps
from slimskip.backends.torch.guards import exporting
from slimskip.backends.torch.skips.ops import run_pass
from slimskip.layers.checks import Mode, check_choice, check_mode
from slimskip.layers.skip_options import (
    GATES,
    Gate,
    check_layers,
    check_sum_gates,
    check_sum_inputs,
)
from slimskip.layers.torch.fx_arguments import gate_or, is_placeholder, one_or_each, when_run
from slimskip.layers.torch.user_layers import describe_optional


class SkipSum(nn.Module):
    """Σ gate[i] * branches[i](inputs[i]), in one buffer, recomputing one branch at a time.

    Args:
        branches: modules that take one tensor and return one. None is the identity.
        gate: "sigmoid" or "softmax" of the parameter `gate_logits`, which starts at 0; or None
            for no parameter.
        mode: "lean" and "fast" both keep only the inputs. "plain" uses ordinary ops.
    """

    gate_logits: nn.Parameter | None

    def __init__(
        self, branches: Iterable[nn.Module | None], *, gate: Gate = "sigmoid", mode: Mode = "lean"
    ) -> None:
        super().__init__()
        self.branches = nn.ModuleList(check_layers("branches", branches, nn.Module, optional=True))
        self.gate = check_choice("gate", gate, GATES)
        self.mode = check_mode(mode)
        logits = nn.Parameter(torch.zeros(len(self.branches))) if gate else None
        self.register_parameter("gate_logits", logits)

    def reset_parameters(self) -> None:
        if self.gate_logits is not None:
            nn.init.zeros_(self.gate_logits)

    def gates(self) -> Tensor | None:
        """The layer's own gates, [branches]."""
        if self.gate_logits is None:
            return None
        return self.gate_logits.softmax(0) if self.gate == "softmax" else self.gate_logits.sigmoid()

    def forward(
        self,
        inputs: Tensor | Sequence[Tensor],
        gates: Tensor | Sequence[Tensor | float] | None = None,
    ) -> Tensor:
        """`inputs` is one tensor for each branch, or one for all. `gates` are used as they are."""
        sources = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
        check_tensors("SkipSum", sources)
        count = len(self.branches)
        check_sum_inputs(len(sources), count)
        if is_placeholder(inputs) and is_placeholder(gates):
            own = self.gates()
            sources = [when_run(one_or_each, inputs, at) for at in range(count)]
            gates = [
                when_run(gate_or, gates, at, 1 if own is None else own[at]) for at in range(count)
            ]
        weights: list[Tensor] | None = None
        gates = self.gates() if gates is None else gates
        if isinstance(gates, fx.Proxy):
            weights = [gates[index] for index in range(count)]
        elif isinstance(gates, Tensor):
            if not exporting():
                check_sum_gates(gates.shape, count)
            weights = list(gates.unbind())
        elif gates is not None:
            weights = [as_gate(gate) for gate in gates]
            shape = max((x.shape for x in weights if isinstance(x, Tensor)), default=())
            check_sum_gates((len(weights), *shape), count)

        def forward(ops: SkipOps, mode: str) -> Tensor:
            described = [describe_optional(branch, mode) for branch in self.branches]
            return run_sum(ops, mode, described, sources, weights)  # type: ignore[no-any-return]

        return run_pass(forward, check_mode(self.mode))

    def extra_repr(self) -> str:
        return f"gate={self.gate!r}, mode={self.mode!r}"


def as_gate(gate: Tensor | float) -> Tensor:
    """A number becomes a float64 scalar, which changes the dtype of nothing it multiplies."""
    if isinstance(gate, Tensor | fx.Proxy):
        return gate
    return torch.tensor(gate, dtype=torch.float64, device="cpu")


def check_tensors(name: str, inputs: Sequence[object]) -> None:
    for given in inputs:
        check_tensor(f"The inputs of {name}", given, "tensors")


def check_tensor(subject: str, given: object, kind: str = "a tensor") -> None:
    if not isinstance(given, Tensor | fx.Proxy):
        raise TypeError(f"{subject} must be {kind}. Received: {type(given).__name__}")
