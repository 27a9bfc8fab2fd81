"""Every variant that real networks launch is compiled, without a GPU, for sm_80 and sm_90."""

import functools

import pytest
import torch
from triton.backends.compiler import GPUTarget

from benchmarks.kernel_plans import DENSENET_121, DENSENET_BC_100, meta_step, planning, trunk
from slimskip.backends.kernels.runtime.execution import compile_variant, variant_of
from slimskip.backends.kernels.runtime.launch import type_of
from slimskip.layers.torch import DenseBlock, Transition
from tests.support.kernel_tools import ARCHITECTURES, compiled

BOTH_CARDS = pytest.mark.parametrize("architecture", ARCHITECTURES)


def variants(model, shape, dtype, adjacent=True):
    with planning() as launches:
        meta_step(model, shape, dtype, adjacent)()
    return list({variant_of(each): each for each in launches}.values())


@functools.cache
def densenet(network, size, dtype=torch.bfloat16, adjacent=True):
    return variants(trunk("lean", *network), (64, network[0], size, size), dtype, adjacent)


def check(launches, architecture, *, widest_load=2, only=""):
    chosen = [each for each in launches if each.kernel.__name__.startswith(only)]
    assert chosen
    for launch in chosen:
        found = compiled(launch, architecture)
        assert found.tensor_cores == found.name.startswith("pointwise"), found
        if not found.name.startswith("merge"):
            # Per-channel vectors are float32, so a load of 2 bytes could only be one of features.
            assert max(found.load_bytes) >= widest_load, found
            assert widest_load == 2 or 2 not in found.load_bytes | found.store_bytes, found


@BOTH_CARDS
def test_densenet_121_loads_16_bytes_at_a_time(architecture):
    launches = densenet(DENSENET_121, 56)
    assert len({each.kernel for each in launches}) == 8
    check(launches, architecture, widest_load=16)


@BOTH_CARDS
def test_growth_12_loads_vectors_too(architecture):
    check(densenet((24, 12, (2,)), 32, torch.float16), architecture, widest_load=8)


@BOTH_CARDS
@pytest.mark.parametrize(
    ("network", "size", "dtype", "adjacent"),
    [
        ((64, 32, (1,)), 56, torch.float32, True),
        ((64, 32, (1,)), 14, torch.bfloat16, False),
        ((64, 32, (1,)), 7, torch.bfloat16, False),
        ((61, 31, (1,)), 7, torch.float32, False),
        ((150, 12, (1,)), 8, torch.bfloat16, True),
    ],
)
def test_other_products_keep_within_registers(network, size, dtype, adjacent, architecture):
    check(densenet(network, size, dtype, adjacent), architecture, only="pointwise")


def test_products_are_not_pipelined_on_blackwell():
    """Pipelined, they can race there."""
    products = [
        each for each in densenet((64, 32, (1,)), 56) if "pointwise" in each.kernel.__name__
    ]
    assert len(products) == 3
    for launch in products:
        hopper, blackwell = (
            compile_variant(variant_of(launch), GPUTarget("cuda", card, 32)).asm["ptx"]
            for card in (90, 100)
        )
        assert "cp.async" in hopper
        assert "cp.async" not in blackwell


def test_other_options_compile():
    block = DenseBlock(5, 1, 3, bottleneck=None, norm=None, spatial_dims=3, activation="leaky_relu")
    model = torch.nn.Sequential(block, Transition(8, 2, spatial_dims=3).eval())
    check(variants(model, (2, 5, 5, 4, 3), torch.float16, adjacent=False), 80)


def test_more_rows_than_32_bits_can_count():
    block = DenseBlock(32, 1, 32, kernel_size=1, bottleneck=None, bias=True)
    launches = variants(
        torch.nn.Sequential(block, Transition(64, 8)), (64, 32, 8192, 8192), torch.bfloat16
    )
    assert type_of(launches[0].arguments[0].rows) == "i64"
    check(launches, 90)


def test_variants_are_few_and_do_not_grow_with_depth():
    assert len(densenet(DENSENET_121, 56)) <= 24
    assert len(densenet(DENSENET_121, 56, adjacent=False)) <= 43
    assert len(densenet(DENSENET_BC_100, 32)) <= 48
    shallow, deep = (densenet((24, 12, (depth,)), 8) for depth in (6, 22))
    assert len(shallow) == len(deep)
