"""Running a torch module for `verify`, and leaving no trace in it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from slimskip.backends.algorithms.random_streams import Stream
from slimskip.backends.structures import children_of
from slimskip.backends.torch.internals import buffers, parameters, tree_leaves, tree_map_only
from slimskip.conversion.verifying import trials
from slimskip.conversion.verifying.torch_precision import TorchPrecision
from slimskip.conversion.verifying.trials import Array, Loss, Named, Trial, projection


def stream_of(generator: torch.Generator) -> Stream:
    return Stream(generator.get_state, generator.set_state)


def stream_of_device(device: torch.device) -> Stream:
    backend = torch.get_device_module(device)
    return Stream(
        partial(backend.get_rng_state, device),
        lambda state: backend.set_rng_state(state, device),
    )


class TorchGenerators:
    """The devices that a model uses, and the states of their default generators."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.devices = {each.device for each in tensors if each.device.type not in ("cpu", "meta")}
        self.streams = [stream_of(torch.default_generator), *map(stream_of_device, self.devices)]

    def wait(self) -> None:
        for device in self.devices:
            torch.accelerator.synchronize(device)


class ModelTrial(Trial):
    def __init__(self, model: nn.Module, batch: Any, loss: Loss | None, training: bool) -> None:
        super().__init__()
        self._model, self._loss, self._training = model, loss, training
        self._batch = tree_map_only(np.ndarray, torch.tensor, batch)
        self.weights = list(model.named_parameters())
        self.statistics = list(model.named_buffers())
        tensors = [tensor for _, tensor in (*self.weights, *self.statistics)]
        if any(nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in tensors):
            raise trials.without_weights(f"a {type(model).__name__} with lazy or meta tensors")
        inputs = [tensor for _, tensor in _tensors_in(self._batch, "input")]
        self._values = [(x, x.data, x.detach().to("cpu", copy=True)) for x in tensors]
        self._gradients = [(weight, weight.grad) for _, weight in self.weights]
        self._modes = [(module, module.training) for module in model.modules()]
        holders = [kind(module) for module in model.modules() for kind in (parameters, buffers)]
        self._places = [(holder, *item) for holder in holders for item in holder.items()]
        self._dtype: torch.dtype | None = None
        self._generators = TorchGenerators([*tensors, *inputs])
        held = [value for module in model.modules() for value in vars(module).values()]
        self.streams += [stream_of(each) for each in held if isinstance(each, torch.Generator)]
        self.streams += self._generators.streams
        computing = [weight for _, weight in self.weights] or inputs
        self._dtypes = {tensor.dtype for tensor in computing if tensor.is_floating_point()}
        self._float32 = TorchPrecision({tensor.device for tensor in computing})
        self.weight_precision = max((torch.finfo(x).eps for x in self._dtypes), default=0)
        self._projections: dict[tuple[int, torch.Size, torch.dtype], Tensor] = {}

    @property
    def precision(self) -> float:
        if torch.float32 in self._dtypes:
            return max(self.weight_precision, self._float32.spacing_of_float32())
        return self.weight_precision or torch.finfo(torch.float32).eps

    @property
    def finer_dtypes(self) -> list[str]:
        finer = ("float64", "float32")
        return [x for x in finer if torch.finfo(getattr(torch, x)).eps < self.precision]

    def restore(self) -> None:
        super().restore()
        for tensor, data, value in self._values:
            if tensor.shape != data.shape:  # an observer resizes its buffers on its first call
                tensor.data = data
            # Through `.data`, so that a graph that awaits its backward sees no write.
            tensor.data.copy_(value)
        for weight, gradient in self._gradients:
            weight.grad = gradient
        for module, training in self._modes:
            module.training = training
        for holder, name, tensor in self._places:
            holder[name] = tensor
        self._dtype = None
        torch.clear_autocast_cache()

    @contextlib.contextmanager
    def running(self, dtype: str | None = None) -> Iterator[None]:
        with super().running(), torch.enable_grad(), contextlib.ExitStack() as stack:
            # A model that is in the right mode keeps its inner flags, such as frozen norms.
            if self._model.training != self._training:
                self._model.train(self._training)
            for _, weight in self.weights:
                weight.grad = None
            stack.enter_context(self._float32.noting_ops())
            if dtype:
                stack.enter_context(self._float32.in_full())
                self._dtype, widen = getattr(torch, dtype), functools.cache(self._widened)
                # Gradients flow through the casts to the weights, whose hooks see them as always.
                for holder, name, tensor in self._places:
                    holder[name] = widen(tensor)
            yield

    def _widened(self, tensor: Tensor | None) -> Tensor | None:
        is_float = self._dtype and tensor is not None and tensor.is_floating_point()
        return tensor.to(self._dtype) if tensor is not None and is_float else tensor

    def step(self) -> tuple[Named, list[Any]]:
        outputs, _ = self._step(lambda x: x.requires_grad)
        # A module may have replaced a buffer instead of writing to it.
        latest = dict(self._model.named_buffers(remove_duplicate=False))
        self.statistics = [(name, latest.get(name)) for name, _ in self.statistics]
        return outputs, [weight.grad for _, weight in self.weights]

    def latest_weights(self) -> list[Any]:
        latest = dict(self._model.named_parameters(remove_duplicate=False))
        return [latest.get(name, weight) for name, weight in self.weights]

    def input_gradients(self) -> Named:
        if not any(map(_is_continuous, dict(_tensors_in(self._batch, "input")).values())):
            return []
        return [(name, x.grad) for name, x in self._step(_is_continuous)[1] if x.requires_grad]

    def _step(self, is_source: Callable[[Tensor], bool]) -> tuple[Named, Named]:
        batch = tree_map_only(
            Tensor, lambda x: x.detach().requires_grad_(is_source(x)), self._batch
        )
        copies = tree_map_only(Tensor, lambda x: self._widened(x.clone()), batch)
        result = self._call(copies)  # a model may write to its inputs
        outputs = _tensors_in(result, "output")
        if self._loss is not None:
            if (loss := trials.apply_loss(self._loss, result)).requires_grad:
                loss.sum().backward()
        elif roots := [(at, each) for at, (_, each) in enumerate(outputs) if each.requires_grad]:
            upstream = [self._projection(*root) for root in roots]
            torch.autograd.backward([output for _, output in roots], upstream)
        self._generators.wait()
        return outputs, _tensors_in(batch, "input")

    def read(self, value: Any) -> Array:
        tensor = value.detach().to_dense().cpu()
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        return np.array(tensor.double().numpy())

    def scale(self, weight: Any, factors: Array) -> None:
        if weight.is_floating_point():
            weight.data.copy_(torch.as_tensor(self.read(weight) * factors).to(weight.dtype))

    def _call(self, batch: Any) -> Any:
        if isinstance(batch, tuple):
            return self._model(*batch)
        if isinstance(batch, Mapping) and set(batch) <= _argument_names(self._model):
            return self._model(**batch)
        return self._model(batch)

    def _projection(self, index: int, output: Tensor) -> Tensor:
        key = (index, output.shape, output.dtype)
        if key not in self._projections:
            self._projections[key] = torch.as_tensor(projection(index, output.shape)).to(output)
        return self._projections[key]


def _argument_names(model: nn.Module) -> set[str]:
    if schema := getattr(model.forward, "schema", None):  # a scripted method has no signature
        return {argument.name for argument in schema.arguments}
    return set(inspect.signature(model.forward).parameters)


def _is_continuous(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _tensors_in(node: Any, name: str) -> Named:
    if isinstance(node, Tensor):
        return [(name, node)]
    if (children := children_of(node)) is None:  # torch may have been told how to look into it
        children = {at: leaf for at, leaf in enumerate(tree_leaves(node)) if leaf is not node}
    return [x for key, child in children.items() for x in _tensors_in(child, f"{name}[{key!r}]")]
