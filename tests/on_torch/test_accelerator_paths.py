"""What only an accelerator would run, tried on CPU tensors and on the meta device."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import slimskip
from benchmarks import dense_torch, kernel_costs
from slimskip.backends.algorithms.loss import cross_entropy
from slimskip.backends.algorithms.skip_fold import float64_of_card
from slimskip.backends.torch.dense import choice, whole_ops
from slimskip.backends.torch.loss import head_ops
from slimskip.conversion.verifying.torch_trial import TorchGenerators
from slimskip.layers.torch import Edge, Node, SkipGraph, SkipSum, user_layers
from tests.support.on_torch.skip_models import assert_like_plain, image, shaken


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        given, made = ([x for x in tree_leaves(y) if torch.is_tensor(x)] for y in (args, result))
        self.seen.append((op, given, made))
        return result


def test_without_kernels_a_step_launches_and_moves_little_more_than_plain():
    plain, lean = kernel_costs.costs_without_kernels()
    assert lean.launches <= 1.5 * plain.launches
    assert lean.moved <= 1.5 * plain.moved


def test_without_kernels_a_step_keeps_its_saving(monkeypatch):
    monkeypatch.setattr(choice, "on_accelerator", lambda _: True)
    monkeypatch.setattr(whole_ops, "WORKSPACE_ELEMENTS", 1)  # as for a large batch
    plain, lean = (
        slimskip.profile(dense_torch.training_step(kind, batch=8), warmup=1).peak_bytes
        for kind in ("plain", "lean")
    )
    assert 6 * lean < plain


@pytest.mark.parametrize(
    ("float64", "channels", "training", "path"),
    [
        ("fast", 256, True, "folded"),
        ("slow", 256, True, "general"),
        ("slow", 16, True, "folded"),
        ("missing", 16, True, "general"),
        ("missing", 256, False, "folded"),
    ],
)
def test_a_fold_uses_float64_only_where_that_is_cheap(float64, channels, training, path):
    adapter = nn.Sequential(nn.Conv2d(channels, 64, 1), nn.BatchNorm2d(64), nn.AvgPool2d(2))
    graph = SkipGraph(["x"], ["a"], {"a": Node(None, [Edge("x", adapter, gated=True)])})
    graph.train(training)
    with mock.patch.object(user_layers, "float64_of", lambda _: float64):
        assert f"x ({path}, gated)" in graph.summary(None)
        with Calls() as calls:
            graph(torch.randn(2, channels, 4, 4, requires_grad=True)).sum().backward()
        wide = any(x.dtype == torch.float64 for *_, made in calls.seen for x in made)
        assert wide == (training and path == "folded")
        graph.zero_grad()
        assert_like_plain(shaken(graph), image(2, channels, 4, 4).requires_grad_())


def test_cards_with_slow_float64():
    t4, a100, l4, h100, rtx_5090 = (7, 5), (8, 0), (8, 9), (9, 0), (12, 0)
    found = [float64_of_card(card) for card in (t4, a100, l4, h100, rtx_5090)]
    assert found == ["slow", "fast", "slow", "fast", "slow"]


@pytest.mark.parametrize("mode", ["lean", "fast", "plain"])
def test_numbers_as_gates_are_never_copied_to_the_device(mode):
    with torch.device("meta"), Calls() as calls:
        x = torch.ones(2, 3, 4, 4, requires_grad=True)
        layer = SkipSum([None, nn.ReLU(), nn.Conv2d(3, 3, 3, padding=1)], mode=mode)
        layer(x, gates=[0.5, 2, 0.1]).sum().backward()
    assert x.grad is not None
    for op, given, made in calls.seen:
        assert not any(each.is_meta and each.dtype == torch.float64 for each in made), op
        copies = "copy" in op.__name__ and any(each.is_cpu for each in given)
        assert not (copies and made[0].is_meta), op


def test_a_large_heads_gradient_is_added_in_place_and_seldom():
    classes, width, rows = 128_000, 4096, 16_384
    with torch.device("meta"):
        weight = torch.empty(classes, width, dtype=torch.bfloat16, requires_grad=True)
        features, targets = weight.new_empty(rows, width), torch.empty(rows, dtype=torch.int64)
        with Calls() as calls:
            head = cross_entropy.Head(weight, None)
            head_ops.head_losses(features, head, targets, torch.empty(rows), 0.0)
    added = [made[0] for op, _, made in calls.seen if op is torch.ops.aten.add_.Tensor]
    assert sum(each.numel() for each in added if each.shape[-1] == width) == 16 * weight.numel()
    products = [made[0] for op, _, made in calls.seen if op is torch.ops.aten.mm.default]
    assert max(each.numel() for each in products) <= weight.numel() / 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_product_is_added_a_few_classes_at_a_time(dtype, monkeypatch):
    monkeypatch.setattr(head_ops, "PRODUCT_ELEMENTS", 12)
    left, right = (torch.randint(-4, 5, (6, n)).to(dtype) for n in (11, 4))
    total = torch.full((4, 11), 1e5).T  # as Keras holds it; half precision could not add to this
    found = head_ops.TorchChunkOps().add_outer(total, left, right)
    assert found is total
    assert torch.equal(found, 1e5 + left.float().T @ right.float())


def test_verify_waits_for_a_device_whose_own_synchronize_takes_no_argument():
    generators = TorchGenerators([])
    generators.devices = {torch.device("mps", 0)}
    with mock.patch.object(torch.accelerator, "synchronize") as synchronize:
        generators.wait()
    synchronize.assert_called_once_with(torch.device("mps", 0))
