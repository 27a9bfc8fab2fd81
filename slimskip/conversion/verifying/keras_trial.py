"""Running a Keras model for `verify`, and leaving no trace in it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from slimskip.backends.frameworks import require
from slimskip.backends.keras import internals, scope
from slimskip.conversion.verifying import trials
from slimskip.conversion.verifying.trials import Array, Loss, Named, Trial, projection
from slimskip.layers.keras.dispatch import backend, keras

_SPACINGS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}

_Setting = Callable[[], contextlib.AbstractContextManager[None]]


class ModelTrial(Trial):
    def __init__(self, model: Any, batch: Any, loss: Loss | None, training: bool) -> None:
        super().__init__()
        prepare = {"torch": self._prepare_torch, "tensorflow": self._prepare_tensorflow}
        if backend.name not in prepare:
            raise ValueError(
                f'`verify` needs Keras on "tensorflow" or "torch". Received: {backend.name}'
            )
        if not model.built:
            raise trials.without_weights(f"`{model.name}`, which is not built")
        self._model, self._loss, self._training = model, loss, training
        self._batch = keras.tree.map_structure(_as_tensor, batch)
        self.weights = [(variable.path, variable) for variable in model.trainable_weights]
        self.statistics = [(variable.path, variable) for variable in model.non_trainable_weights]
        self._values = [(each, _numpy(each)) for each in scope.variables_of([model])]
        self._seeds: list[tuple[Any, Any]] = []
        owners = list(filter(internals.own_weights, internals.flatten_layers(model)))
        self._spacing = max(_SPACINGS.get(each.compute_dtype, 0.0) for each in owners or [model])
        self.weight_precision = max((_SPACINGS.get(x.dtype, 0.0) for x in model.weights), default=0)
        prepare[backend.name]()
        self._traces: dict[object, Any] = {}
        self._dtype: str | None = None

    @property
    def precision(self) -> float:
        return max(self._spacing, self._spacing_of_float32() if self._uses_float32 else 0)

    @property
    def finer_dtypes(self) -> list[str]:
        """A variable's dtype is fixed, so only mixed precision and TF32 can be undone."""
        return ["float32"] * (self.precision > _SPACINGS["float32"] >= self.weight_precision)

    def _prepare_torch(self) -> None:
        from slimskip.conversion.verifying.torch_precision import TorchPrecision
        from slimskip.conversion.verifying.torch_trial import TorchGenerators

        self._generators: Any = TorchGenerators([each.value for each, _ in self._values])
        self.streams += self._generators.streams
        self._gradients = [(each.value, each.value.grad) for _, each in self.weights]
        # Unless its `x64_mode` is set, Keras normalises in float32 whatever the layer's dtype.
        # Older versions have no such mode.
        x64_mode = getattr(keras.config, "x64_mode", lambda: "off")()
        self._uses_float32 = self._spacing > _SPACINGS["float64"] or x64_mode == "off"
        float32 = TorchPrecision({each.value.device for each, _ in self._values})
        self._spacing_of_float32: Callable[[], float] = float32.spacing_of_float32
        self._in_full_precision: _Setting = float32.in_full
        self._noting_ops: _Setting = float32.noting_ops
        self._differentiate = self._on_torch

    def _prepare_tensorflow(self) -> None:
        self._generators, self._gradients = None, []
        self._uses_float32 = self._spacing == _SPACINGS["float32"]
        spacing = _SPACINGS["float16" if _tensorflow_uses_tf32() else "float32"]
        self._spacing_of_float32 = lambda: spacing
        self._in_full_precision, self._noting_ops = _without_tf32, contextlib.nullcontext
        self._differentiate = self._as_fit_would

    def restore(self) -> None:
        super().restore()
        for variable, value in self._values:
            _assign(variable, value)
        for weight, gradient in self._gradients:
            weight.grad = gradient
        internals.clear_losses(self._model)

    @contextlib.contextmanager
    def running(self, dtype: str | None = None) -> Iterator[None]:
        with super().running(), contextlib.ExitStack() as stack:
            self._dtype = dtype
            stack.enter_context(self._noting_ops())
            if dtype:
                stack.enter_context(self._in_full_precision())
                for layer in internals.flatten_layers(self._model):
                    if layer.dtype_policy.name in ("mixed_float16", "mixed_bfloat16"):
                        stack.callback(internals.own_policy.set, layer, internals.own_policy(layer))
                        internals.own_policy.set(layer, keras.DTypePolicy(dtype))
            for variable, value in self._seeds:
                _assign(variable, value)
            for weight, _ in self._gradients:
                weight.grad = None
            yield

    def draw_like(self, other: Trial) -> None:
        assert isinstance(other, ModelTrial)
        own, others = self._seed_states(), other._seed_states()
        if len(own) == len(others):
            self._seeds = [(mine, _numpy(theirs)) for mine, theirs in zip(own, others, strict=True)]

    def input_gradients(self) -> Named:
        if not _floats_in(self._batch):
            return []
        gradients = self._differentiate(self._batch, True)[1][len(self.weights) :]
        return [(f"input {index}", gradient) for index, gradient in enumerate(gradients)]

    def step(self) -> tuple[Named, list[Any]]:
        outputs, gradients = self._differentiate(self._batch, False)
        if self._generators is None:
            require("tensorflow").test.experimental.sync_devices()
        else:
            self._generators.wait()
        return [(f"output {index}", output) for index, output in enumerate(outputs)], gradients

    def read(self, value: Any) -> Array:
        return np.array(keras.ops.convert_to_numpy(value), dtype=np.float64)

    def scale(self, weight: Any, factors: Array) -> None:
        _assign(weight, self.read(weight) * factors)

    def _seed_states(self) -> list[Any]:
        weights = set(map(id, self._model.weights))
        return [variable for variable in self._model.variables if id(variable) not in weights]

    def _forward(self, batch: Any) -> tuple[list[Any], list[Any]]:
        """The outputs, and the terms of the loss."""
        result = self._model(batch, training=self._training)
        outputs = [output for output in keras.tree.flatten(result) if output is not None]
        terms = list(self._model.losses)
        if self._loss is not None:
            return outputs, [*terms, trials.apply_loss(self._loss, result)]
        for index, output in enumerate(outputs):
            if _is_float(output):
                weights = keras.ops.convert_to_tensor(projection(index, output.shape), output.dtype)
                terms.append(output * weights)
        return outputs, terms

    def _on_torch(self, batch: Any, with_inputs: bool) -> tuple[list[Any], list[Any]]:
        torch = require("torch")
        batch = keras.tree.map_structure(lambda x: x if x is None else x.detach().clone(), batch)
        inputs = [x.requires_grad_() for x in _floats_in(batch) if with_inputs]
        with torch.enable_grad():
            outputs, terms = self._forward(batch)
            torch.autograd.backward([term.sum() for term in terms if term.requires_grad])
        return outputs, [each.grad for each in (*(w.value for _, w in self.weights), *inputs)]

    def _as_fit_would(self, batch: Any, with_inputs: bool) -> tuple[list[Any], list[Any]]:
        if getattr(self._model, "run_eagerly", False):
            return self._on_tensorflow(batch, with_inputs)
        if (key := (self._dtype, with_inputs)) not in self._traces:
            self._traces[key] = require("tensorflow").function(
                lambda batch: self._on_tensorflow(batch, with_inputs),
                autograph=False,
                jit_compile=bool(getattr(self._model, "jit_compile", False)),
            )
        return self._traces[key](batch)  # type: ignore[no-any-return]

    def _on_tensorflow(self, batch: Any, with_inputs: bool) -> tuple[list[Any], list[Any]]:
        tf, inputs = require("tensorflow"), _floats_in(batch) if with_inputs else []
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs, terms = self._forward(batch)
        gradients = tape.gradient(terms, [*(weight for _, weight in self.weights), *inputs])
        return outputs, [each if each is None else tf.convert_to_tensor(each) for each in gradients]


