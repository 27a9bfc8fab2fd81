"""The options and input checks that the dense layers of both front ends share."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from slimskip.layers.checks import check_choice, check_count, check_number

Activation = Literal["relu", "leaky_relu"]
NormKind = Literal["batch"] | None


class StageModules(NamedTuple):
    """A framework's own layers, whose weights the fused passes read in place of calling them."""

    norm: Any  # a batch norm over the channels, or None
    slope: float
    convolution: Any  # linear, with stride 1, one group and "same" zero padding


class LayerModules(NamedTuple):
    stages: tuple[StageModules, ...]
    dropout: Any = None


def shares_a_norm(layers: Sequence[LayerModules]) -> bool:
    """Whether one norm serves two stages. The fused passes would update its statistics wrongly."""
    norms = [stage.norm for layer in layers for stage in layer.stages if stage.norm is not None]
    return len(set(norms)) < len(norms)


def check_activation(activation: object, negative_slope: float | None, default: float) -> float:
    """The activation's slope below zero."""
    if check_choice("activation", activation, ("relu", "leaky_relu")) == "leaky_relu":
        slope = default if negative_slope is None else negative_slope
        return check_number("negative_slope", slope, 0, 1)
    if negative_slope is not None:
        raise ValueError(
            '`negative_slope` needs activation="leaky_relu". '
            f"Received: activation={activation!r}, negative_slope={negative_slope!r}"
        )
    return 0.0


def check_norm(norm: object) -> bool:
    """Whether there is a norm."""
    return check_choice("norm", norm, ("batch", None)) is not None


def check_eps(name: str, eps: object) -> float:
    return check_number(name, eps, 1e-30, 1)


def check_spatial_dims(spatial_dims: object) -> int:
    return check_choice("spatial_dims", check_count("spatial_dims", spatial_dims), (1, 2, 3))


def check_sizes(name: str, value: object) -> int | tuple[int, ...]:
    """One count for all spatial axes, or one for each."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        return tuple(check_count(name, each) for each in value)
    return check_count(name, value)


def per_axis(name: str, value: object, spatial_dims: int) -> tuple[int, ...]:
    sizes = check_sizes(name, value)
    if isinstance(sizes, int):
        return (sizes,) * spatial_dims
    if len(sizes) != spatial_dims:
        raise ValueError(
            f"`{name}` must be one integer, or one for each of the {spatial_dims} spatial axes. "
            f"Received: {name}={value!r}"
        )
    return sizes


def check_input_shape(
    name: str, shape: Sequence[int | None], spatial_dims: int, channels: int, channel_axis: int
) -> None:
    axes = [["length"], ["height", "width"], ["depth", "height", "width"]][spatial_dims - 1]
    axes = [str(channels), *axes] if channel_axis == 1 else [*axes, str(channels)]
    if len(shape) != spatial_dims + 2:
        advice = "Add the missing axes, or build the layer for this many spatial axes"
    elif shape[channel_axis] != channels:
        advice = "Check where the channel axis is, or build the layer for this many channels"
    else:
        return
    raise ValueError(
        f"{name} expects an input of shape [batch, {', '.join(axes)}]. {advice}. "
        f"Received: shape={tuple(shape)}"
    )


def check_poolable(name: str, sizes: Sequence[int | None]) -> None:
    if any(size is not None and size < 2 for size in sizes):
        raise ValueError(
            f"{name} halves each spatial axis, so each must be at least 2 long. Use a larger input "
            f"or fewer transitions. Received: spatial sizes {tuple(sizes)}"
        )
