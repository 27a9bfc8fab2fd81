"""The order of steps and the deaths of values, against their definitions."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from slimskip.backends.algorithms.liveness import dying, earliest_first, loads
from slimskip.backends.algorithms.planning.graph import Graph, Op, last_uses
from slimskip.backends.algorithms.planning.inference import bytes_in_any_order, bytes_in_order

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


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 8), st.integers(0, 8))))
def test_a_step_holds_the_bytes_of_all_stays_that_cover_it(spans):
    stays = [(nbytes, min(ends), max(ends)) for nbytes, *ends in spans]
    expected = [sum(n for n, start, stop in stays if start <= at < stop) for at in range(8)]
    assert loads(stays, 8) == expected


@given(st.lists(st.sets(st.integers(0, 4), max_size=2), min_size=5, max_size=5))
def test_the_bound_for_any_order_holds_in_every_order(reads):
    ops = [
        Op(tuple(x for x in own if x < at), (at,), 0, scratch=at) for at, own in enumerate(reads)
    ]
    sizes, peaks = [50, 7, 300, 20, 110], []
    for order in itertools.permutations(ops):
        if all(order.index(ops[x]) < at for at, op in enumerate(order) for x in op.reads):
            peaks.append(bytes_in_order(Graph(order, sizes, last_uses(order, 5, {4}), 9)))
    bound = bytes_in_any_order(Graph(ops, sizes, last_uses(ops, 5, {4}), 9))
    assert max(peaks) <= bound <= 9 + sum(sizes) + sum(range(5))
    if len(peaks) == 1:  # a result counts throughout
        assert bound <= peaks[0] + sizes[4]
