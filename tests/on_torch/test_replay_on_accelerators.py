"""Where a replay could disagree with CUDA. CPU kernels and fake tensors stand in for a card's."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

import slimskip
from slimskip import BudgetError, convert
from slimskip.backends.algorithms.planning import planner
from slimskip.backends.torch import internals
from slimskip.backends.torch.ops import costs
from slimskip.backends.torch.ops.traits import traits_of
from slimskip.backends.torch.replay import conditions, recording
from slimskip.backends.torch.replay.holding import streams
from slimskip.conversion import report
from tests.support.comparing import assert_same

aten = torch.ops.aten
MIB, WIDTH, ROWS = 2**20, 32, 2048

pytestmark = pytest.mark.filterwarnings("ignore:.*Overriding a previously registered kernel")


class Chain(nn.Module):
    """Residual blocks with `middle` between their two layers."""

    def __init__(self, middle=torch.tanh, depth=8):
        super().__init__()
        torch.manual_seed(0)
        self.middle = middle
        self.inner, self.outer = (
            nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth)) for _ in range(2)
        )

    def forward(self, x):
        for inner, outer in zip(self.inner, self.outer, strict=True):
            x = x + outer(self.middle(inner(x))).sin()
        return x


def train(model, surround=lambda step: contextlib.nullcontext(), steps=3):
    torch.manual_seed(1)
    found = []
    for step in range(steps):
        with surround(step):
            loss = model(torch.randn(ROWS, WIDTH)).square().mean()
        found += [loss, *torch.autograd.grad(loss, list(model.parameters()))]
    return found, torch.rand(1)


def peak(model, surround=contextlib.nullcontext, **options):
    x = torch.randn(ROWS, WIDTH)

    def step():
        with surround():
            loss = model(x).sum()
        loss.backward(**options)

    return slimskip.profile(step).peak_bytes


@pytest.fixture
def kernels():
    """Call it with an op's name and a function, which is then the op's kernel on a CPU."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        yield lambda name, function: library.impl(name, function, "CPU")


@pytest.fixture
def plans(monkeypatch):
    monkeypatch.setattr(planner, "make_plan", spy := mock.Mock(wraps=planner.make_plan))
    return spy


# Random numbers


class CudaGenerator:
    """The CPU's generator behind CUDA's methods. There, `set_state` reseeds cuDNN's dropout."""

    device, own = torch.device("cuda"), torch.default_generator
    get_state, clone_state, graphsafe_get_state = own.get_state, own.clone_state, own.clone_state

    def graphsafe_set_state(self, other):
        self.own.set_state(other.get_state())

    def set_state(self, state):
        raise AssertionError("a cuDNN RNN would draw a new seed")


