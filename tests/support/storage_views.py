"""Random views of one array, for the tests of storage."""

import numpy as np
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view as windows


@st.composite
def random_views(draw):
    """Views of an array that holds its own positions, so that values reveal what is shared."""
    base = np.arange(120, dtype=np.int32)
    found = []
    for _ in range(draw(st.integers(1, 4))):
        view = base.reshape(draw(st.sampled_from([(4, 5, 6), (4, 5, 6), (20, 6), (120,)])))
        for axis, size in enumerate(view.shape):
            if draw(st.booleans()):
                start = draw(st.integers(0, size - 1))
                cut = slice(
                    start, draw(st.integers(start, size)), draw(st.sampled_from([1, 1, 2, 3]))
                )
                view = view[(slice(None),) * axis + (cut,)]
        view = view.transpose(draw(st.permutations(range(view.ndim))))
        twist = draw(st.integers(0, 9))
        if twist == 1:
            view = np.broadcast_to(view, (3, *view.shape))
        elif twist == 2:
            view = view[::-1]
        elif twist == 3 and len(view) > 2:
            view = windows(view, 2, axis=0)
        elif twist == 4:
            strides = draw(st.tuples(st.integers(0, 9), st.integers(0, 9)))
            view = np.lib.stride_tricks.as_strided(base[7:], (4, 3), [4 * s for s in strides])
            if len(np.unique(view)) < view.size and 0 not in strides:
                view = view[:1]  # interleaved axes that meet are the one case stored twice
        found.append(view)
    return found
