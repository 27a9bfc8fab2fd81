"""Budgets that need no number, that several calls share, and that hold for any op."""

import contextlib
import copy
import pickle
import subprocess
import sys
import types

import pytest
import torch
from torch import nn

import slimskip
from slimskip import BudgetError, SlimskipWarning, convert
from slimskip.backends import host_memory
from slimskip.backends.algorithms.planning import search
from slimskip.backends.torch import memory
from slimskip.conversion import report, steering
from slimskip.layers.torch import DenseBlock, Recompute
from tests.support.comparing import assert_same
from tests.support.on_torch.budgets import least_budget
from tests.support.on_torch.random_programs import RandomProgram

WIDTH, ROWS = 16, 2048
ACTIVATION = WIDTH * ROWS * 4


def stack(depth=12):
    return nn.Sequential(*(x for _ in range(depth) for x in (nn.Linear(WIDTH, WIDTH), nn.GELU())))


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.decoder = stack(), stack()

    def forward(self, x):
        return self.decoder(self.encoder(x))

    def twice(self, x):
        return self.decoder(self.encoder(x) + self.encoder(x.flip(0)))


def batch(rows=ROWS):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(1))


def peak(call, rows=ROWS):
    x = batch(rows)
    return slimskip.profile(lambda: call(x).sum().backward()).peak_bytes


@pytest.fixture
def free(monkeypatch):
    """Set `free.bytes` to what the host is to have left."""
    state = types.SimpleNamespace(bytes=2**34)
    monkeypatch.setattr(host_memory, "free_bytes", lambda: state.bytes)
    monkeypatch.setattr(steering, "_FIRST_STEP_BYTES", 0)
    return state


def in_recompute(model):
    def call(x):
        with slimskip.recompute(max_bytes="auto") as step:
            y = model(x)
        call.plan = step.plan
        return y

    return call


def in_blocks(model):
    layers = [*model.encoder, *model.decoder]
    blocks = (nn.Sequential(*layers[at : at + 8]) for at in range(0, len(layers), 8))
    return nn.Sequential(*(Recompute(block, max_bytes="auto") for block in blocks))


AUTOMATIC = [lambda model: convert(model, max_bytes="auto"), in_recompute, in_blocks]


def plan_of(lean):
    return report(lean).plan if isinstance(lean, nn.Module) else lean.plan


@pytest.mark.parametrize("make", AUTOMATIC)
def test_auto_follows_the_free_memory_down_and_up(make, free):
    model = Autoencoder()
    lean, weights = make(model), list(model.parameters())
    expected = torch.autograd.grad(model(batch()).sum(), weights)
    for free.bytes, steps, saves in (
        (2**34, 2, False),
        (30 * ACTIVATION, 2, True),
        (2**34, 9, False),
    ):
        for _ in range(steps):
            assert_same(torch.autograd.grad(lean(batch()).sum(), weights), expected, None)
        assert (plan_of(lean).recomputed > 0) == saves
        assert peak(lean) <= plan_of(lean).automatic_bytes <= free.bytes
    assert 'max_bytes="auto" chose a budget of 1' in str(plan_of(lean))


