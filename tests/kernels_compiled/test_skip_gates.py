import pytest

from slimskip.backends.kernels.gated_sum import gated_add, gated_backward
from tests.support.kernel_tools import compiled, described, planned


@pytest.mark.parametrize(
    ("architecture", "dtype", "count"), [(80, "float32", 1 << 20), (90, "bfloat16", 1 << 32)]
)
def test_the_kernels_compile_with_vector_loads_and_stores(architecture, dtype, count):
    array, scalar = described((count,), dtype), described((1,), "float32")
    partials = described((count // 2048,), "float32")
    (add,) = planned(gated_add, array, array, scalar)
    gradients, finish = planned(gated_backward, array, array, scalar, array, partials, scalar)
    compiled(finish, architecture)
    for each in (add, gradients):
        report = compiled(each, architecture)
        assert 16 in report.load_bytes and 16 in report.store_bytes