DRAWS = {
    "with a generator": lambda x: nn.functional.dropout(x, 0.3),
    "without one": lambda x: torch.native_dropout(x, 0.3, True)[0].mul_(2),
    "stochastic depth": lambda x: x * x.new_empty(len(x), 1).bernoulli_(0.7).div_(0.7),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_the_state_of_cudas_generator_is_never_set(draw, monkeypatch):
    monkeypatch.setattr(conditions, "_generator_of", lambda *_: CudaGenerator())
    assert_same(train(lean := convert(Chain(DRAWS[draw]))), train(Chain(DRAWS[draw])), None)
    assert report(lean).plan.recomputed > 0.5 and not report(lean).plan.kept


@pytest.mark.parametrize("draw", DRAWS)
def test_a_device_that_shows_only_its_generators_state(draw, monkeypatch):
    module = mock.Mock(
        get_rng_state=lambda _: torch.get_rng_state(),
        set_rng_state=lambda state, _: torch.set_rng_state(state),
    )
    with mock.patch.object(torch, "get_device_module", return_value=module):
        generator = conditions._generator_of(traits_of(aten.rand.default), (), {"device": "mps"})
    monkeypatch.setattr(conditions, "_generator_of", lambda *_: generator)
    assert_same(train(lean := convert(Chain(DRAWS[draw]))), train(Chain(DRAWS[draw])), None)
    assert not report(lean).plan.kept


def capturing(step=2):
    unreadable = mock.patch.object(conditions, "_generator_of", lambda *_: None)
    return unreadable if step >= 2 else contextlib.nullcontext()


@pytest.mark.parametrize("draw", DRAWS)
def test_a_captured_step_follows_the_plan_of_the_warm_up(draw, plans):
    lean = convert(Chain(DRAWS[draw]))
    assert_same(train(lean, capturing), train(Chain(DRAWS[draw])), None)
    assert plans.call_count == 1
    assert "CUDA graph" in report(lean).plan.kept[0][0]
    assert peak(lean, capturing) <= report(lean).plan.peak_bytes


def test_a_captured_step_keeps_its_budget():
    lean = convert(Chain(DRAWS["without one"]), max_bytes=5 * MIB)
    peak(lean), peak(lean)
    assert max(peak(lean, capturing), peak(lean, capturing)) <= 5 * MIB


# Ops that do not repeat bit for bit

CHOICES = {
    "mask": lambda x, sums: x * (sums > sums.mean(0)),
    "index": lambda x, sums: x.gather(1, sums.argsort(1)),
    "scatter": lambda x, sums: x.scatter(1, sums.topk(4).indices, 0.0),
    "maximum": lambda x, sums: x + sums.amax(1, True),
    "largest size": lambda x, sums: x + torch.linalg.vector_norm(sums, torch.inf, 1, True),
    "rounding": lambda x, sums: x * (4 * sums).round(),
}


@pytest.mark.parametrize("choice", CHOICES)
def test_backward_follows_the_choice_that_forward_made(choice, kernels):
    def cumsum(x, dim, dtype=None):  # a replay is far off, so that any use of it shows
        sums = torch.from_numpy(x.detach().numpy().cumsum(dim)).clone()
        return sums if internals.backward_pass() == -1 else sums + 0.1 * sums.roll(1, 0)

    def middle(x):
        return CHOICES[choice](x, x.cumsum(1))

    kernels("cumsum", cumsum)
    assert_same(train(lean := convert(Chain(middle))), train(Chain(middle)), None)
    assert recording.CHOICE in dict(report(lean).plan.kept)


@pytest.mark.parametrize(
    ("flags", "transposed", "expected"),
    [
        ({}, False, False),
        ({"benchmark": True}, False, True),
        ({}, True, True),
        ({"deterministic": True}, True, False),
    ],
)
def test_a_mask_after_cudnn_is_kept_only_if_it_could_change(flags, transposed, expected):
    def build():
        kind = nn.ConvTranspose1d if transposed else nn.Conv1d
        layers = nn.ModuleList(kind(8, 8, 1) for _ in range(8))

        def run(x):
            for layer in layers:
                x = (y := layer(x)) * (y > 0)
            return x

        return run, torch.randn(64, 8, 512)

    with contextlib.ExitStack() as stack:
        for name, value in flags.items():
            stack.callback(setattr, torch.backends.cudnn, name, False)
            setattr(torch.backends.cudnn, name, value)
        assert (recording.CHOICE in dict(plan_on_cards(build).kept)) == expected


# Streams


def test_replays_wait_for_other_streams_and_tell_the_allocator(monkeypatch, kernels):
    main, side = mock.Mock(), mock.Mock()
    current, borrowed = [main], []
    monkeypatch.setattr(torch.cuda, "current_stream", lambda card: current[-1])
    monkeypatch.setattr(internals, "raw_stream", lambda card: id(current[-1]))
    for module in (streams, recording):
        monkeypatch.setattr(module, "card_of", lambda tensor: 0)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda x, on: borrowed.append((x.shape, on)))

    def on_side(x):
        current.append(side)
        y = x.tanh()
        current.pop()
        return y

    train(convert(Chain()))
    assert not borrowed and not main.wait_stream.called
    assert_same(train(convert(Chain(on_side))), train(Chain()), None)
    main.wait_stream.assert_called_with(side)
    assert ((ROWS, WIDTH), main) in borrowed


# Saved-tensor hooks


def offloading():
    """NumPy stands for the host. As some offloaders do, it gives each tensor back only once."""
    stored, numbers = {}, itertools.count()

    def pack(tensor):
        stored[number := next(numbers)] = tensor.detach().numpy().copy()
        return number

    return saved_tensors_hooks(pack, lambda number: torch.tensor(stored.pop(number)))


@pytest.mark.parametrize("options", [{}, {"mode": "fast"}, {"max_bytes": "3MiB"}])
def test_what_a_plan_holds_is_offloaded_from_the_first_step(options, plans):
    lean, plain = convert(Chain(depth=16), **options), Chain(depth=16)
    assert_same(train(lean, lambda _: offloading()), train(plain), None)
    assert plans.call_count == 1
    lean, most = convert(Chain(depth=16), **options), 1.5 * peak(plain, offloading)
    assert max(peak(lean, offloading) for _ in range(3)) <= most < peak(lean)


VIEWS = {
    "a column": lambda x: x.view(-1, 4, WIDTH)[:, 1],
    "transposed": lambda x: x[:WIDTH].T,
    "expanded": lambda x: x[:1].expand(8, WIDTH),
    "windows": lambda x: x.flatten().unfold(0, WIDTH, 5),
    "not aligned": lambda x: x.flatten()[3 : 3 + 8 * WIDTH].view(8, WIDTH),
}


@pytest.mark.filterwarnings("ignore:Recomputing saves less")
@pytest.mark.parametrize("view", VIEWS)
def test_dropout_is_replayed_on_the_layout_that_it_had(view, kernels):
    def dropout(x, p, train):  # as on CUDA, how it can read its input decides the order of draws
        key = x.is_contiguous(), x.T.is_contiguous(), x.stride(0) % 4, x.storage_offset() % 4
        mask = torch.rand(x.shape).roll(hash(key) % x.numel()) > p
        return x * mask / (1 - p), mask

    class Viewing(Chain):
        def forward(self, x):
            return super().forward(torch.native_dropout(VIEWS[view](x), 0.5, True)[0])

    kernels("native_dropout", dropout)
    assert_same(train(convert(Viewing()), lambda _: offloading()), train(Viewing()), None)


