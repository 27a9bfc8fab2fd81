"""A gated sum of branches."""

from collections.abc import Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any

from slimskip.backends.algorithms.skips import run_sum
from slimskip.backends.protocols.skips import SkipOps
from slimskip.layers.checks import Mode, check_choice
from slimskip.layers.keras.dispatch import keras
from slimskip.layers.keras.skip_base import SkipLayer, is_shape
from slimskip.layers.keras.user_layers import describe_optional
from slimskip.layers.skip_options import (
    GATES,
    Gate,
    check_layers,
    check_sum_gates,
    check_sum_inputs,
)


@keras.saving.register_keras_serializable(package="slimskip")
class SkipSum(SkipLayer):
    """Σ gate[i] * branches[i](inputs[i]), recomputing one branch at a time.

    Call it on a list with one tensor for each branch, or on one tensor for all. The call's `gates`,
    of shape [branches], are used as they are in place of the layer's own.

    Args:
        branches: layers that take one tensor and return one. None is the identity.
        gate: "sigmoid" or "softmax" of the weight `gate_logits`, which starts at 0; or None for
            no weight.
        mode: "lean" and "fast" both keep only the inputs. "plain" uses ordinary ops.
    """

    def __init__(
        self, branches: Iterable[Any], *, gate: Gate = "sigmoid", mode: Mode = "lean", **kwargs: Any
    ) -> None:
        branches = check_layers("branches", branches, keras.Layer, optional=True)
        super().__init__(branches, mode, **kwargs)
        self.gate = check_choice("gate", gate, GATES)
        # In a namespace, Keras neither tracks nor saves this list a second time.
        self._sum = SimpleNamespace(branches=branches)
        self.gate_logits = self._add_gate_logits(len(branches) if gate else 0)

    def gates(self) -> Any:
        """The layer's own gates, [branches], or None."""
        if self.gate_logits is None:
            return None
        return (keras.ops.softmax if self.gate == "softmax" else keras.ops.sigmoid)(
            self.gate_logits
        )

    def _forward(
        self, training: bool | None, count: int, ops: SkipOps, mode: str, values: list[Any]
    ) -> list[Any]:
        described = [describe_optional(branch, training) for branch in self._sum.branches]
        check_sum_inputs(count, len(described))
        return [run_sum(ops, mode, described, values[:count], values[count:] or None)]

    def build(self, inputs_shape: Any) -> None:
        self.compute_output_shape(inputs_shape)

    def compute_output_shape(self, inputs_shape: Any) -> Any:
        if isinstance(inputs_shape, dict):
            raise TypeError("The inputs of SkipSum must be tensors. Received: dict")
        shapes = [inputs_shape] if is_shape(inputs_shape) else inputs_shape
        return self._trace(partial(self._forward, None, len(shapes)), shapes)[0].shape

    def call(self, inputs: Any, gates: Any = None, training: bool | None = None) -> Any:
        sources = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
        gates = self.gates() if gates is None else gates
        if isinstance(gates, list | tuple):
            gates = keras.ops.stack([self._as_gate(gate) for gate in gates])
        weights = []
        if gates is not None:
            check_sum_gates(gates.shape, len(self._sum.branches))
            weights = keras.ops.unstack(self._as_gate(gates))
        return self._run(partial(self._forward, training, len(sources)), [*sources, *weights])[0]

    def get_config(self) -> dict[str, Any]:
        indices = self._indices()
        branches = [indices[id(branch)] for branch in self._sum.branches]
        return {**super().get_config(), "branches": branches, "gate": self.gate}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SkipSum":
        config = dict(config)
        parts = cls._restore_parts(config)
        return cls([parts[index] for index in config.pop("branches")], **config)
