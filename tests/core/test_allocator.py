"""Giving glibc's holes back, and leaving alone an allocator that the user has chosen."""

import shutil
import subprocess

import pytest

from tests.support.process_growth import growth, needs_glibc, output_of

pytestmark = needs_glibc
MIB = 2**20

# Each freed block leaves a hole that is too small for the next, with a neighbour that stays.
HOLES = """
import numpy as np
from slimskip.backends import allocator

np.ones(30 << 20, "u1")
neighbours = []

def step():
    for _ in range(20):
        block = np.ones((4 << 20) + (len(neighbours) << 16), "u1")
        neighbours.append(np.empty(block.size + 4096, "u1"))  # untouched, so it takes no memory
        del block
        {between}
"""
IS_OURS = "from slimskip.backends import allocator; print(allocator._stock_glibc() is not None)"


def test_holes_raise_the_peak_by_little():
    assert growth(HOLES.format(between="")) > 200 * MIB
    assert growth(HOLES.format(between="allocator.make_room(4 << 20)")) < 32 * MIB


def test_blocks_are_mapped_for_a_while_or_for_good():
    script = """
from slimskip.backends import allocator

def mapped():
    print(*(allocator._maps(allocator._stock_glibc(), size << 20) for size in (1, 8)))

with allocator.returning_memory():
    mapped()
mapped()
allocator.map_large_blocks()
with allocator.returning_memory():
    pass
mapped()
"""
    assert output_of(script).splitlines() == ["True True", "False False", "False True"]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, True),
        ({"MALLOC_ARENA_MAX": "2"}, True),
        ({"MALLOC_MMAP_THRESHOLD_": "65536"}, False),
        ({"MALLOC_MMAP_THRESHOLD_": "2000000000"}, False),
        ({"MALLOC_TRIM_THRESHOLD_": "8000000000"}, False),
        ({"MALLOC_MMAP_MAX_": "0"}, False),
        ({"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}, False),
    ],
)
def test_tuning_by_a_variable_is_respected(variables, expected):
    assert output_of(IS_OURS, **variables) == f"{expected}\n"


def test_tuning_in_code_is_respected():
    assert output_of("import ctypes; ctypes.CDLL(None).mallopt(-3, 65536)\n" + IS_OURS) == "False\n"


def test_a_heap_with_large_holes_is_not_taken_for_a_tuned_one():
    script = """
import numpy as np
np.empty(31 << 20, "u1")
*freed, last = [np.empty(30 << 20, "u1") for _ in range(20)]
del freed
"""
    assert output_of(script + IS_OURS) == "True\n"


@pytest.mark.skipif(not shutil.which("cc"), reason="it needs a C compiler")
def test_another_allocator_is_left_alone(tmp_path):
    source = "void *__libc_malloc(long); void *malloc(long size) { return __libc_malloc(size); }"
    library = tmp_path / "other.so"
    command = ["cc", "-w", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    assert output_of(IS_OURS, LD_PRELOAD=str(library)) == "False\n"
