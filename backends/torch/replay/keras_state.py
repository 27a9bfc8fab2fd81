"""Replaying Keras layers on torch, whose state lies in Keras variables and not in buffers."""

import contextlib
from collections.abc import Iterator, Sequence

import keras
from torch import Tensor, nn

from slimskip.backends.keras import scope
from slimskip.backends.keras.internals import TORCH_PARAMETERS, sublayers
from slimskip.backends.torch.replay.state import Snapshot, version_of


class KerasSnapshot(Snapshot):
    """Adds moving statistics, seed generators, the autocast scope and `training`."""

    def __init__(self, layers: Sequence[nn.Module], inputs: Sequence[Tensor]) -> None:
        super().__init__(layers, inputs)
        owners = [module for module, _ in self.modules if isinstance(module, keras.Layer)]
        inner = {id(child) for owner in owners for child in sublayers(owner)}
        self.outermost = [owner for owner in owners if id(owner) not in inner]
        self.ambience = scope.Ambience()
        self.stateless = scope.active_scope() is not None
        self.values: dict[int, Tensor] = {}
        for variable in scope.variables_of(self.outermost):
            value = self.values[id(variable)] = scope.stored_value(variable)
            if value.requires_grad:
                self.weights.append((self.outermost[0], value, version_of(value)))
            else:
                self.copy_before_run(value)

    def modules_of(self, layers: Sequence[nn.Module]) -> list[nn.Module]:
        found: dict[int, nn.Module] = {}
        waiting = list(layers)
        while waiting:
            module = waiting.pop()
            if id(module) not in found:
                found[id(module)] = module
                # `_torch_params` only lists the variables again, and torch misses layers in lists.
                waiting += [c for name, c in module.named_children() if name != TORCH_PARAMETERS]
                waiting += sublayers(module) if isinstance(module, keras.Layer) else []
        return list(found.values())

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with super().watching():
            yield
        self.initialising |= len(scope.variables_of(self.outermost)) != len(self.values)

    def enter(self, stack: contextlib.ExitStack, scratch: dict[int, Tensor]) -> None:
        super().enter(stack, scratch)
        values = {key: scratch.get(id(value), value) for key, value in self.values.items()}
        # As in the first run: an assignment cuts the graph, unless it was into a stateless scope.
        on_write = (lambda value: value) if self.stateless else Tensor.detach
        stack.enter_context(self.ambience.entered())
        stack.enter_context(scope.Substitution(values, on_write))
