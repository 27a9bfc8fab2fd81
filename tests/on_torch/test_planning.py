"""`convert`, `recompute` and `Recompute` on ordinary code: budgets, reports, warnings, copies."""

import copy
import functools
import inspect
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import slimskip
from slimskip import BudgetError, SlimskipWarning, convert
from slimskip.backends.algorithms.planning import planner
from slimskip.conversion import report
from slimskip.layers.torch import Recompute
from tests.support.comparing import assert_same

WIDTH, ROWS, DEPTH = 16, 2048, 12
ACTIVATION = WIDTH * ROWS * 4


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(
            *(
                nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU())
                for _ in range(DEPTH)
            )
        )

    def forward(self, x, *, skipped=None):
        for index, block in enumerate(self.blocks):
            x = x if index == skipped else x + block(x)
        return x

    def features(self, x):
        return self.blocks(x)


def batch(rows=ROWS):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(1))


def gradients(model, call=None, rows=ROWS):
    loss = (model if call is None else call)(batch(rows)).sum()
    return torch.autograd.grad(
        loss, [w for w in model.parameters() if w.requires_grad], None, allow_unused=True
    )


def peak(call, rows=ROWS, **options):
    x = batch(rows)
    return slimskip.profile(lambda: call(x).sum().backward(**options)).peak_bytes


def saves(call):
    return max(peak(call), peak(call)) < 0.42 * peak(Network())


@pytest.fixture
def plans(monkeypatch):
    made, make_plan = [], planner.make_plan
    monkeypatch.setattr(
        planner,
        "make_plan",
        lambda *given, **options: made.append(1) or make_plan(*given, **options),
    )
    return made


def test_the_modes_trade_memory_for_work_and_the_report_tells():
    plain, found = peak(Network()), {}
    for mode in ("fast", "lean"):
        lean = convert(Network(), mode)
        assert report(lean).plan is None
        found[mode] = peak(lean), report(lean).plan
        assert found[mode][0] == pytest.approx(found[mode][1].peak_bytes, rel=0.2)
        assert plain == pytest.approx(found[mode][1].plain_peak_bytes, rel=0.1)
    assert found["lean"][0] < found["fast"][0] < 0.9 * plain
    assert found["fast"][1].recomputed < 0.25 < found["lean"][1].recomputed < 1.3
    assert report(lean).findings == (("Network", "model", "planned", ""),)
    assert "The expected peak is" in str(report(lean))
    assert peak(convert(lean, "plain")) == plain


