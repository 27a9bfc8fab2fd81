"""Steps whose ops or sizes depend on data: plans carry over, and budgets still hold."""

import contextlib
import gc
import random

import pytest
import torch
from torch import nn

import slimskip
from slimskip import BudgetError, convert
from slimskip.backends.algorithms.planning import planner
from slimskip.backends.torch import memory
from tests.support.comparing import assert_same

WIDTH, ROWS, DEPTH = 16, 1024, 12
ACTIVATION = WIDTH * ROWS * 4


def block():
    return nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))


class LayerDrop(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(block() for _ in range(DEPTH))

    def forward(self, x, chance=0.15):
        for each in self.blocks:
            x = x if random.random() < chance else x + each(x)
        return x


class Experts(nn.Module):
    """Each layer routes its rows unevenly, and leaves some experts idle."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.ModuleList(block() for _ in range(5)) for _ in range(5))

    def forward(self, x):
        for experts in self.layers:
            busy = sorted(random.sample(range(5), random.randint(3, 5)))
            edges = [(at + random.uniform(-0.3, 0.3)) / len(busy) for at in range(1, len(busy))]
            parts = x.tensor_split([int(edge * len(x)) for edge in edges])
            x = x + torch.cat([experts[at](part) for at, part in zip(busy, parts, strict=True)])
        return x


class Lengths(LayerDrop):
    def forward(self, x):
        return super().forward(x[: random.randint(ROWS // 3, ROWS)], chance=0)


MODELS = [LayerDrop, Experts, Lengths]


def built(kind):
    torch.manual_seed(0)
    return kind(), torch.randn(ROWS, WIDTH)


def gradients(model, x, seed):
    random.seed(seed)
    return torch.autograd.grad(model(x).sum(), list(model.parameters()), allow_unused=True)


def repeated_products(model, x, seed):
    random.seed(seed)
    loss = model(x).sum()
    with torch.profiler.profile() as profiler:
        loss.backward()
    return sum(event.name == "aten::addmm" for event in profiler.events())


def peak(model, x, seed):
    return slimskip.profile(lambda: gradients(model, x, seed)).peak_bytes


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("share", [None, 0.5])
def test_after_warm_up_at_most_one_step_in_ten_is_planned(kind, share, monkeypatch):
    model, x = built(kind)
    plain = max(peak(model, x, seed) for seed in range(3))
    lean, planned, make_plan = (
        convert(model, max_bytes=share and share * plain),
        [],
        planner.make_plan,
    )
    monkeypatch.setattr(
        planner, "make_plan", lambda *a, **k: planned.append(1) or make_plan(*a, **k)
    )
    for seed in range(30):
        if seed == 10:
            planned.clear()
        if seed % 3:
            assert_same(gradients(lean, x, seed), gradients(model, x, seed), None)
        else:
            assert peak(lean, x, seed) <= (share or 0.4) * plain
    assert len(planned) <= 2


@pytest.mark.parametrize("kind", MODELS)
def test_a_step_of_a_new_kind_takes_no_further_forward_pass(kind):
    model, x = built(kind)

    lean = convert(model, "fast")
    first, *later = (repeated_products(lean, x, seed) for seed in range(4))
    assert max(later) < 0.3 * first


@pytest.mark.filterwarnings("ignore:Recomputing saves less")
def test_a_step_may_stray_from_a_long_plan_to_one_that_has_already_ended():
    x = torch.linspace(-1, 1, 64, requires_grad=True)

    def gradient(surround, turns, copies, function):
        with surround:
            y = x
            for _ in range(turns):
                y = y.sin()
            y = function(y.expand(copies, -1)).tanh()
        return torch.autograd.grad(y.sum(), x)

    for step in (0, 1024, torch.cos), (12, 1, torch.cos), (12, 2048, torch.exp):
        lean = gradient(slimskip.recompute(max_bytes="1GiB"), *step)
        assert_same(lean, gradient(contextlib.nullcontext(), *step), None)


class Hoarding(LayerDrop):
    def forward(self, x, hoards=False, returns=False):
        hidden = []
        for each in self.blocks:
            x = x + each(x)
            hidden += [x + 1, x + 2, x + 3] * hoards
        return x, hidden if returns else None


@pytest.mark.parametrize("returns", [False, True])
@pytest.mark.parametrize("activations", [30, 60, 110])
def test_a_later_step_that_holds_more_fits_its_budget_or_raises(activations, returns):
    (model, x), budget = built(Hoarding), activations * ACTIVATION
    lean = convert(model, max_bytes=budget)

    def used(call, hoards):
        def step():
            result = call(x, hoards, returns)
            torch.autograd.grad(result[0].sum(), list(model.parameters()))

        try:
            return slimskip.profile(step).peak_bytes
        except BudgetError:
            return None

    assert used(lean, False) <= budget and used(lean, False) <= budget
    later, as_a_first_step = used(lean, True), used(convert(model, max_bytes=budget), True)
    assert later is None if activations == 30 else later is not None or as_a_first_step is None
    assert (later or 0) <= budget


@pytest.mark.filterwarnings("ignore:Recomputing saves less")
def test_the_collector_rests_only_for_a_model_that_makes_no_cycles():
    class Cyclic(LayerDrop):
        has_cycles = False

        def forward(self, x):
            for each in [*self.blocks] * 3:
                x = x + each(x)
                cycle = [x]
                cycle.append(cycle if self.has_cycles else None)
            seen.append(gc.get_threshold())
            return x

    (model, x), seen, usual = built(Cyclic), [], gc.get_threshold()
    lean = convert(model)
    for step in range(7):
        lean.has_cycles = step >= 4
        lean(x[:256]).sum().backward()
        assert gc.get_threshold() == usual
    assert seen[3] != usual and seen[0] == seen[5] == seen[6] == usual


@pytest.mark.parametrize("kind", MODELS)
def test_where_all_fits_no_later_step_recomputes(kind):
    model, x = built(kind)
    lean = convert(model, max_bytes="1GB")
    gradients(lean, x, 1)
    for seed in range(2, 6):
        assert_same(gradients(lean, x, seed), gradients(model, x, seed), None)
        assert slimskip.conversion.report(lean).plan.recomputed == 0
    assert peak(lean, x, 7) <= 1.1 * peak(model, x, 7)


@pytest.mark.parametrize(("free", "repeats"), [(1 << 34, False), (72 << 20, True)])
def test_with_ample_memory_even_the_first_step_repeats_nothing(free, repeats, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda _: free)
    model, x = built(Lengths)
    lean = convert(model, max_bytes="auto")
    assert bool(repeated_products(lean, x, 0)) == repeats
    assert_same(gradients(lean, x, 1), gradients(model, x, 1), None)


@pytest.mark.parametrize(
    "cut",
    [lambda x: x[..., 0] + x[..., 1], lambda x: x.unbind(-1)[3], lambda x: x[..., :2].sum(-1)],
)
def test_the_least_budget_holds_for_a_slice_of_an_expanded_view(cut):
    class Expanding(LayerDrop):
        def forward(self, x):
            return cut(super().forward(x, chance=0)[..., None].expand(-1, -1, 64)).sin()

    model, x = built(Expanding)
    with pytest.raises(BudgetError) as refusal:
        convert(model, max_bytes=1)(x)
    lean = convert(model, max_bytes=refusal.value.least_bytes)
    assert max(peak(lean, x, 0) for _ in range(3)) <= refusal.value.least_bytes


def test_a_later_step_that_returns_more_logged_tensors_is_refused():
    class Logging(LayerDrop):
        def forward(self, x, logs):
            x = super().forward(x, chance=0)
            with torch.no_grad():
                return x, [each for n in range(8) for each in [x + n] * logs]

    model, x = built(Logging)
    with pytest.raises(BudgetError) as refusal:
        convert(model, max_bytes=1)(x, False)
    lean = convert(model, max_bytes=refusal.value.least_bytes)
    lean(x, False)[0].sum().backward()
    with pytest.raises(BudgetError):
        lean(x, True)
