"""The order of steps and the deaths of values, against their definitions."""

from hypothesis import given
from hypothesis import strategies as st

from slimskip.backends.algorithms.liveness import dying, earliest_first

SMALL_SETS = st.lists(st.sets(st.integers(0, 7), max_size=2), min_size=8, max_size=8)


@given(SMALL_SETS)
def test_the_first_ready_step_always_runs_next(needs):
    expected = []
    while ready := [s for s in range(8) if s not in expected and needs[s].issubset(expected)]:
        expected.append(ready[0])
    assert earliest_first(needs) == expected


@given(SMALL_SETS, st.sets(st.integers(0, 7)))
def test_a_value_dies_with_its_last_use_unless_it_is_kept(uses, kept):
    expected = [keys.difference(kept, *uses[step + 1 :]) for step, keys in enumerate(uses)]
    assert list(map(set, dying(uses, kept))) == expected