def _tensorflow_uses_tf32() -> bool:
    config = require("tensorflow").config
    cards = map(config.experimental.get_device_details, config.get_visible_devices("GPU"))
    # A card that names no capability is taken at the flag's word.
    capable = (trials.card_takes_tf32(x.get("compute_capability", (8, 0))) for x in cards)
    return bool(config.experimental.tensor_float_32_execution_enabled()) and any(capable)


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    settings = require("tensorflow").config.experimental
    was_on = settings.tensor_float_32_execution_enabled()
    settings.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        settings.enable_tensor_float_32_execution(was_on)


def _floats_in(batch: Any) -> list[Any]:
    return list(filter(_is_float, keras.tree.flatten(batch)))


def _as_tensor(x: Any) -> Any:
    return x if x is None else keras.ops.convert_to_tensor(x)


def _is_float(x: Any) -> bool:
    return x is not None and bool(keras.backend.is_float_dtype(x.dtype))


def _numpy(variable: Any) -> Any:
    return np.array(variable.numpy())


def _assign(variable: Any, value: Any) -> None:
    # Write through `.data`, so that a graph that awaits its backward sees no write.
    if backend.mutable_tensors:
        variable.value.data.copy_(keras.ops.convert_to_tensor(value, variable.dtype))
    else:
        variable.assign(value)
