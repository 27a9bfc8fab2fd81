"""`nn.LSTM`, `nn.GRU` and `nn.RNN` in segments, against the same modules unconverted."""

import copy
import io
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

import slimskip
from slimskip.conversion import report
from slimskip.conversion.policy import why_not_in_segments
from tests.support.comparing import assert_same

pytestmark = pytest.mark.filterwarnings(
    "ignore:Recomputing saves less", "ignore:LSTM with projections", "ignore:The tensor attributes"
)


def step(model, *args):
    """The results, the gradients of the weights and the inputs, and the generator's state."""
    torch.manual_seed(1)
    leaves = torch.utils._pytree.tree_leaves
    results = [x for x in leaves(model(*args)) if x is not None and x.is_floating_point()]
    sources = [*model.parameters(), *filter(torch.is_tensor, leaves(args))]
    sources = [x for x in sources if x.requires_grad]
    gradients = torch.autograd.grad(sum(x.sin().sum() for x in results), sources)
    strides = torch.tensor([x.is_contiguous() for x in results])
    return [*results, *gradients, strides, torch.rand(1)]


def paths(model):
    return [each.path for each in report(model).findings if each.kind == "recurrent layer"]


def random_case(seed):
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    kind, depth = pick([nn.LSTM, nn.LSTM, nn.GRU, nn.RNN]), pick([1, 2, 3])
    options = {name: pick([False, True]) for name in ("bias", "batch_first", "bidirectional")}
    options["dropout"] = pick([0, 0.4]) * (depth > 1)
    if kind is not nn.GRU:
        name, values = ("proj_size", [0, 2]) if kind is nn.LSTM else ("nonlinearity", ["relu"])
        options[name] = pick(values)
    module = kind(3, 4, depth, **options).double().train(pick([True, True, False]))
    next(module.parameters()).requires_grad_(pick([True, False]))
    steps, form = pick([8, 9, 11, 17]), pick(["batch", "packed", "unbatched"])
    steps *= 2 if form == "unbatched" else 1
    batch = () if form == "unbatched" else (4,)
    shape = (*batch, steps) if module.batch_first else (steps, *batch)
    x = torch.randn(*shape, 3, dtype=torch.float64, requires_grad=pick([True, False]))
    if form == "packed":
        lengths = [pick(range(1, steps)), steps, pick(range(1, steps + 1)), 1]
        x = rnn.pack_padded_sequence(x, lengths, module.batch_first, enforce_sorted=False)
    widths = [module.proj_size or 4, 4] if kind is nn.LSTM else [4]
    count = depth * (1 + module.bidirectional)
    state = tuple(torch.randn(count, *batch, each).double().requires_grad_() for each in widths)
    return module, x, pick([None, state if kind is nn.LSTM else state[0]])


@pytest.mark.parametrize("seed", range(16))
def test_any_options_give_plain_code_s_numbers(seed):
    plain, *args = random_case(seed)
    lean, expected = slimskip.convert(plain), step(plain, *args)
    for _ in range(2):
        assert_same(step(lean, *args), expected, 1e-10)
    assert paths(lean) == ["segmented"]


class Tagger(nn.Module):
    def __init__(self, kind=nn.LSTM, width=4, **options):
        super().__init__()
        self.first, self.rnn = nn.Linear(3, width), kind(width, width, 2, **options)
        self.last = nn.Linear(width * (1 + self.rnn.bidirectional), 1)

    def forward(self, x):
        return self.last(self.rnn(self.first(x).tanh())[0])


def sequences(steps=12, batch=2):
    torch.manual_seed(0)
    return torch.randn(steps, batch, 3, dtype=torch.float64, requires_grad=True)


def peak_of(model, x):
    model.zero_grad()
    return slimskip.profile(lambda: model(x).sum().backward()).peak_bytes


@pytest.mark.parametrize(
    ("kind", "options"),
    [(nn.LSTM, {"bidirectional": True, "dropout": 0.1}), (nn.GRU, {})],
)
@pytest.mark.slow
def test_the_peak_falls_and_keeps_to_the_least_budget(kind, options):
    model, x = Tagger(kind, 32, **options), torch.randn(25, 256, 3)
    assert peak_of(slimskip.convert(model), x) < peak_of(model, x) / 2
    with pytest.raises(slimskip.BudgetError) as caught:
        slimskip.convert(model, max_bytes=1)(x)
    lean = slimskip.convert(model, max_bytes=(least := caught.value.least_bytes))
    assert least / 2 < peak_of(lean, x) <= least
    assert report(lean).plan.plain_peak_bytes > 1.5 * least