@pytest.mark.parametrize("options", [{}, {"retain_graph": True}])
def test_a_budget_holds_in_memory_on_every_step_as_sizes_change(options):
    lean = convert(Network(), max_bytes=16 * ACTIVATION)
    for rows in (ROWS // 4, ROWS, ROWS, ROWS // 2 + 9, ROWS + 500, ROWS):
        assert peak(lean, rows, **options) <= 16 * ACTIVATION


def test_a_wide_budget_recomputes_nothing():
    lean = convert(Network(), max_bytes="1 GB")
    assert_same(gradients(lean), gradients(Network()), None)
    assert report(lean).plan.recomputed == 0


def test_a_step_is_planned_once_also_between_other_steps(plans):
    lean, plain = convert(Network()), Network()
    for _ in range(3):
        for skipped, rows in ((None, ROWS), (3, ROWS), (None, ROWS - 7), (None, ROWS * 4)):
            found, expected = (
                gradients(each, functools.partial(each, skipped=skipped), rows)
                for each in (lean, plain)
            )
            assert_same(found, expected, None)
    assert len(plans) == 3


def test_a_planned_step_repeats_less_than_the_first():
    lean = convert(Network(), "fast")

    def products():
        with torch.profiler.profile() as profiler:
            gradients(lean)
        return sum(event.name == "aten::addmm" for event in profiler.events())

    first = products()
    assert products() <= first - DEPTH // 2


def test_a_frozen_base_is_not_recomputed_and_the_plan_follows_unfreezing():
    lean, plain = convert(Network(), max_bytes=16 * ACTIVATION), Network()
    for frozen in (True, False):
        for model in (lean, plain):
            model.blocks[:-1].requires_grad_(not frozen)
        assert_same(gradients(lean), gradients(plain), None)
        assert (report(lean).plan.recomputed == 0) == frozen


def test_recompute_covers_a_loop_and_its_loss():
    cell, head = nn.GRUCell(WIDTH, WIDTH), nn.Linear(WIDTH, 50)
    weights = [*cell.parameters(), *head.parameters()]

    def run(mode, inside=False):
        with slimskip.recompute(mode) as scope:
            state, loss, x = None, 0, batch(256)
            for step in range(30):
                state = cell(x, state)
                loss += nn.functional.cross_entropy(head(state), torch.full((256,), step))
            if inside:
                return torch.autograd.grad(loss, weights), scope
        return torch.autograd.grad(loss, weights), scope

    plain = slimskip.profile(lambda: run("plain")).peak_bytes
    for inside in (False, True):
        assert slimskip.profile(functools.partial(run, "lean", inside)).peak_bytes < plain / 4
        found, scope = run("lean", inside)
        assert_same(found, run("plain")[0], None)
        assert scope.plan.recomputed > 0


def test_recompute_wraps_a_block_and_changes_no_key():
    model = Network()
    wrapped = Recompute(model)
    assert isinstance(wrapped, Network) and type(model) is Network
    assert list(wrapped.state_dict()) == list(model.state_dict())
    assert not wrapped.eval().training and not model.training
    assert saves(wrapped)
    with pytest.raises(TypeError, match="`layer` must be a `Module`"):
        Recompute(torch.relu)


def test_a_block_among_many_keeps_little_while_the_others_run():
    def block():
        return nn.Sequential(*(x for _ in range(3) for x in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))

    blocks = [block() for _ in range(10)]
    lean = nn.Sequential(*map(Recompute, blocks))
    assert max(peak(lean), peak(lean)) < 0.6 * peak(nn.Sequential(*blocks))


def wide_blocks(activation=nn.Tanh, width=WIDTH):
    torch.manual_seed(0)
    return [
        nn.Sequential(nn.Linear(width, 8 * width), activation(), nn.Linear(8 * width, width))
        for _ in range(DEPTH)
    ]


@pytest.mark.parametrize("activation", [nn.Tanh, nn.GELU])
def test_a_block_does_not_keep_what_its_last_op_reads(activation):
    blocks = wide_blocks(activation)
    plain, lean = nn.Sequential(*blocks), nn.Sequential(*map(Recompute, blocks))

    def checkpointed(x):
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    for _ in range(3):
        assert_same(gradients(lean), gradients(plain), None)
    assert peak(lean) <= 1.05 * peak(checkpointed)


@pytest.mark.parametrize("is_tied", [False, True])
def test_gradients_that_a_hook_frees_do_not_hide_the_saving(is_tied):
    """They would outweigh the activations here, so that recomputing seemed to gain nothing."""

    def trained(wrap):
        blocks = wide_blocks(width=128)
        model = wrap(nn.Sequential(*blocks, *blocks[:1] * is_tied))
        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(update)
        peaks = [slimskip.profile(lambda: model(x).sum().backward()).peak_bytes for _ in range(3)]
        return list(model.parameters()), max(peaks)

    def update(weight):
        with torch.no_grad():
            weight -= 0.01 * weight.grad
        weight.grad = None

    x = torch.linspace(-1, 1, 192 * 128).view(192, 128)
    (weights, lean), (expected, plain) = trained(convert), trained(lambda model: model)
    assert_same(weights, expected, None)
    assert lean < 0.5 * plain


def test_a_method_other_than_forward_saves_too():
    assert saves(convert(Network()).features)
    assert saves(convert(Network()).forward)
    assert saves(convert(nn.ModuleDict({"encoder": Network()})).encoder)


def patched():
    model = Network()
    model.forward = functools.partial(Network.forward, model)
    return model


def test_a_scripted_model_saves_until_torchscript_fuses_it_and_then_warns():
    with warnings.catch_warnings(action="ignore"):
        lean = convert(torch.jit.script(Network().blocks))
    assert peak(lean) < 0.4 * peak(Network())
    with pytest.warns(SlimskipWarning, match="less than 10%"):
        found = [gradients(lean) for _ in range(3)]
    assert_same(found, [gradients(Network().blocks)] * 3, 1e-3)


@pytest.mark.parametrize("make", [patched, lambda: torch.fx.symbolic_trace(Network().blocks)])
def test_other_kinds_of_module(make):
    lean = convert(make())
    assert_same(gradients(lean), gradients(make()), None)
    assert peak(lean) < 0.4 * peak(Network())


@pytest.mark.parametrize(
    "make", [Network, patched, lambda: torch.fx.symbolic_trace(Network().blocks)]
)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_keeps_its_budget(make, duplicate):
    lean = convert(make(), max_bytes=12 * ACTIVATION)
    gradients(lean)
    assert peak(duplicate(lean)) <= 12 * ACTIVATION


def test_the_class_keeps_its_name_and_its_signature():
    lean = convert(Network())
    assert (str(type(lean)), repr(lean)) == (str(Network), repr(Network()))
    assert inspect.signature(lean.forward) == inspect.signature(Network().forward)


def test_second_derivatives():
    def penalised(model):
        x = batch(64).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(model.parameters()))

    lean = convert(Network())
    for _ in range(2):
        assert_same(penalised(lean), penalised(Network()), None)


