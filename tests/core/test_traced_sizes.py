import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slimskip.backends.kernels.runtime.sizes import (
    Trace,
    common_factor,
    fixed,
    larger,
    present,
    reaches,
)

SIZES = st.tuples(st.integers(0, 40), st.integers(0, 40))


def plan(rows, stride):
    panel = 8 if reaches(rows, 20) else 4
    panels = larger(2, (rows + panel - 1) // panel)
    last = 100 // stride if stride and stride <= rows else 50 - rows % 3
    return [panel, panels * 1, 0 * rows, common_factor(4, rows * stride), last, min(rows, stride)]


@given(SIZES, SIZES)
def test_a_trace_gives_what_planning_again_would_or_nothing(first, second):
    trace = Trace(first)
    traced, evaluate = plan(*trace.inputs), trace.evaluator()
    assert list(map(present, traced)) == plan(*first)
    assert evaluate(first, True) is not None
    if (sizes := evaluate(second, True)) is not None:
        assert [each if type(each) is int else sizes[each.index] for each in traced] == plan(
            *second
        )


def test_choices_can_be_waived_and_conditions_cannot():
    trace = Trace([64, 3])
    rows, batch = trace.inputs
    assert (reaches(rows, 32), common_factor(8, rows), fixed(batch)) == (True, 8, 3)
    evaluate = trace.evaluator()
    cases = [([72, 3], True), ([8, 3], True), ([8, 3], False), ([12, 3], False), ([64, 4], False)]
    assert [evaluate(*case) is not None for case in cases] == [True, False, True, False, False]


@pytest.mark.parametrize("use", [int, float, range, hash, lambda size: math.gcd(size, 8)])
def test_no_use_of_a_size_goes_unnoticed(use):
    with pytest.raises(TypeError):
        use(Trace([6]).inputs[0])
