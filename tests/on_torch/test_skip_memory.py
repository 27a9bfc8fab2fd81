import pytest

import slimskip
from benchmarks import skips_torch
from examples import skip_graph_torch


def peak_mib(step):
    step()
    return slimskip.profile(step).peak_bytes / 2**20


@pytest.mark.parametrize(
    ("pool", "savings"), [("average", {"lean": 10}), ("max", {"lean": 6, "fast": 4})]
)
def test_the_ten_node_graph(pool, savings):
    loop = peak_mib(skips_torch.graph("loop", pool))
    for mode, saving in savings.items():
        assert peak_mib(skips_torch.graph(mode, pool)) * saving < loop


def test_memory_grows_with_the_nodes_not_the_edges():
    few, many = (peak_mib(skips_torch.graph("lean", stages=[(8, 1)] * n, side=32)) for n in (5, 20))
    assert many < 5 * few  # 4 times the nodes, 19 times the edges


def test_a_chain_peaks_near_its_result():
    assert peak_mib(skips_torch.chain("lean", side=32)) < 1.3 * 16


def test_inference_finds_a_good_order():
    declared, auto, best = (
        peak_mib(skips_torch.branches(order, 32)) for order in ("declared", "auto", "best")
    )
    assert auto < 1.3 * best < declared / 3


def test_the_example_trains_in_less_memory():
    losses, peaks = skip_graph_torch.main(steps=6, side=16)
    assert losses[-1] < losses[0]
    assert peaks["SkipGraph"] * 3 < peaks["plain loop"]