@pytest.mark.parametrize("failing", ["forward", "backward", "budget"])
def test_a_step_that_fails_can_be_retried(failing):
    def fail(*_):
        raise MemoryError

    lean = convert(Network(), max_bytes=12 * ACTIVATION)
    gradients(lean)
    register = lean.blocks[5].register_forward_hook
    hooks = {
        "forward": fail,
        "backward": lambda _, __, output: output.register_hook(fail) and None,
        "budget": lambda *_: None,
    }
    with register(hooks[failing]), pytest.raises((MemoryError, BudgetError)):
        gradients(lean, rows=ROWS * (9 if failing == "budget" else 1))
    assert_same(gradients(lean), gradients(Network()), None)
    assert peak(lean) <= 12 * ACTIVATION


def test_a_small_saving_warns_and_the_report_names_what_is_kept():
    class Opaque(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            x.data_ptr()  # as a kernel asks for it
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0].cos()

    class Chain(nn.Linear):
        def forward(self, x):
            return functools.reduce(lambda x, _: Opaque.apply(x), range(20), super().forward(x))

    lean = convert(Chain(WIDTH, WIDTH))
    with pytest.warns(SlimskipWarning, match="less than 10% .* `Chain`.*`Opaque` works out of"):
        gradients(lean)
    gradients(lean)  # once is enough
    ((reason, size),) = report(lean).plan.kept
    assert size == 20 * ACTIVATION and reason in str(report(lean))


LOSSES = {
    "`torch.fx`": lambda m: torch.fx.symbolic_trace(nn.Sequential(m)),
    "`torch.func`": lambda m: torch.func.vmap(m),
    "`checkpoint`": lambda m: functools.partial(checkpoint, m, use_reentrant=False),
}


@pytest.mark.parametrize("cause", LOSSES)
def test_what_loses_the_saving_still_runs_and_says_so(cause):
    lean = convert(Network())
    with pytest.warns(SlimskipWarning, match=f"Under {cause}.*`Network` follows no plan"):
        found = gradients(lean, LOSSES[cause](lean), 8)
    assert_same(found, gradients(Network(), rows=8), 1e-4)
    quiet = convert(lean, "plain")
    gradients(quiet, LOSSES[cause](quiet), 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_bytes": "6 gigs"}, "Received: max_bytes='6 gigs'"),
        ({"max_bytes": "6"}, 'such as "6GiB"'),
        ({"max_bytes": 0}, "positive"),
        ({"max_bytes": float("nan")}, "positive"),
        ({"max_bytes": True}, "Received: max_bytes=True"),
        ({"max_bytes": 99, "mode": "fast"}, "Received: both"),
        ({"mode": "slim"}, "`mode` must be one of"),
    ],
)
def test_bad_goals_are_refused(options, message):
    model = nn.Linear(1, 1)
    for call in (
        slimskip.recompute,
        functools.partial(convert, model),
        functools.partial(Recompute, model),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call(**options)
