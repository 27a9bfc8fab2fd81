"""A budget that plain code meets is accepted for a model that returns its logits with its loss."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import slimskip
from slimskip import BudgetError, convert
from slimskip.conversion import report
from tests.support.comparing import assert_same

ROWS, CLASSES = 4096, 128
LOSSES = {
    "cross-entropy": F.cross_entropy,
    "gather": lambda logits, y: -logits.log_softmax(1).gather(1, y[:, None]).mean(),
    "mixed rows": lambda logits, y: F.cross_entropy(logits - logits.mean(0), y),
    "pixels": lambda logits, y: F.cross_entropy(logits[..., None, None], y[:, None, None]),
}
X = torch.arange(ROWS) % CLASSES


class Classifier(nn.Module):
    def __init__(self, loss="cross-entropy", remembers=False):
        super().__init__()
        torch.manual_seed(0)
        self.loss, self.remembers = loss, remembers
        self.net = nn.Sequential(
            nn.Embedding(CLASSES, 8), nn.Tanh(), nn.Linear(8, CLASSES)
        ).double()

    def forward(self, x):
        logits = self.net(x)
        self.latest = logits.detach() if self.remembers else None
        return {"loss": LOSSES[self.loss](logits, x), "logits": logits}


def peak(model, holds):
    def step():
        result = model(X)
        if not holds:
            del result["logits"]
        result["loss"].backward()

    model.zero_grad()
    return slimskip.profile(step).peak_bytes


def budget_of(model, holds):
    return int(1.1 * peak(model, holds))


@pytest.mark.parametrize("holds", [False, True])
@pytest.mark.parametrize("loss", LOSSES)
def test_the_budget_is_accepted_and_holds_with_nothing_recomputed(loss, holds):
    plain = Classifier(loss)
    budget = budget_of(plain, holds)
    lean = convert(copy.deepcopy(plain), max_bytes=budget, bitwise=loss != "mixed rows")
    for _ in range(3):
        assert peak(lean, holds) <= budget
        assert_same([x.grad for x in lean.parameters()], [x.grad for x in plain.parameters()])
    assert report(lean).plan.recomputed == 0


@pytest.mark.parametrize("holder", ["the caller", "a detached view", "the model"])
def test_backward_raises_at_once_if_a_budget_needs_the_logits_gone(holder):
    budget = budget_of(Classifier(), holds=False)
    lean = convert(Classifier(remembers=holder == "the model"), max_bytes=budget, bitwise=True)
    result = lean(X)
    if holder != "the caller":
        result["logits"] = result["logits"].detach()[0] if holder == "a detached view" else None
    with pytest.raises(BudgetError, match="let go of the results") as refusal:
        result["loss"].backward()
    assert all(x.grad is None for x in lean.parameters())
    least = refusal.value.least_bytes
    assert peak(convert(Classifier(), max_bytes=least, bitwise=True), holds=True) <= least


def test_a_block_of_code_counts_the_logits_that_outlive_it():
    model = Classifier()
    with (
        pytest.raises(BudgetError),
        slimskip.recompute(max_bytes=budget_of(model, False), bitwise=True),
    ):
        result = model(X)
    del result
