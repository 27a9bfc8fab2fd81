"""Training in slabs gives plain code's numbers under budgets that recomputing cannot meet."""

import collections
import contextlib
import copy
import io
import itertools
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from monai.networks import nets
from torch import nn
from torch.utils.checkpoint import checkpoint

import slimskip
from slimskip.backends.algorithms.planning.planner import Planner
from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.conversion import report
from slimskip.conversion.scope import Scope
from slimskip.conversion.torch.slabs.forward_pass import ForwardPass
from slimskip.conversion.torch.slabs.training import schedule_for
from slimskip.layers.torch import DenseBlock, SkipConcat, SkipSum, Transition
from tests.support.comparing import assert_same
from tests.support.on_torch.budgets import least_budget
from tests.support.on_torch.random_networks import random_case
from tests.support.on_torch.skip_models import Apply
from tests.support.on_torch.slab_tools import in_slabs, on_fakes


def step(model, x, call=None):
    """Everything that a step gives or changes."""
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    y = (call or model)(x)
    (y * torch.randn(y.shape, dtype=y.dtype)).mean().backward()
    gradients = [each.grad for each in (x, *model.parameters())]
    model.zero_grad()
    return y.detach(), gradients, copy.deepcopy(model.state_dict()), torch.get_rng_state()


def peak_of(model, x, autocast=False):
    call = torch.autocast("cpu", enabled=autocast)(model)
    peak = slimskip.profile(lambda: call(x).mean().backward()).peak_bytes
    model.zero_grad()
    return peak


def plain_peak(model, x):
    """By the planner, since in float64 the measured one is mostly a convolution's scratch."""
    lean = slimskip.convert(copy.deepcopy(model), max_bytes="1TiB")
    lean(x)
    return report(lean).plan.plain_peak_bytes


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=60)
@given(st.integers(0, 2**31), st.sampled_from([1.0, 3.0]))
def test_random_networks(seed, most_cost):
    """They are too small for a budget to cut, so their slabs are chosen here."""
    model, x, _, sizes = random_case(seed, is_global=True)
    model = nn.Sequential(model, nn.Dropout(0.3), nn.PReLU().double())
    twin, axes = copy.deepcopy(model), range(2, x.ndim)
    shares = {axis: size / x.shape[axis] for axis, size in zip(axes, sizes, strict=True)}

    expected = None
    with contextlib.suppress(RuntimeError):  # a sum in place may overwrite what backward needs
        expected = step(twin, x)
    assume(expected is not None)
    assert_same(step(model, x, lambda x: in_slabs(model, x, shares, most_cost)), expected)


def u_net(**options):
    torch.manual_seed(0)
    return nets.BasicUNet(2, features=(16, 16, 16, 16, 16, 16), **options)