@pytest.mark.parametrize(
    ("options", "steps", "reason"),
    [
        ({"bitwise": True}, 12, "bitwise"),
        ({"mode": "fast"}, 12, "fast"),
        ({}, 7, "fewer than 8"),
        ({}, 8, "beside its weights"),
    ],
)
def test_a_layer_that_is_not_segmented_gives_the_same_bits_and_a_reason(options, steps, reason):
    model, x = Tagger(width=8, dropout=0.2), sequences(steps).float()
    lean = slimskip.convert(model, **options)
    assert_same(step(lean, x), step(model, x), None)
    assert paths(lean) == ["planned"] and reason in report(lean).findings[0].reason


def test_only_a_budget_takes_a_layer_from_cudnn():
    goals = [slimskip.conversion.goals.check_goal("lean", size) for size in (None, "1GiB")]
    reasons = [why_not_in_segments(goal, 100, has_cudnn=True) for goal in goals]
    assert "only a budget" in reasons[0] and reasons[1] is None


class Counting(nn.LSTM):
    calls = 0

    def forward(self, x):
        self.calls += 1
        y, state = super().forward(x * torch.rand_like(x))
        return y.relu_(), state


def test_a_subclass_s_forward_and_all_hooks_run_once():
    model, x, seen = Tagger(Counting).double(), sequences(), []
    model.rnn.register_forward_hook(lambda module, args, result: (2 * result[0], result[1]))
    model.rnn.weight_hh_l0.register_hook(lambda each: seen.append(each) or 3 * each)
    lean = slimskip.convert(model)
    assert_same(step(lean, x), step(model, x))
    assert (lean.rnn.calls, len(seen), paths(lean)) == (1, 2, ["segmented"])


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weights_that_are_computed_get_their_gradients(wrap):
    model, x = Tagger().double(), sequences()
    wrap(model.rnn, "weight_hh_l0")
    lean = slimskip.convert(model)
    for _ in range(2):
        assert_same(step(lean, x), step(model, x))


def test_the_input_may_be_added_to_in_place():
    class Residual(Tagger):
        def forward(self, x):
            x = self.first(x)
            x += self.rnn(x)[0]
            return self.last(x)

    model, x = Residual(batch_first=True).double(), sequences(4, 12)
    assert_same(step(lean := slimskip.convert(model), x), step(model, x))
    assert paths(lean) == ["segmented"]


def test_second_derivatives_and_torch_func():
    model, x = Tagger(nn.GRU).double(), sequences()

    def penalty(model):
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(model.parameters()))

    lean = slimskip.convert(model)
    assert_same(penalty(lean), penalty(model))
    with pytest.warns(slimskip.SlimskipWarning, match="torch.func"):
        found = torch.func.grad(lambda x: lean(x).sum())(x.detach())
    assert_same(found, torch.autograd.grad(model(x).sum(), x)[0])


@pytest.mark.parametrize("kind", [nn.GRU, nn.RNN])
def test_backward_runs_under_the_autocast_of_forward(kind):
    model, x = Tagger(kind), sequences().float()

    def mixed(model):
        with torch.autocast("cpu"):
            y = model(x) + model.rnn.weight_hh_l0.matmul(torch.ones(4)).sum()
        return y, torch.autograd.grad(y.float().mean(), list(model.parameters()))

    assert_same(mixed(slimskip.convert(model)), mixed(model), 2e-2)


@pytest.mark.parametrize("changed", ["weight", "input"])
def test_an_unseen_write_before_backward_raises(changed):
    lean, x = slimskip.convert(nn.GRU(3, 4).double()), sequences()
    loss = lean(x)[1].sum()
    (lean.weight_hh_l0 if changed == "weight" else x).data.mul_(2)
    with pytest.raises(RuntimeError, match="has been modified"):
        loss.backward()


def test_a_converted_model_is_copied_saved_and_exported():
    model, x, file = Tagger().double(), sequences(), io.BytesIO()
    lean = slimskip.convert(model)
    torch.save(lean, file)
    file.seek(0)
    for other in (torch.load(file, weights_only=False), copy.deepcopy(lean)):
        assert_same(step(other, x), step(model, x))
        assert paths(other) == ["segmented"]
    assert_same(torch.export.export(lean, (x.detach(),)).module()(x), model(x))
