"""Which convolution suits a stage and a device."""

from slimskip.backends.protocols.dense import Stage
from slimskip.backends.torch import chunks
from slimskip.backends.torch.dense.convolutions.base import Convolution
from slimskip.backends.torch.dense.convolutions.narrow import (
    VECTOR_FILTERS,
    Narrowing,
    Rounded,
    Swapped,
    narrows,
)
from slimskip.backends.torch.dense.convolutions.pointwise import Pointwise, WidePointwise
from slimskip.backends.torch.dense.convolutions.spatial import Spatial, geometry_of
from slimskip.backends.torch.dtypes import statistics_dtype
from slimskip.backends.torch.ops.convolution_costs import has_onednn


def convolution_for(stage: Stage, adjacent: bool, *, backward: bool = False) -> Convolution:
    """`adjacent` is the layout of the features that the stage reads."""
    spec, kernel = stage.spec, stage.weights.kernel
    if spec.pointwise:
        is_wide = adjacent and chunks.WIDE_VECTORS and has_onednn(kernel.device, kernel.dtype)
        return (WidePointwise if is_wide else Pointwise)(stage, adjacent)
    if not kernel.is_cpu or kernel.dtype != statistics_dtype(kernel.dtype):
        return Spatial(stage)
    if chunks.WIDE_VECTORS:
        swaps = backward and narrows(spec) and not any(geometry_of(spec)[0])
        return Swapped(stage) if swaps else Spatial(stage)
    if backward:
        return Narrowing(stage) if narrows(spec) else Spatial(stage)
    return Rounded(stage) if spec.out_channels % VECTOR_FILTERS else Spatial(stage)