def test_auto_allows_for_the_optimiser_and_refuses_only_what_cannot_fit(free):
    model = Autoencoder()
    model.table = nn.Parameter(torch.empty(10 * ACTIVATION // 4))
    lean, free.bytes = convert(model, max_bytes="auto"), 60 * ACTIVATION
    assert peak(lean) <= report(lean).plan.automatic_bytes <= 40 * ACTIVATION
    lean, free.bytes = convert(model, max_bytes="auto"), 20 * ACTIVATION
    assert peak(lean) <= free.bytes  # the optimiser may have no state
    free.bytes = 4 * ACTIVATION
    with pytest.raises(BudgetError, match=r"Free some memory.*'auto' \(512.0 KiB is free\)"):
        lean(batch())
    free.bytes = 2**30
    lean(batch())
    assert report(lean).plan.recomputed == 0


@pytest.mark.parametrize(("calls", "after_single_calls"), [(2, False), (3, False), (2, True)])
def test_the_calls_before_one_backward_share_the_free_memory(calls, after_single_calls, free):
    lean, free.bytes = convert(Autoencoder(), max_bytes="auto"), 80 * ACTIVATION
    for _ in range(2 * after_single_calls):
        peak(lean)
    peaks = [peak(lambda x: sum(lean(x + at) for at in range(calls))) for _ in range(3)]
    assert max(peaks) <= free.bytes


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("make", [Autoencoder, lambda: torch.fx.symbolic_trace(stack())])
def test_a_copy_looks_at_the_memory_for_itself(make, duplicate, free):
    lean = convert(make(), max_bytes="auto")
    peak(lean)
    free.bytes = 20 * ACTIVATION
    assert peak(duplicate(lean)) <= free.bytes


@pytest.mark.parametrize(("share", "expected"), [(1.0, 400), (0.5, 300)])
def test_a_card_has_its_free_memory_and_its_cache_within_its_share(share, expected, monkeypatch):
    for name, answer in {
        "mem_get_info": (100, 1000),
        "memory_reserved": 500,
        "memory_allocated": 200,
        "get_per_process_memory_fraction": share,
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda card, answer=answer: answer)
    monkeypatch.setattr(
        memory, "_weights", lambda _: [types.SimpleNamespace(device=torch.device("cuda:0"))]
    )
    assert memory.free_bytes(None) == expected


UNDER_A_CAP = """
import re, resource, torch, slimskip
from torch import nn
torch.set_num_threads(1)
model = nn.Sequential(*(x for _ in range(40) for x in (nn.Linear(32, 32), nn.GELU())))
x, optimiser = torch.randn(2**15, 32), torch.optim.AdamW(model.parameters())
held = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (held + 200 * 2**20,) * 2)
for each in (slimskip.convert(model, max_bytes="auto"), model):
    for _ in range(3):
        optimiser.zero_grad()
        each(x).square().mean().backward()
        optimiser.step()
    print("trained")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_auto_trains_under_a_limit_that_plain_code_dies_of():
    done = subprocess.run([sys.executable, "-c", UNDER_A_CAP], capture_output=True, text=True)
    assert done.stdout.split() == ["trained"], done.stderr
    assert "can't allocate memory" in done.stderr


CALLS = {
    "in turn": lambda lean: lambda x: lean.decoder(lean.encoder(x)),
    "one part twice": lambda lean: lean.twice,
    "a branch without backward": lambda lean: (
        lambda x: lean.decoder(lean.encoder(x) + lean.decoder(x).detach())
    ),
}


def least_over_calls(model, call):
    budget = 1
    while True:
        try:
            call(convert(model, max_bytes=budget))(batch())
        except BudgetError as error:
            assert error.least_bytes > budget
            budget = error.least_bytes
        else:
            return budget


@pytest.mark.parametrize(("calls", "in_dict"), [*((x, False) for x in CALLS), ("in turn", True)])
def test_the_parts_of_a_model_share_its_budget(calls, in_dict):
    model, call = Autoencoder(), CALLS[calls]
    if in_dict:
        model = nn.ModuleDict(model.named_children())
    least, plain = least_over_calls(model, call), peak(call(model))
    assert least < 0.6 * plain
    for budget in (least, plain, 2 * plain):
        lean = convert(model, max_bytes=budget)
        assert max(peak(call(lean)) for _ in range(3)) <= budget
    assert report(lean).plan.recomputed == 0


def test_calls_whose_backward_is_over_or_dropped_take_no_budget():
    model = Autoencoder()
    budget = least_over_calls(model, CALLS["in turn"])
    lean, other = (convert(model, max_bytes=budget) for _ in range(2))
    losses = []
    for _ in range(4):
        lean.encoder(batch())
        losses += [each.decoder(each.encoder(batch())).sum() for each in (lean, other)]
        (losses[-1] + losses[-2]).backward()


def test_a_step_with_more_calls_than_before_says_that_a_second_try_may_fit():
    model, call = Autoencoder(), CALLS["in turn"]
    lean = convert(model, max_bytes=(budget := 3 * least_over_calls(model, call) // 2))
    for _ in range(2):
        lean.encoder(batch()).sum().backward()
    with pytest.raises(BudgetError, match=r"with the calls before it.*Try again"):
        call(lean)(batch())
    assert max(peak(each) for each in (call(lean), lean.encoder) * 2) <= budget


def test_the_report_describes_all_the_calls_of_the_latest_step():
    lean = convert(Autoencoder())
    both = CALLS["in turn"](lean)
    for call, rows in (
        (lean, 8192),
        (lean, 4200),
        (both, 8192),
        (lean.encoder, 1024),
        (lean, 13000),
    ):
        measured = max(peak(call, rows), peak(call, rows))
        assert measured <= report(lean).plan.peak_bytes <= 1.5 * measured


@pytest.mark.parametrize("seed", [*range(3), 18, 24, 38])
def test_a_random_program_keeps_to_every_budget_that_it_accepts(seed):
    model = RandomProgram(seed)
    least, plain = least_over_calls(model, lambda lean: lean), peak(model)
    for share in (0, 0.25, 0.5, 0.75, 1):
        budget = least + int(share * max(0, plain - least))
        lean = convert(model, max_bytes=budget)
        assert max(peak(lean) for _ in range(3)) <= budget


@pytest.mark.parametrize(
    ("layer", "shape", "bitwise"),
    [
        (lambda: DenseBlock(16, 3, 8), (4, 16, 24, 24), True),
        (lambda: DenseBlock(8, 2, 8, spatial_dims=3), (1, 8, 20, 20, 20), True),
        (lambda: DenseBlock(8, 2, 8, spatial_dims=3).double(), (1, 8, 12, 12, 12), True),
        (lambda: DenseBlock(8, 2, 8, spatial_dims=3).double(), (1, 8, 12, 12, 12), False),
        (lambda: nn.Conv2d(3, 192, 16, 16), (2, 3, 96, 96), False),
        (lambda: nn.Conv2d(64, 64, 7, padding=3, groups=64), (2, 64, 48, 48), False),  # in slabs
    ],
)
def test_the_least_budget_counts_the_buffers_of_convolutions(layer, shape, bitwise):
    model = nn.Sequential(layer(), nn.Tanh(), nn.Flatten(2), nn.AdaptiveAvgPool1d(1))
    x = torch.randn(shape, dtype=next(model.parameters()).dtype)
    with pytest.raises(BudgetError) as refusal:
        convert(model, max_bytes=1, bitwise=bitwise)(x)
    lean = convert(model, max_bytes=refusal.value.least_bytes, bitwise=bitwise)
    assert peak(lambda _: lean(x)) <= refusal.value.least_bytes


def test_a_dense_block_does_not_unfold_one_thin_volume():
    x = torch.randn(1, 8, 20, 20, 20)
    lean, plain = (DenseBlock(8, 2, 8, spatial_dims=3, mode=mode) for mode in ("lean", "plain"))
    plain.double().load_state_dict(lean.state_dict())
    assert peak(lambda _: lean(x).square()) < 27 * 4 * x.nbytes
    plain(x.double()).square().sum().backward()
    for found, expected in zip(lean.parameters(), plain.parameters(), strict=True):
        assert (found.grad - expected.grad).norm() < 1e-3 * expected.grad.norm()


class Scaling(nn.Linear):
    def forward(self, x):
        return super().forward(x).mul_(self.bias)


def test_a_budget_counts_the_copy_that_autograd_saves_for_an_op_in_place():
    model = nn.Sequential(*(Scaling(WIDTH, WIDTH) for _ in range(6)), nn.Linear(WIDTH, 1))
    least = least_over_calls(model, lambda lean: lean)
    for budget in range(least, least + 6 * ACTIVATION, ACTIVATION):
        assert peak(convert(model, max_bytes=budget)) <= budget


class WritingASlice(nn.Module):
    def forward(self, x):
        x[:, :8].mul_(2)
        return x


@pytest.mark.parametrize(
    "layers",
    [
        [nn.InstanceNorm2d(32), nn.LeakyReLU(inplace=True)],  # the norm returns a view
        [nn.Flatten(2), nn.ReLU(inplace=True), nn.Unflatten(2, (64, 64))],
        [WritingASlice()],
    ],
)
def test_a_budget_counts_the_gradients_of_a_write_through_a_view(layers):
    model = nn.Sequential(nn.Conv2d(1, 32, 1), *layers, nn.Conv2d(32, 1, 1))
    x = torch.randn(1, 1, 64, 64)
    budget = peak(lambda _: model(x)) - 1  # so it must be refused, or else be kept to
    with contextlib.suppress(BudgetError):
        lean = convert(model, max_bytes=budget)
        assert peak(lambda _: lean(x)) <= budget


class Hoarding(nn.Linear):
    """Its own code holds 40 activations, and counts how far it gets."""

    def forward(self, x):
        held = [super().forward(x)]
        for self.turns in range(1, 41):
            held.append(held[-1] + 1)
        return held[-1]


@pytest.mark.parametrize("is_trained", [True, False])
@pytest.mark.parametrize("room", [30, 200])
def test_forward_code_over_its_budget_goes_on_only_while_memory_is_to_spare(
    room, is_trained, monkeypatch
):
    model, x = Hoarding(WIDTH, WIDTH).requires_grad_(is_trained), batch()
    lean = convert(model, max_bytes=10 * ACTIVATION)
    monkeypatch.setattr(host_memory, "free_bytes", lambda: (room - lean.turns) * ACTIVATION)
    with pytest.raises(BudgetError) as refusal:
        lean(x)
    least = refusal.value.least_bytes
    if room == 30:
        assert "was stopped" in str(refusal.value) and 10 <= lean.turns <= 15
        assert lean.turns * ACTIVATION <= least
    else:
        assert slimskip.profile(lambda: convert(model, max_bytes=least)(x)).peak_bytes <= least


def test_a_frozen_network_keeps_to_its_budget_in_slabs():
    model = nn.Sequential(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 1, 3)).requires_grad_(False)
    x, results = torch.randn(2, 1, 256, 256), []
    lean = convert(model, max_bytes="12MiB")
    assert slimskip.profile(lambda: results.append(lean(x))).peak_bytes <= 12 * 2**20
    torch.testing.assert_close(results[0], model(x))


def test_a_budget_learns_from_a_card_what_its_plan_did_not_count(monkeypatch):
    class Card:
        """It has counted three more activations than the plan, somewhere in backward."""

        record = 0

        def usage(self, card):
            return memory._Usage(0, self.record)

        def overshoot(self, gradient):
            self.record = max(self.record, report(lean).plan.peak_bytes + 3 * ACTIVATION)

    model, card, budget = Autoencoder(), Card(), 30 * ACTIVATION
    monkeypatch.setattr(memory, "_card_of", lambda layer: card)
    monkeypatch.setattr(memory, "_usage_of", card.usage)
    model.encoder[0].weight.register_hook(card.overshoot)
    lean = convert(model, max_bytes=budget)
    with pytest.warns(SlimskipWarning, match="more than its budget"):
        peak(lean)
    for _ in range(2):
        card.record = 0
        peak(lean)
        assert budget - 2 * ACTIVATION < card.record <= budget


class Refilling(nn.Module):
    def __init__(self, read, axis):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.read, self.axis = nn.Linear(WIDTH, WIDTH), read, axis

    def forward(self, x):
        states = torch.zeros(24, *x.shape).movedim(0, self.axis).contiguous().movedim(self.axis, 0)
        for at in range(1, len(states)):
            states[at] = self.layer(x + self.read(states, at)).tanh()
        return states


READS = {
    "the row before": lambda states, at: states[at - 1],
    "all rows before": lambda states, at: states[:at].mean(0),
    "windows": lambda states, at: states[at - 1].unfold(1, 9, 1).sum(2).repeat(1, 2),
    "all rows": lambda states, at: states.mean(0),
}


@pytest.mark.filterwarnings("ignore:Recomputing saves less")
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("read", READS)
def test_a_loop_that_reads_and_fills_a_buffer_does_not_copy_it_at_each_turn(read, axis):
    model = Refilling(READS[read], axis)
    lean, weights, buffer = convert(model), list(model.parameters()), 24 * ACTIVATION // 4
    one_copy = buffer * (read in ("all rows", "windows"))
    assert max(peak(lean, ROWS // 4) for _ in range(2)) <= peak(model, ROWS // 4) + one_copy
    found, expected = (
        torch.autograd.grad(each(batch(512)).sum(), weights) for each in (lean, model)
    )
    assert_same(found, expected, None)


@pytest.mark.parametrize("small_piece_first", [False, True])
def test_a_gradient_inside_a_step_neither_warns_nor_hides_the_plan(small_piece_first):
    model = Autoencoder()
    last = model.decoder[-2].weight
    with slimskip.recompute() as step:
        if small_piece_first:
            torch.autograd.grad(last.sin().sum().sin(), last)
        loss = model(batch()).square().mean()
        (slope,) = torch.autograd.grad(loss, last, retain_graph=True)
        loss = loss * slope.norm()
    loss.backward()
    assert step.plan.peak_bytes < step.plan.plain_peak_bytes / 2 > 10 * ACTIVATION


class Penalised(nn.Module):
    """It takes a gradient midway: a critic's penalty, or the adaptive weight of a GAN's loss."""

    def __init__(self, is_penalty):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.is_penalty = stack(6), stack(6), is_penalty

    def forward(self, x):
        y = self.first(x := x.detach().requires_grad_())
        if self.is_penalty:
            return y.mean() + torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().mean()
        (slope,) = torch.autograd.grad(y.sum(), self.first[-2].weight, retain_graph=True)
        return self.second(y).mean() / slope.norm()


@pytest.mark.parametrize("is_penalty", [True, False])
def test_the_pieces_round_a_gradient_inside_a_step_share_its_budget(is_penalty):
    model = Penalised(is_penalty)
    least, plain = least_over_calls(model, lambda lean: lean), peak(model)
    for budget in (least, (least + plain) // 2, int(1.25 * plain)):
        lean = convert(model, max_bytes=max(least, budget))
        assert max(peak(lean) for _ in range(3)) <= max(least, budget)
    assert least < 1.25 * plain


@pytest.mark.slow
def test_the_report_names_a_cache_that_is_filled_while_training():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=4, n_head=2)
    lean, tokens = convert(transformers.GPT2LMHeadModel(config)), torch.randint(50, (8, 64))
    for use_cache, expected in ((True, [4 * 2 * 8 * 64 * 32 * 4]), (False, [])):
        lean(tokens, labels=tokens, use_cache=use_cache)
        assert [size for why, size in report(lean).plan.kept if "use_cache" in why] == expected


@pytest.mark.parametrize("max_bytes", [None, 30 * ACTIVATION])
def test_past_the_limit_on_ops_a_step_warns_and_still_saves(max_bytes, monkeypatch):
    monkeypatch.setattr(search, "MOST_OPS", 20)
    model = Autoencoder()
    lean = convert(model, max_bytes=max_bytes)
    with pytest.warns(SlimskipWarning, match="has 48 ops.* up to 20"):
        first = peak(lean)
    assert max(first, peak(lean)) <= (max_bytes or 0.5 * peak(model))


class Averaged(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = layer(x).relu() + x + x * 2
        return x.mean()  # its gradient exists before anything has been made again


def test_a_first_step_keeps_to_the_least_budget_if_its_last_ops_save_nothing():
    model, x = Averaged(*(nn.Linear(32, 32) for _ in range(4))), torch.randn(2048, 32)
    least = least_budget(model, x, bitwise=True)
    lean = convert(model, max_bytes=least, bitwise=True)
    assert slimskip.profile(lambda: lean(x).backward()).peak_bytes <= least
