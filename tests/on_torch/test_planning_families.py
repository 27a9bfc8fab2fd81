"""Unchanged models of other libraries get plain's very bits, and keep to a budget."""

import copy

import pytest
import torch

import slimskip
from slimskip.conversion import report
from tests.support.comparing import assert_same
from tests.support.on_torch.families import FAMILIES, build, outputs_of, step

# At these sizes the gradients of the weights are most of some models' memory.
pytestmark = pytest.mark.filterwarnings("ignore:Recomputing saves less")


@pytest.mark.parametrize("name", FAMILIES)
def test_outputs_gradients_and_buffers_are_equal_bit_for_bit(name):
    plain, *arguments = build(name)
    lean = slimskip.convert(copy.deepcopy(plain), bitwise="LSTM" in name)  # or it is segmented
    for _ in range(2):  # the first step has no plan yet
        assert_same(step(lean, *arguments), step(plain, *arguments), None)
    assert report(lean).plan.recomputed > 0
    assert list(lean.state_dict()) == list(plain.state_dict())
    assert [type(m).__name__ for m in lean.modules()] == [type(m).__name__ for m in plain.modules()]


def peak_of(model, args, kwargs):
    def run():
        outputs = outputs_of(model(*args, **kwargs))
        torch.autograd.backward(outputs, [torch.ones_like(each) for each in outputs])

    model.zero_grad()
    return slimskip.profile(run).peak_bytes


@pytest.mark.parametrize(
    "name",
    [
        "torchvision MobileNetV3",
        "timm ViT",
        "diffusers UNet",
        "transformers T5",
        "torch Transformer",
    ],
)
@pytest.mark.slow
def test_the_least_budget_that_an_error_names_holds_in_memory_from_the_first_step(name):
    model, *arguments = build(name)
    with pytest.raises(slimskip.BudgetError, match=r"needs at least max_bytes=\d+") as error:
        step(slimskip.convert(model, max_bytes="1KiB"), *arguments)
    assert all(weight.grad is None for weight in model.parameters())
    least, plain = error.value.least_bytes, peak_of(model, *arguments)
    assert least < 0.7 * plain
    shares = []
    for budget in (least, (least + plain) // 2):
        lean = slimskip.convert(model, max_bytes=budget)
        assert peak_of(lean, *arguments) <= budget >= peak_of(lean, *arguments)
        shares.append(report(lean).plan.recomputed)
    assert shares[1] < shares[0]
