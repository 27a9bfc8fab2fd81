"""The files that hold the tensors at the cuts."""

import contextlib
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.harness import status_mib
from slimskip.backends.algorithms.slabs import spilling


@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.integers(1, 400), st.data())
def test_slabs_read_back_as_from_an_array(shape, window, data):
    def some_slab():
        starts = [data.draw(st.integers(0, length - 1)) for length in shape]
        pairs = zip(starts, shape, strict=True)
        return tuple(slice(a, data.draw(st.integers(a + 1, length))) for a, length in pairs)

    expected, random = np.zeros(shape, "float32"), np.random.default_rng(0)
    with contextlib.ExitStack() as files, pytest.MonkeyPatch.context() as patch:
        patch.setattr(spilling, "_WINDOW_BYTES", window)
        array = spilling.ArrayInFile(shape, "float32", None, files)
        for _ in range(3):
            index = some_slab()
            array[index] = expected[index] = random.random(expected[index].shape, "float32")
            index = some_slab()
            np.testing.assert_array_equal(array[index], expected[index], strict=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_narrow_slab_does_not_bring_in_the_whole_file(tmp_path):
    shape, narrow = (1, 128, 256, 1024), np.s_[:, :, :, :4]  # of 128 MiB, 0.5
    with contextlib.ExitStack() as files:
        array = spilling.ArrayInFile(shape, "float32", tmp_path, files)
        Path("/proc/self/clear_refs").write_text("5")
        before = status_mib("VmRSS")
        array[narrow] = np.ones((1, 128, 256, 4), "float32")
        assert array[narrow].all()
        assert status_mib("VmHWM") - before < 32
