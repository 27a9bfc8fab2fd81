"""`DenseBlock` and `Transition` for torch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from slimskip.backends.torch import guards
from slimskip.backends.torch.dtypes import compute_dtype
from slimskip.backends.torch.guards import uncompiled
from slimskip.backends.torch.replay.regions import recompute
from slimskip.layers import dense_options as options
from slimskip.layers.checks import Mode, check_choice, check_count, check_mode, check_number
from slimskip.layers.torch import fused, stages, stock


class DenseLayer(nn.Module):
    """One layer of a block, under torchvision's names. Called, it runs ordinary ops."""

    def __init__(self, parts: Sequence[tuple[nn.Module, ...]], dropout: float) -> None:
        super().__init__()
        for number, stage in enumerate(parts, start=1):
            for name, module in zip(("norm", "relu", "conv"), stage, strict=True):
                self.add_module(f"{name}{number}", module)
        self.dropout = nn.Dropout(dropout)

    def forward(self, features: Tensor) -> Tensor:
        return stock.run_steps(stock.children_of(self), features)


class DenseBlock(nn.ModuleDict):
    """Layers that each read all features before them, and add `growth_rate` more.

    Maps [batch, in_channels, *spatial] to [batch, out_channels, *spatial], in the input's memory
    layout. The output is kept for backward, so do not change it in place.

    Args:
        bottleneck: each layer first projects to `bottleneck * growth_rate` channels with a 1x1
            convolution; None leaves that out.
        mode: "lean" (least memory), "fast" (keeps the bottlenecks) or "plain" (ordinary ops).
        kernel_size, dilation: of each layer's last convolution, which pads to the same size.
        norm: "batch" or None. `eps` and `momentum` are `nn.BatchNorm`'s.
        activation: "relu" or "leaky_relu", whose `negative_slope` is 0.01 unless given.
        keep_input: whether the output starts with the input's channels.
    """

    def __init__(
        self,
        in_channels: int,
        num_layers: int,
        growth_rate: int,
        *,
        bottleneck: int | None = 4,
        dropout: float = 0.0,
        spatial_dims: int = 2,
        mode: Mode = "lean",
        kernel_size: int | Sequence[int] = 3,
        dilation: int | Sequence[int] = 1,
        bias: bool = False,
        norm: options.NormKind = "batch",
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        activation: options.Activation = "relu",
        negative_slope: float | None = None,
        keep_input: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_channels = check_count("in_channels", in_channels)
        self.num_layers = check_count("num_layers", num_layers)
        self.growth_rate = check_count("growth_rate", growth_rate)
        self.spatial_dims = options.check_spatial_dims(spatial_dims)
        self.keep_input = check_choice("keep_input", keep_input, (True, False))
        self.mode = check_mode(mode)
        dropout = check_number("dropout", dropout, 0, 1)
        width = None if bottleneck is None else check_count("bottleneck", bottleneck) * growth_rate
        window = {
            "kernel_size": options.per_axis("kernel_size", kernel_size, spatial_dims),
            "dilation": options.per_axis("dilation", dilation, spatial_dims),
        }
        settings = (spatial_dims, bias, norm, eps, momentum, activation, negative_slope)
        stage = _stage_builder(*settings, device=device, dtype=dtype)
        for index in range(num_layers):
            channels = self.in_channels + index * self.growth_rate
            built = [stage(channels, width)] if width else []
            built.append(stage(width or channels, self.growth_rate, **window))
            self[f"denselayer{index + 1}"] = DenseLayer(built, dropout)

    @property
    def out_channels(self) -> int:
        return self.num_layers * self.growth_rate + (self.in_channels if self.keep_input else 0)

    def forward(self, x: Tensor) -> Tensor:
        if _runs_plain(self, x):
            return self._call_layers(x, replay=False)
        layers = [_recognise(layer) for layer in self.values()]
        known = [layer for layer in layers if layer is not None]
        if len(known) == len(layers) and stages.can_fuse(known, x):
            fast = self.mode == "fast"
            return fused.fused_block(x, known, keep_input=self.keep_input, fast=fast)
        return uncompiled(self._call_layers)(x, replay=True)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.num_layers}, {self.growth_rate}, mode={self.mode!r}"

    def _call_layers(self, x: Tensor, *, replay: bool) -> Tensor:
        features = [x]
        for layer in self.values():
            call = functools.partial(stock.run_on_concatenation, [layer])
            features.append(recompute(call, [layer], *features) if replay else call(*features))
        return torch.cat(features if self.keep_input else features[1:], 1)


