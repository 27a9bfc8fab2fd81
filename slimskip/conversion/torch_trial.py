"""Running a torch module for `verify`, and leaving no trace in it."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from slimskip.backends.algorithms.random_streams import Stream
from slimskip.backends.torch.internals import buffers, path_name, tree_map_only, tree_paths
from slimskip.conversion import trials
from slimskip.conversion.trials import Array, Loss, Named, Trial, projection

_TF32_SPACING = 2.0**-10


def stream_of(generator: torch.Generator) -> Stream:
    return Stream(generator.get_state, generator.set_state, torch.equal)


def stream_of_device(device: torch.device) -> Stream:
    backend = torch.get_device_module(device)
    return Stream(
        partial(backend.get_rng_state, device),
        lambda state: backend.set_rng_state(state, device),
        torch.equal,
    )


class TorchGenerators:
    """The devices that a model uses, and the states of their default generators."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.devices = {each.device for each in tensors if each.device.type not in ("cpu", "meta")}
        self.streams = [stream_of(torch.default_generator), *map(stream_of_device, self.devices)]

    def wait(self) -> None:
        for device in self.devices:
            torch.accelerator.synchronize(device)

    def coarsest_spacing(self, dtypes: set[torch.dtype]) -> float:
        """Of `dtypes`, and of what autocast and TF32 put in place of float32."""
        kinds = {"cpu", *(device.type for device in self.devices)}
        spacings = [torch.finfo(dtype).eps for dtype in dtypes]
        if torch.float32 in dtypes:
            casts = [torch.get_autocast_dtype(k) for k in kinds if torch.is_autocast_enabled(k)]
            spacings += [torch.finfo(dtype).eps for dtype in casts]
            settings = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)  # type: ignore[attr-defined]
            if "cuda" in kinds and any(each.fp32_precision == "tf32" for each in settings):
                spacings.append(_TF32_SPACING)
        return max(spacings, default=torch.finfo(torch.float32).eps)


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
        self._frozen = not any(weight.requires_grad for _, weight in self.weights)
        self._values = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors]
        self._gradients = [(weight, weight.grad) for _, weight in self.weights]
        self._modules = [(m, m.training, dict(buffers(m).items())) for m in model.modules()]
        self._generators = TorchGenerators([*tensors, *inputs])
        held = [value for module in model.modules() for value in vars(module).values()]
        self.streams += [stream_of(each) for each in held if isinstance(each, torch.Generator)]
        self.streams += self._generators.streams
        computing = [weight for _, weight in self.weights] or inputs
        dtypes = {tensor.dtype for tensor in computing if tensor.is_floating_point()}
        self.precision = self._generators.coarsest_spacing(dtypes)
        self._projections: dict[tuple[int, torch.Size], Tensor] = {}

    def restore(self) -> None:
        super().restore()
        for tensor, value in self._values:
            tensor.data.copy_(value)  # unseen by a graph that awaits its backward
        for weight, gradient in self._gradients:
            weight.grad = gradient
        for module, training, saved in self._modules:
            module.training = training
            for name, buffer in saved.items():
                buffers(module)[name] = buffer
        torch.clear_autocast_cache()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), torch.enable_grad():
            # A model that is in the right mode keeps its inner flags, such as frozen norms.
            if self._model.training != self._training:
                self._model.train(self._training)
            for _, weight in self.weights:
                weight.grad = None
            yield

    def sources(self) -> list[str]:
        inputs = _tensors_in(self._batch, "input")
        return [name for name, _ in self.weights] + [n for n, x in inputs if self._is_source(x)]

    def step(self) -> tuple[Named, list[Any]]:
        batch = tree_map_only(
            Tensor, lambda x: x.detach().requires_grad_(self._is_source(x)), self._batch
        )
        inputs = [tensor for _, tensor in _tensors_in(batch, "input") if tensor.requires_grad]
        result = self._call(tree_map_only(Tensor, torch.clone, batch))  # a model may write to these
        outputs = _tensors_in(result, "output")
        if self._loss is not None:
            if (loss := trials.apply_loss(self._loss, result)).requires_grad:
                loss.sum().backward()
        elif roots := [(at, each) for at, (_, each) in enumerate(outputs) if each.requires_grad]:
            upstream = [self._projection(*root) for root in roots]
            torch.autograd.backward([output for _, output in roots], upstream)
        self._generators.wait()
        # A module may have replaced a buffer instead of writing to it.
        self.statistics = [(name, self._model.get_buffer(name)) for name, _ in self.statistics]
        return outputs, [each.grad for each in (*(weight for _, weight in self.weights), *inputs)]

    def read(self, value: Any) -> Array:
        tensor = value.detach().to_dense().cpu()
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        return np.array(tensor.double().numpy())

    def scale(self, weight: Any, factors: Array) -> None:
        if weight.is_floating_point():
            weight.data.copy_(torch.as_tensor(self.read(weight) * factors).to(weight.dtype))

    def _is_source(self, x: Tensor) -> bool:
        return x.requires_grad or (self._frozen and x.is_floating_point())

    def _call(self, batch: Any) -> Any:
        if isinstance(batch, tuple):
            return self._model(*batch)
        names = inspect.signature(self._model.forward).parameters
        if isinstance(batch, Mapping) and all(key in names for key in batch):
            return self._model(**batch)
        return self._model(batch)

    def _projection(self, index: int, output: Tensor) -> Tensor:
        key = (index, output.shape)
        if key not in self._projections:
            self._projections[key] = torch.as_tensor(projection(*key)).to(output)
        return self._projections[key]


def _tensors_in(structure: Any, name: str) -> Named:
    leaves, _ = tree_paths(structure)
    return [(name + path_name(path), leaf) for path, leaf in leaves if isinstance(leaf, Tensor)]
