"""Budgets hold where autograd copies a gradient, keeps one waiting, or adds it out of place."""

import pytest
import torch
from torch import nn

import slimskip
from slimskip import convert
from tests.support.on_torch.budgets import least_budget
from tests.support.on_torch.skip_models import Apply


def assert_least_budget_holds(model, x):
    """In a first step, which has no plan to follow, and in a second."""
    budget = least_budget(model, x, bitwise=True)
    lean = convert(model, max_bytes=budget, bitwise=True)
    for _ in range(2):
        model.zero_grad()
        x.grad = None
        assert slimskip.profile(lambda: lean(x).sum().backward(), warmup=0).peak_bytes <= budget


def test_the_terms_of_a_recurrent_weight_s_gradient():
    model = nn.Sequential(nn.GRU(64, 128, 2), Apply(lambda results: results[0]))
    assert_least_budget_holds(model, torch.randn(8, 1, 64))


def test_the_gradient_of_an_input_with_its_channels_last():
    x = torch.randn(4, 16, 32, 32).contiguous(memory_format=torch.channels_last)
    assert_least_budget_holds(nn.AdaptiveAvgPool2d(1), x.requires_grad_())


def test_the_permuted_gradient_of_a_compiled_graph_s_input():
    x = torch.randn(32, 64, 64, requires_grad=True)

    def under(budget):
        torch.compiler.reset()
        model = Apply(lambda x: x.permute(2, 1, 0).reshape(x.shape)[0, 0, 0].clone())
        return torch.compile(convert(model, max_bytes=budget), backend="aot_eager")

    with pytest.raises(slimskip.BudgetError) as refusal:
        under(1)(x)
    lean = under(budget := refusal.value.least_bytes)
    assert slimskip.profile(lambda: lean(x).backward(), warmup=0).peak_bytes <= budget


def regroup(y):
    return torch.cat([torch.cat(y.chunk(4, 2)[::-1], 2)[:, 0], y[:, 0]])


SLICED = {
    "and added to": lambda y: y[:, 0] + 1,
    "and cloned": lambda y: y[:, 0].clone(),
    "after a permutation": lambda y: y.view(8, 64, 4, -1).permute(2, 0, 1, 3)[1].relu().sum(),
    "by a split": lambda y: y.split([1, 63], 1)[0].sum(),
    "twice, and joined": lambda y: torch.cat([y[:, :32], y[:, 32:]], 1).sum(),
    "beside another reader": regroup,
}


@pytest.mark.parametrize("name", SLICED)
def test_the_whole_gradient_of_a_sliced_tensor(name):
    model = nn.Sequential(nn.Linear(128, 128), Apply(SLICED[name]))
    assert_least_budget_holds(model, torch.randn(8, 64, 128))


class TransposedSum(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return ((y @ self.weight.T + x @ self.weight).mT + y)[0, 0, 0].clone()


def test_the_copy_of_a_shared_gradient_that_is_transposed():
    assert_least_budget_holds(TransposedSum(64, 64), torch.randn(32, 64, 64, requires_grad=True))


def multiply_in_place(y):
    """Autograd saves `y` before it clones the other factor, and then saves the clone."""
    row = y.clone().mul_(y)[:, :1].expand_as(y).clone()
    return row.diagonal(0, 1, 2)[..., None] * y + row


def branch_off(y):
    """What the last product saves is made without the softmax."""
    scores, weight = y.softmax(-1), torch.eye(64, requires_grad=True)
    return torch.cat([(scores @ weight + y @ weight)[:, 0], scores[:, 0]])


@pytest.mark.parametrize("tail", [multiply_in_place, branch_off])
def test_a_wide_tensor_is_made_again_only_where_the_plan_has_room_for_it(tail):
    narrow = Apply(lambda wide: wide.unflatten(2, (4, 64)).sum(2))
    layers = Apply(torch.neg), nn.Linear(64, 256), narrow, Apply(tail), Apply(torch.sum)
    assert_least_budget_holds(nn.Sequential(nn.Linear(64, 64), *layers), torch.randn(32, 64, 64))
