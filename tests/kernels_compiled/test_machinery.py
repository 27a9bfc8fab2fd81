import pytest

from slimskip.backends.kernels.runtime.execution import variant_of
from slimskip.backends.kernels.runtime.launch import launch
from tests.support.kernel_tools import compiled, described, planned
from tests.support.toy_kernels import add_and_sum


def toy(columns, sums=None):
    matrix = described((4, columns), "bfloat16")
    return planned(add_and_sum, matrix, matrix, sums, factor=2.0)[0]


@pytest.mark.parametrize(("columns", "width"), [(32, 16), (12, 8), (7, 2)])
def test_hints_give_the_widest_loads_that_are_safe(columns, width):
    found = compiled(toy(columns, described((4,), "float32")), 90)
    assert found.load_bytes == {width}
    assert not found.tensor_cores


def test_any_number_of_widths_makes_four_variants():
    assert len({variant_of(toy(columns)) for columns in range(2, 300)}) == 4


def test_an_oversized_grid_is_refused():
    with pytest.raises(ValueError, match="Received: grid"):
        launch(toy(8).kernel, (1, 70000))
