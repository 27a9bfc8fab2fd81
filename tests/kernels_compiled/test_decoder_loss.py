import pytest

from slimskip.backends.kernels.cross_entropy import softmax_loss_rows
from tests.support.kernel_tools import compiled, described, planned


@pytest.mark.parametrize(
    ("architecture", "classes", "dtype", "smoothing", "with_gradient"),
    [
        (80, 32000, "bfloat16", 0.1, True),
        (90, 8000, "float32", 0.0, True),
        (90, 50257, "float16", 0.1, True),
        (80, 40, "float32", 0.0, False),
    ],
)
def test_the_kernel_compiles_without_spills(architecture, classes, dtype, smoothing, with_gradient):
    column = described((64,), "float32")
    operands = described((64, classes), dtype), described((64,), "int64")
    (launch,) = planned(
        softmax_loss_rows, *operands, column if with_gradient else None, column, smoothing=smoothing
    )
    found = compiled(launch, architecture)
    if classes % 8 == 0:
        assert 16 in found.load_bytes
        assert (16 in found.store_bytes) == with_gradient
