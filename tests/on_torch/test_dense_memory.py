"""Peaks of the whole process, each measured in a fresh one."""

import sys

import pytest

from benchmarks.harness import Case, peak_mib

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.slow
def test_densenet_trains_in_a_tenth_of_the_memory():
    plain, lean, fast = (
        peak_mib(Case("benchmarks.dense_torch:training_step", {"kind": kind, "batch": 16}))
        for kind in ("plain", "lean", "fast")
    )
    assert lean * 10 <= plain
    assert fast * 4 <= plain


def test_inference_allocates_little_beside_the_output():
    options = {"kind": "lean", "layers": 8, "batch": 128, "training": False}
    output = 128 * (24 + 8 * 12) * 32 * 32 * 4 / 2**20
    assert (
        output * 0.9 <= peak_mib(Case("benchmarks.dense_torch:block_step", options)) <= output * 1.2
    )