# Memory that shapes do not show


def test_the_gradient_of_attentions_bias_is_in_the_budget(kernels):
    def forward(q, *_, **__):
        return q.clone(), q.new_zeros(q.shape[:3]), torch.tensor(0), torch.tensor(0)

    def attend(x):
        q = x.view(8, 1, -1, WIDTH)
        wide = bias.expand(8, 1, -1, -1)
        return aten._scaled_dot_product_efficient_attention(q, q, q, wide, True)[0].view_as(x)

    kernels("_scaled_dot_product_efficient_attention", forward)
    kernels(
        "_scaled_dot_product_efficient_attention_backward",
        lambda _, *given, **__: tuple(x.new_zeros(x.shape) for x in given[:4]),
    )
    bias = torch.zeros(1, 1, ROWS // 8, ROWS // 8, requires_grad=True)
    assert_least_budget_holds(Chain(attend))


def test_cudnns_reserve_and_workspace_are_in_the_budget(kernels):
    def forward(x, *_):
        x.new_zeros(4, *x.shape)  # the workspace
        reserve = torch.zeros(5 * x.nbytes, dtype=torch.uint8)
        return x.clone(), state.clone(), state.clone(), reserve, x.new_zeros(0)

    def backward(x, weights, *_):
        workspace = x.new_zeros(5, *x.shape)
        return workspace[0].clone(), None, None, [torch.zeros_like(each) for each in weights]

    def recur(x):
        options = 2, WIDTH, 0, 1, False, 0.0, True, False, [], None
        return aten._cudnn_rnn(x[:, None], weights, 2, None, state, state, *options)[0][:, 0]

    kernels("_cudnn_rnn", forward)
    kernels("_cudnn_rnn_backward", backward)
    state = torch.zeros(1, 1, WIDTH)
    weights = [torch.zeros(4 * WIDTH, WIDTH, requires_grad=True) for _ in range(2)]
    assert_least_budget_holds(Chain(recur, depth=2), retain_graph=True)  # it copies the reserve


def assert_least_budget_holds(model, **options):
    with pytest.raises(BudgetError) as refusal:
        peak(convert(model, max_bytes=1))
    lean = convert(model, max_bytes=(least := refusal.value.least_bytes))
    assert 0.5 * least < max(peak(lean, **options) for _ in range(3)) <= least


def plan_on_cards(build, **options):
    """The plan for fake tensors on CUDA. `build` gives a function and its argument."""
    with internals.fake_mode(), torch.device("cuda:0"):
        function, x = build()
        with slimskip.recompute(**options) as step:
            result = function(x)
    del result
    return step.plan


def on_cards(*cards):
    def build():
        weights = [torch.randn(64, 64, device=card, requires_grad=True) for card in cards]

        def run(x):
            for weight in weights:
                x = x.to(weight.device)
                for _ in range(16):
                    x = (x @ weight).tanh()
            return x

        return run, torch.randn(1 << 18, 64)

    return build


def test_a_budget_on_cuda_leaves_room_for_cublas():
    free, budgeted = (plan_on_cards(on_cards("cuda:0"), max_bytes=x) for x in (None, "9GiB"))
    assert budgeted.peak_bytes >= free.plain_peak_bytes + 64 * MIB


def test_each_device_has_the_whole_budget():
    one, two = (
        plan_on_cards(on_cards(*cards), max_bytes="1500MiB")
        for cards in (["cuda:0"], ["cuda:0", "cuda:1"])
    )
    assert one.recomputed == two.recomputed == 0
    assert two.peak_bytes < 1.2 * one.peak_bytes
    tight = plan_on_cards(on_cards("cuda:0", "cuda:1"), max_bytes="800MiB")
    assert tight.recomputed > 0.3 and tight.peak_bytes <= 800 * MIB


# Prices


def price(op, *given, device="meta"):
    x, weight = (torch.empty(shape, device=device, dtype=torch.bfloat16) for shape in given)
    return costs.cost_of(traits_of(op), (x, weight), (x, weight), [x]).time


def test_a_gpu_pays_for_bytes_and_a_cpu_for_products():
    shapes = (16384, 256), (256, 256)
    ratios = {
        device: price(aten.mm.default, *shapes, device=device)
        / price(aten.mul.Tensor, *shapes, device=device)
        for device in ("cpu", "meta")
    }
    assert ratios["cpu"] > 10 and ratios["meta"] < 2


@pytest.mark.parametrize("name", ["_grouped_mm", "_scaled_mm", "_int_mm", "linear"])
def test_every_product_is_priced_as_one(name):
    shapes = (16384, 2048), (2048, 2048)
    assert price(getattr(aten, name).default, *shapes) == price(aten.mm.default, *shapes)