class Transition(nn.Module):
    """Norm, activation, 1x1 convolution and 2x average pool, keeping only its input for backward.

    Maps [batch, in_channels, *spatial] to [batch, out_channels, *(spatial // 2)]. The options are
    `DenseBlock`'s; "lean" and "fast" are the same here.
    """

    norm: nn.Module
    relu: nn.Module
    conv: nn.Module

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        spatial_dims: int = 2,
        mode: Mode = "lean",
        bias: bool = False,
        norm: options.NormKind = "batch",
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        activation: options.Activation = "relu",
        negative_slope: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_channels = check_count("in_channels", in_channels)
        self.out_channels = check_count("out_channels", out_channels)
        self.spatial_dims = options.check_spatial_dims(spatial_dims)
        self.mode = check_mode(mode)
        settings = (spatial_dims, bias, norm, eps, momentum, activation, negative_slope)
        stage = _stage_builder(*settings, device=device, dtype=dtype)
        self.norm, self.relu, self.conv = stage(self.in_channels, self.out_channels)
        self.pool: nn.Module = stock.POOLS[spatial_dims - 1](2)

    def forward(self, x: Tensor) -> Tensor:
        plain = _runs_plain(self, x)
        if not guards.exporting():
            options.check_poolable("Transition", x.shape[2:])
        steps = [self.norm, self.relu, self.conv, self.pool]
        if plain:
            return stock.run_steps(steps, x)
        stage = stages.as_transition(steps)
        if stage is not None and stages.can_fuse([options.LayerModules((stage,))], x):
            return fused.fused_transition(x, stage)
        pooled: Tensor = uncompiled(recompute)(functools.partial(stock.run_steps, steps), [self], x)
        return pooled

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, mode={self.mode!r}"


def _stage_builder(
    spatial_dims: int,
    bias: bool,
    norm: object,
    eps: float,
    momentum: float | None,
    activation: object,
    negative_slope: float | None,
    **factory: Any,
) -> Callable[..., tuple[nn.Module, nn.Module, nn.Module]]:
    """Check the options, and return what makes each stage's norm, activation and convolution."""
    bias = check_choice("bias", bias, (True, False))
    norm_type: Any = stock.NORMS[spatial_dims - 1] if options.check_norm(norm) else nn.Identity
    eps = options.check_eps("eps", eps)
    momentum = None if momentum is None else check_number("momentum", momentum, 0, 1)
    slope = options.check_activation(activation, negative_slope, default=0.01)

    def build(inputs: int, outputs: int, kernel_size: Any = (), dilation: Any = ()) -> Any:
        reaches = [(size - 1) * gap for size, gap in zip(kernel_size, dilation, strict=True)]
        uneven = any(reach % 2 for reach in reaches)
        padding: Any = "same" if uneven else tuple(reach // 2 for reach in reaches) or 0
        convolution = stock.CONVOLUTIONS[spatial_dims - 1](
            inputs, outputs, kernel_size or 1, 1, padding, dilation or 1, bias=bias, **factory
        )
        activate = nn.LeakyReLU(slope) if slope else nn.ReLU()
        return norm_type(inputs, eps, momentum, **factory), activate, convolution

    return build


def _recognise(layer: nn.Module) -> options.LayerModules | None:
    return stages.as_layer(stock.children_of(layer)) if stock.is_stock(layer, DenseLayer) else None


def _runs_plain(module: DenseBlock | Transition, x: Tensor) -> bool:
    """Check the call, and tell whether it has to use ordinary ops."""
    mode = check_mode(module.mode)
    if guards.exporting():
        return True
    name = type(module).__name__
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} expects one torch tensor. Received: {type(x).__name__}")
    options.check_input_shape(name, x.shape, module.spatial_dims, module.in_channels, 1)
    # Norms may stay float32 beside half-precision convolutions, so ask a kernel. One that is
    # sharded or not loaded yet takes its real dtype and device only when its module is called.
    kernel = next((each for each in module.parameters() if each.ndim > 1), x)
    if type(kernel) is not nn.Parameter or kernel.is_meta:
        kernel = x
    if kernel.device != x.device:
        raise ValueError(
            f"{name} has its weights on {kernel.device}, and expects its input there. Move one of "
            f"them with `.to()`. Received: device={x.device}"
        )
    if compute_dtype(x) != compute_dtype(kernel):
        raise TypeError(
            f"{name} has {kernel.dtype} weights, and expects an input of that dtype. Convert one "
            f"of them with `.to()`, or use `torch.autocast`. Received: dtype={x.dtype}"
        )
    if mode == "plain" or x.is_meta or x.numel() == 0:
        return True
    guards.refuse_transforms(name)
    return False