IMAGES = torch.randn(2, 1, 161, 163, generator=torch.Generator().manual_seed(0))
MODELS = {
    "3-D": (lambda: nets.BasicUNet(features=(8, 8, 8, 8, 8, 8)), (1, 1, 49, 34, 35)),
    "batch norm and dropout": (lambda: u_net(norm="batch", dropout=0.2), IMAGES.shape),
    "strided": (
        lambda: nets.DynUNet(2, 1, 2, [3] * 3, [1, 2, 2], [2, 2], [16] * 3),
        (2, 1, 160, 164),
    ),
    "residual": (
        lambda: nets.SegResNet(2, 16, 1, 2, 0.2, blocks_down=[1] * 2, blocks_up=[1]),
        IMAGES[..., 1:, 3:].shape,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_u_nets_match_plain_code_in_a_quarter_of_its_memory(name):
    torch.manual_seed(0)
    build, shape = MODELS[name]
    model, x = build().double(), torch.randn(shape).double()
    budget = plain_peak(model, x) // 4
    lean = slimskip.convert(copy.deepcopy(model), max_bytes=budget)
    for _ in range(2):
        assert_same(step(lean, x), step(model, x))
    assert "rounded in another order" in str(report(lean).plan)
    assert peak_of(lean, x) <= budget


@pytest.mark.parametrize(("norm", "factor"), [("batch", 1), ("instance", 2.5)])
def test_a_budget_holds_from_the_first_step_in_float32(norm, factor):
    model = u_net(norm=norm)
    budget = int(factor * least_budget(model, IMAGES))
    lean, exact = slimskip.convert(copy.deepcopy(model), max_bytes=budget), model.double()
    assert 0.6 * budget < peak_of(lean, IMAGES) <= budget
    assert "up to layer 'upcat_1.convs." in str(report(lean).plan)
    lean(IMAGES).square().mean().backward()
    exact(IMAGES.double()).square().mean().backward()
    for found, expected in zip(lean.parameters(), exact.parameters(), strict=True):
        assert (found.grad - expected.grad).norm() <= 0.01 * expected.grad.norm() + 1e-6


WIDENINGS = {
    "a cast": lambda x: x.double().tanh().float(),
    "a broadcast": lambda x: (x[:, :, None] * x[:, None, :4]).sum(2),
    "padding": lambda x: nn.functional.pad(x, (96,) * 4).tanh()[..., 96:-96, 96:-96],
}


@pytest.mark.parametrize("name", WIDENINGS)
def test_the_first_try_stops_before_any_op_that_would_break_the_budget(name):
    x = torch.randn(1, 8, 192, 192)
    planner = Planner(Goal(max_bytes=int(2.5 * x.nbytes)))
    model, found = nn.Sequential(nn.Tanh(), Apply(WIDENINGS[name])), []

    def first_try():
        found.extend(ForwardPass(planner, model, ((x.requires_grad_(),), {})).run(model))

    assert x.nbytes <= slimskip.profile(first_try).peak_bytes < 1.1 * x.nbytes
    assert not found


def test_foreseeing_an_op_neither_draws_nor_writes():
    def noisy(x):
        own = torch.Generator().manual_seed(0)
        noise = torch.randn(x.shape) + torch.rand(x.shape, generator=own) + torch.rand_like(x)
        return (x * 2).add_(noise).mul_(torch.randperm(4)[x[0, 0].argsort()]).tanh()

    model, x = Apply(noisy), torch.randn(2, 3, 4)
    planner = Planner(Goal(max_bytes=2**20))
    found = step(model, x, lambda x: ForwardPass(planner, model, ((x,), {})).run(model)[0])
    assert_same(found, step(model, x), None)


def test_off_the_cpu_slabs_are_priced_as_launches_and_meet_the_same_budget():
    plans = {}
    for device in ("cpu", "meta"):
        model, x = u_net().to(device), IMAGES.to(device)
        scope = Scope(Goal(max_bytes=16 * 2**20), "the model")
        plans[device] = schedule_for(scope, on_fakes(model, x)[1], Summary(0, 0, 0, ()))
    assert max(plan.peak for plan in plans.values()) <= 16 * 2**20
    assert plans["meta"].cost > 1.5 * plans["cpu"].cost


@pytest.fixture(scope="module")
def budget():
    return plain_peak(u_net().double(), IMAGES.double()) // 4


def test_a_budget_that_recomputing_meets_keeps_plain_codes_bits():
    model = u_net(norm="batch", dropout=0.1)
    lean = slimskip.convert(copy.deepcopy(model), max_bytes=int(0.8 * peak_of(u_net(), IMAGES)))
    assert_same(step(lean, IMAGES), step(model, IMAGES), None)
    assert not report(lean).plan.slabs


def test_a_frozen_encoder_two_passes_and_a_retained_graph(budget):
    model, x = u_net().double(), IMAGES.double()
    model.conv_0.requires_grad_(False)
    twins = slimskip.convert(copy.deepcopy(model), max_bytes=budget), model
    for each in twins:
        loss = each(x).square().mean() + each(x.flip(2)).mean()
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
    assert report(twins[0]).plan.slabs
    assert_same(*([weight.grad for weight in each.parameters()] for each in twins))


def test_what_would_give_a_wrong_gradient_raises(budget):
    lean, x = slimskip.convert(u_net().double(), max_bytes=budget), IMAGES.double()
    with pytest.raises(RuntimeError, match="slabs"):
        torch.autograd.grad(lean(x).sum(), list(lean.parameters()), create_graph=True)
    loss = lean(x).sum()
    with torch.no_grad():
        lean.final_conv.weight.add_(1)
    with pytest.raises(RuntimeError, match=r"inplace.*final_conv\.weight"):
        loss.backward()


def test_autocast():
    model = u_net()
    with torch.autocast("cpu"):
        lean = slimskip.convert(model, max_bytes=plain_peak(model, IMAGES) // 4)
    found, rough = (step(x, IMAGES, torch.autocast("cpu")(x)) for x in (lean, model))
    assert report(lean).plan.slabs and found[0].dtype == torch.bfloat16
    exact = copy.deepcopy(model).double()
    exact = step(exact, IMAGES, lambda x: exact(x.double()).bfloat16())[1]
    errors = [
        sum((a - b).square().sum() for a, b in zip(each[1], exact, strict=True))
        for each in (found, rough)
    ]
    assert errors[0] < 2 * errors[1]


def test_the_least_budget_under_autocast_counts_the_casts_of_the_weights():
    """The first try is undone, and must not leave them in autocast's cache."""
    model = nn.Sequential(*(nn.Conv2d(128, 128, 3, padding=1) for _ in range(8)))
    x = torch.randn(1, 128, 16, 16)
    with torch.autocast("cpu"), pytest.raises(slimskip.BudgetError) as refusal:
        slimskip.convert(model, max_bytes="2MiB")(x)
    lean = slimskip.convert(model, max_bytes=refusal.value.least_bytes)
    assert peak_of(lean, x, autocast=True) <= refusal.value.least_bytes


def test_a_budget_covers_the_moments_of_half_precision_slabs():
    def unit(channels):
        return nn.Sequential(
            nn.Conv3d(channels, 16, 3, padding=1), nn.InstanceNorm3d(16), nn.ReLU()
        )

    model, x = nn.Sequential(unit(1), unit(16), nn.Conv3d(16, 2, 1)), torch.randn(1, 1, 96, 48, 48)
    lean = slimskip.convert(model, max_bytes="20MiB")
    assert peak_of(lean, x, autocast=True) <= 20 * 2**20
    assert report(lean).plan.slabs


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def forked(x):
    with torch.random.fork_rng():
        return x + torch.rand(1)


def hooked():
    layer = nn.Identity()
    layer.register_full_backward_hook(lambda *_: None)
    return layer


KEPT = []
OBSTACLES = {
    "hook": (hooked, "`1` has a hook"),
    "seed": (lambda: Apply(lambda x: (torch.manual_seed(5), x)[1]), "seeds a generator"),
    "fork": (lambda: Apply(forked), "seeds a generator"),
    "numpy": (lambda: Apply(lambda x: x + x.detach().numpy().sum()), "memory to NumPy"),
    "vmap": (lambda: Apply(torch.vmap(torch.sin)), "torch.func"),
    "checkpoint": (lambda: Apply(lambda x: checkpoint(torch.sin, x, use_reentrant=False)), "point"),
    "branch": (lambda: Apply(lambda x: x if x.sum() > 0 else -x), "layer '1'.*without data"),
    "function": (lambda: Apply(Reversed.apply), "custom autograd function"),
    "tensor hook": (lambda: Apply(lambda x: (x.register_hook(abs), x)[1]), "register_hook"),
    "graph": (lambda: Apply(lambda x: x if x.grad_fn else -x), "looks at autograd's graph"),
    "log": (lambda: Apply(lambda x: (KEPT.append(x.mean()), x)[1]), "keeps a tensor"),
}


@pytest.mark.parametrize("name", OBSTACLES)
def test_what_a_trace_would_lose_keeps_to_recomputing_and_is_named(name, budget):
    build, reason = OBSTACLES[name]
    model, x = nn.Sequential(u_net(), build()).double(), IMAGES.double()
    with pytest.raises(slimskip.BudgetError, match=f"cannot run in slabs, because.*{reason}"):
        slimskip.convert(model, max_bytes=budget)(x)
    model = nn.Sequential(u_net(), build()).double()
    lean, x = slimskip.convert(copy.deepcopy(model), max_bytes="1GiB"), x[..., :32, :32]
    KEPT.clear()
    assert_same(step(lean, x), step(model, x), None)
    assert len(KEPT) == 2 * (name == "log")


class Stateful(nn.Module):
    """A chain of convolutions, after `prepare(self, given)` has made its input."""

    def __init__(self, prepare):
        super().__init__()
        torch.manual_seed(0)
        units = ((nn.InstanceNorm2d(16), nn.Tanh(), nn.Conv2d(16, 16, 3)) for _ in range(3))
        self.chain = nn.Sequential(nn.Conv2d(1, 16, 3), *sum(units, ()), nn.Conv2d(16, 1, 1))
        self.norm, self.prepare = nn.BatchNorm2d(1, momentum=None), prepare
        self.register_buffer("count", torch.ones(1))
        self.schedule, self.array = SimpleNamespace(power=1), np.ones(1)
        self.nested, self.queue = {"powers": [1, 2, 3]}, collections.deque([1, 2, 3])
        self.counter, self.log = itertools.count(1), io.StringIO()
        self.generator = torch.Generator().manual_seed(2)
        self.double()

    def forward(self, given):
        return self.chain(self.prepare(self, given))


def assigning(m, x):
    m.count.data = m.count + 1
    return x.abs() ** m.count


def scheduling(m, x):
    m.schedule.power += 1
    return x**m.schedule.power


def through_a_view(m, x):
    view = m.count[0]
    m.count += 1
    return x.abs() ** view


def renorming(m, x):
    weight = m.chain[0].weight
    weight.data = torch.renorm(weight.data, 2, 0, 0.1)
    return x


def refilling(m, x):
    power = torch.tensor(m.array)
    m.array += 1
    return x.abs() ** power


def sharing_an_array(m, x):
    y = x.abs() ** torch.from_numpy(m.array)
    m.array += 1
    return y


def drawing(m, x):
    return x + torch.randn(x.shape, generator=m.generator) * torch.rand(1)


SQUARE = IMAGES[:1, :, :128, :128].double()
CHANGES = {
    "item": lambda m, x: x ** int(m.count.add_(1)),
    "tolist": lambda m, x: x ** m.count.add_(1).tolist()[0],
    "cumulative average": lambda m, x: m.norm(x),
    "assignment": assigning,
    "object": scheduling,
    "nested": lambda m, x: x ** m.nested["powers"].pop(),
    "deque": lambda m, x: x ** m.queue.pop(),
    "array": lambda m, x: x ** np.add(m.array, 1, out=m.array)[0],
    "a tensor in a slice": lambda m, x: x[:, : torch.tensor(1)],
    "iterator": lambda m, x: x ** next(m.counter),
    "a library's object": lambda m, x: x ** len(m.log.getvalue() + "." * m.log.write(".")),
    "the device's generator and a private one": drawing,
}


@pytest.mark.parametrize("name", CHANGES)
def test_state_moves_once_a_step_and_is_read_as_it_then_is(name):
    """It moves in the first step's real part, which is taken back."""
    model, twin = Stateful(CHANGES[name]), Stateful(CHANGES[name])
    lean = slimskip.convert(twin, max_bytes="12MiB")
    for _ in range(2):
        assert_same(step(lean, SQUARE), step(model, SQUARE))
    assert report(lean).plan.slabs


STEPS, SETTINGS, GENERATOR = 0, {"power": 0}, np.random.default_rng(0)


class Clock:
    ticks = 0


def next_step():
    global STEPS
    STEPS += 1
    return STEPS


def reading_outside_state():
    """From the start, whatever has run before."""
    global STEPS, GENERATOR
    STEPS = SETTINGS["power"] = Clock.ticks = calls = 0
    GENERATOR = np.random.default_rng(0)

    def prepare(m, x):
        nonlocal calls
        calls, SETTINGS["power"], Clock.ticks = calls + 1, SETTINGS["power"] + 2, Clock.ticks + 3
        counts = next_step() + calls + SETTINGS["power"] + Clock.ticks
        return (x * (counts + GENERATOR.random())).sin()

    return Stateful(prepare)


def test_state_outside_the_model_moves_once_a_step():
    model = reading_outside_state()
    expected = [step(model, SQUARE) for _ in range(3)]
    lean = slimskip.convert(reading_outside_state(), max_bytes="12MiB")
    assert_same([step(lean, SQUARE) for _ in range(3)], expected)
    assert report(lean).plan.slabs


def test_python_runs_once_if_only_the_backward_pass_would_not_fit():
    def build():
        return Stateful(lambda m, x: m.norm(x) ** next(m.counter))

    with pytest.raises(slimskip.BudgetError, match="bitwise") as refusal:
        slimskip.convert(build().float(), max_bytes=1, bitwise=True)(SQUARE.float())
    model, x = build().float(), SQUARE.float()
    lean = slimskip.convert(build().float(), max_bytes=int(0.85 * refusal.value.least_bytes))
    assert_same(step(lean, x)[::2], step(model, x)[::2], 1e-4)
    assert report(lean).plan.slabs and next(lean.counter) == 2


LATE_OBSTACLES = {
    "branch": lambda m, x: x if x.sum() > 0 else -x,
    "function": lambda m, x: Reversed.apply(x),
    "cache": lambda m, x: vars(m).setdefault("cache", torch.ones(1).double() * 2) * x,
}


@pytest.mark.parametrize("name", LATE_OBSTACLES)
def test_a_step_that_meets_an_obstacle_on_fake_tensors_names_the_least_budget(name):
    def build():
        return nn.Sequential(Stateful(CHANGES["cumulative average"]), Stateful(late))

    def late(m, x):
        return LATE_OBSTACLES[name](m, x * next(m.counter))

    errors, model = [], build()
    for each, bitwise in ((model, False), (build(), True)):
        lean = slimskip.convert(each, max_bytes="12MiB", bitwise=bitwise)
        with pytest.raises(slimskip.BudgetError) as error:
            lean(SQUARE)
        errors.append(error.value.least_bytes)
        assert next(lean[1].counter) == 2 and lean[0].norm.num_batches_tracked == 1
        assert type(vars(lean[1]).get("cache", SQUARE)) is torch.Tensor
    # A script has a function's ops but not its call, so their tensors count as kept.
    assert errors[1] <= errors[0] <= errors[1] * (1.01 if name == "function" else 1)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_least_budget_serves_a_model_that_slabs_refuse_and_whose_peak_is_in_forward(layout):
    def frozen(m, x):
        with torch.no_grad():
            x = m.chain(x)
        return Reversed.apply(x[..., :16, :16].clone())

    model, x = Stateful(frozen).float().to(memory_format=layout), SQUARE.float()
    lean = slimskip.convert(copy.deepcopy(model), max_bytes=least_budget(model, x))
    assert torch.equal(lean(x), model(x))


def test_a_later_step_that_slabs_cannot_run_raises_and_runs_its_python_once():
    lean = slimskip.convert(
        Stateful(lambda m, x: x if next(m.counter) == 1 or x.sum() > 0 else -x), max_bytes="12MiB"
    )
    lean(SQUARE)
    with pytest.raises(slimskip.BudgetError, match="without data"):
        lean(SQUARE)
    assert next(lean.counter) == 3


def test_a_later_step_that_needs_its_data_recomputes_if_that_fits():
    def cropping(m, x):
        x = m.norm(x) + torch.rand(1)
        return x if next(m.counter) != 2 else x[..., : 16 + int(x.sum() > 0), :16].clone()

    model, lean = Stateful(cropping), slimskip.convert(Stateful(cropping), max_bytes="12MiB")
    for number in range(3):
        assert_same(step(lean, SQUARE), step(model, SQUARE))
        assert bool(report(lean).plan.slabs) == (number != 1)


def branch(inputs, *more):
    return nn.Sequential(
        nn.BatchNorm2d(inputs), nn.Tanh(), nn.Conv2d(inputs, 4, 3, padding=1), *more
    )


LEAN_LAYERS = {
    "SkipConcat": lambda mode: SkipConcat([branch(4), branch(8, nn.Dropout(0.2))], mode=mode),
    "SkipSum": lambda mode: SkipSum([None, branch(4), SkipSum([branch(4)], mode=mode)], mode=mode),
    "DenseBlock": lambda mode: DenseBlock(4, 2, 4, bottleneck=1, mode=mode),
    "Transition": lambda mode: Transition(4, 4, mode=mode),
}


def around(layer, side):
    """A `Stateful` that runs `layer` first, on a part of the image, and adds its result's mean."""

    def prepare(m, x):
        return x * next(m.counter) + m.part(x[..., :side, :side]).square().mean()

    model = Stateful(prepare)
    model.part = nn.Sequential(nn.Conv2d(1, 4, 1), layer()).double()
    return model


@pytest.mark.parametrize("side", [16, 128])
@pytest.mark.parametrize("name", LEAN_LAYERS)
def test_lean_layers_run_in_slabs(name, side):
    """With the small side, the first try has passed the layer when it runs out of room."""
    model, twin = (around(partial(LEAN_LAYERS[name], mode), side) for mode in ("plain", "lean"))
    lean = slimskip.convert(twin, max_bytes="12MiB" if side == 16 else "7MiB")
    for _ in range(2):
        assert_same(step(lean, SQUARE), step(model, SQUARE))
    assert report(lean).plan.slabs and lean.part[1].mode == "lean"


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.generator = 0, torch.Generator().manual_seed(3)
        self.count = torch.zeros(1)

    def forward(self, x):
        self.calls += 1
        x = x * self.count.add_(1).clone()
        return x * (self.calls + next_step() + np.random.rand()) + torch.rand(
            1, generator=self.generator
        )


@pytest.mark.parametrize("side", [16, 128])
@pytest.mark.parametrize("mode", ["lean", "fast"])
def test_state_inside_a_lean_layer_moves_once_a_step(mode, side):
    def steps(mode, adapt):
        global STEPS
        STEPS = 0
        np.random.seed(0)
        model = around(lambda: SkipConcat([Restless(), branch(8)], mode=mode), side)
        return [step(each, SQUARE) for each in [adapt(model)] * 2], STEPS

    found = steps(mode, partial(slimskip.convert, max_bytes="9MiB"))
    assert_same(found, steps("plain", lambda model: model))


def swish(x, slope: float = 2.0):
    return x * (slope * x).sigmoid()


def compiled_in_place():
    (module := branch(4)).compile(backend="aot_eager")
    return module


OPAQUE_PARTS = {
    "compiled": compiled_in_place,
    "scripted function": lambda: Apply(torch.jit.script(swish)),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", OPAQUE_PARTS)
def test_compiled_and_scripted_parts_run_in_slabs(name):
    model, twin = (around(OPAQUE_PARTS[name], 16) for _ in range(2))
    lean = slimskip.convert(twin, max_bytes="12MiB")
    for _ in range(2):
        assert_same(step(lean, SQUARE), step(model, SQUARE))
    assert report(lean).plan.slabs


@pytest.mark.parametrize("name", LEAN_LAYERS)
def test_a_lean_layer_stays_lean_if_recomputing_fits(name):
    model, twin = (around(partial(LEAN_LAYERS[name], "lean"), 128).float() for _ in range(2))
    lean = slimskip.convert(twin, max_bytes="1GiB")
    assert_same(step(lean, SQUARE.float()), step(model, SQUARE.float()), None)


def test_fused_kernels_move_their_statistics_once_a_step():
    model, twin = (
        around(partial(DenseBlock, 4, 2, 8, mode=x), 64).float() for x in ("plain", "lean")
    )
    lean, x = slimskip.convert(twin, max_bytes="5MiB"), SQUARE.float()
    assert_same(step(lean, x)[2], step(model, x)[2], 1e-5)
    assert report(lean).plan.slabs


def test_a_lean_layer_may_be_the_whole_model():
    model = SkipSum([Stateful(lambda m, x: m.norm(x))], mode="plain").double()
    (twin := copy.deepcopy(model)).mode = "lean"
    lean = slimskip.convert(twin, max_bytes="12MiB")
    assert_same(step(lean, SQUARE), step(model, SQUARE))
    assert report(lean).plan.slabs


@pytest.mark.parametrize("name", ["seed", "branch", "function", "tensor hook", "log"])
def test_what_a_trace_would_lose_is_found_inside_a_lean_layer(name):
    model = around(lambda: SkipSum([OBSTACLES[name][0]()]), 16)
    with pytest.raises(slimskip.BudgetError, match="cannot run in slabs, because"):
        slimskip.convert(model, max_bytes="12MiB")(SQUARE)


LOST_CHANGES = {
    "copied array": (refilling, "changes an array"),
    "shared array": (sharing_an_array, "changes an array"),
    "view": (through_a_view, "changed through another one"),
    "from the image": (lambda m, x: x * float(m.count.add_(x.mean())), "has changed"),
    "weight": (renorming, "writes into an input, a weight"),
}


@pytest.mark.parametrize("name", LOST_CHANGES)
def test_a_change_that_slabs_would_miss_is_refused_and_made_only_once(name):
    prepare, reason = LOST_CHANGES[name]
    model, twin = Stateful(prepare), Stateful(prepare)
    lean = slimskip.convert(twin, max_bytes="12MiB")
    with pytest.raises(slimskip.BudgetError, match=f"cannot run in slabs, because.*{reason}"):
        lean(SQUARE)
    model(SQUARE)
    assert_same(lean.state_dict(), model.state_dict(), None)
    assert lean.array == model.array


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="caps the heap")
def test_the_example_trains_under_a_cap_that_plain_code_breaks(tmp_path):
    flags = ["--cap=190MiB", "--shape", "64", "48", "48", "--steps=1", f"--output={tmp_path}"]
    command = [sys.executable, "-m", "examples.unet_volumes", *flags]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "run in slabs" in done.stdout and "Plain code fails" in done.stdout
    assert (tmp_path / "memory.png").read_bytes().startswith(b"\x89PNG")
