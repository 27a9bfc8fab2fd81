"""The order of a tensor's dimensions in memory, and giving it to another tensor."""

from collections.abc import Callable, Sequence

from torch import Tensor


def order_of(strides: Sequence[int]) -> list[int]:
    """The dimensions, the outermost in memory first."""
    return sorted(range(len(strides)), key=strides.__getitem__, reverse=True)


def restorer(traced: Tensor) -> Callable[[Tensor], Tensor]:
    """Lays a tensor, or a slab of it, out as `traced` is. It copies only if it must."""
    if traced.is_contiguous():
        return Tensor.contiguous
    strides = traced.stride()
    order = order_of(strides)
    back = [order.index(dim) for dim in range(len(order))]
    once = tuple(slice(None if stride else 1) for stride in strides)

    def restore(tensor: Tensor) -> Tensor:
        if tensor.stride() == strides:
            return tensor
        return tensor[once].permute(order).contiguous().permute(back).expand(tensor.shape)

    return restore
