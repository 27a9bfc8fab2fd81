"""Row-wise and other calls on deferred tensors give plain code's numbers, in float64."""

import contextlib
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import slimskip
from tests.support.on_torch.rows_tools import (
    BATCH,
    CLASSES,
    STEPS,
    LanguageModel,
    always_cut,
    tensors_made,
    tokens,
)

pytestmark = pytest.mark.filterwarnings("ignore:Recomputing saves less")
Y = tokens(1)
PADDED = torch.where(tokens(2) % 3 == 0, -100, Y)
SHARES = torch.linspace(0.5, 2, CLASSES, dtype=torch.float64)
SOFT = torch.linspace(0, 9, Y.numel() * CLASSES).double().sin().view(*Y.shape, -1).softmax(-1)


def flat_loss(z, y=PADDED, **options):
    return F.cross_entropy(z.reshape(-1, CLASSES), y.flatten(), **options)


def filled(model, z, blank=torch.zeros):
    probs, features = blank(BATCH, STEPS + 1, CLASSES, dtype=z.dtype), model.features(Y)
    for t in range(STEPS):
        probs[:, t + 1] = model.head(features[:, t]).log_softmax(-1)
    return F.nll_loss(probs[:, 1:].reshape(-1, CLASSES), Y.flatten())


def stacked(model, z):
    outputs, token = [], Y[:, 0]
    for _ in range(STEPS):
        outputs.append(model.head(model.features(token)).log_softmax(-1))
        token = outputs[-1].argmax(-1)
    return F.nll_loss(torch.stack(outputs, 2), PADDED)


def distilled(model, z):
    with torch.no_grad():
        teacher = F.softmax(model.head(model.features(Y)) / 2, -1)
    return F.kl_div(F.log_softmax(z / 2, -1), teacher, reduction="batchmean")


def in_place(model, z):
    z /= model.scale
    z += SHARES
    z -= z.detach().amax(-1, keepdim=True)
    return flat_loss(z.relu_())


def gated(model, z):
    gate, up = z.chunk(2, -1)
    return F.linear(F.silu(gate) * up, model.head.weight.T[:, : CLASSES // 2])


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def hooked(model, z):
    z.register_hook(lambda gradient: gradient.flip(0))
    return flat_loss(z)


def hooked_late(model, z):
    loss = flat_loss(z)
    z.register_hook(lambda gradient: gradient.roll(1, 1))
    return loss


def penalised(model, z):
    (gradient,) = torch.autograd.grad(flat_loss(z), model.mix.weight, create_graph=True)
    return gradient.square().sum() + z.logsumexp(-1).mean()


def input_written(model, z):
    features = model.features(Y) + 1
    z = F.linear(features, model.head.weight.detach())
    features.mul_(3)
    return flat_loss(z) + features.sum()


def written_between(model, z):
    first, later = flat_loss(z.clone()), z * 2
    z.data[0, 0] = 5
    return first + flat_loss(later) + flat_loss(z)


def part_written(model, z):
    z[..., 3] = -30
    z[:, 2] = model.head(model.features(Y[:, 0]))
    return flat_loss(z)


def offloaded(model, z):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        return flat_loss(z.tanh())


IN_CHUNKS = {
    "cross-entropy": lambda m, z: flat_loss(z),
    "summed": lambda m, z: flat_loss(z, reduction="sum") / torch.tensor(5),
    "each row": lambda m, z: flat_loss(z, reduction="none", label_smoothing=0.2),
    "shifted": lambda m, z: flat_loss(z[:, :-1].contiguous(), Y[:, 1:], label_smoothing=0.1),
    "classes second": lambda m, z: F.cross_entropy(z.transpose(1, 2), PADDED),
    "class weights": lambda m, z: flat_loss(z, weight=SHARES),
    "weights of rows": lambda m, z: flat_loss(z, weight=SHARES, reduction="none"),
    "weights and smoothing": lambda m, z: flat_loss(z, weight=SHARES, label_smoothing=0.1),
    "soft targets": lambda m, z: F.cross_entropy(z.movedim(2, 1), SOFT.movedim(2, 1)),
    "ignored class": lambda m, z: flat_loss(z, Y, ignore_index=int(Y[0, 0])),
    "soft cap": lambda m, z: flat_loss((z / 3).tanh() * 3),
    "ends in tanh": lambda m, z: flat_loss(z.tanh()),
    "learnt scale": lambda m, z: flat_loss(z * m.scale),
    "z-loss": lambda m, z: flat_loss(z) + 0.1 * z.logsumexp(-1).square().mean(),
    "two losses": lambda m, z: flat_loss(z) - flat_loss(z, Y) / 2,
    "accuracy": lambda m, z: flat_loss(z) * (z.argmax(-1) != Y).sum(),
    "gather": lambda m, z: z.log_softmax(-1).gather(-1, Y[..., None]).sum(1),
    "indexed": lambda m, z: z.log_softmax(-1).flatten(0, 1)[torch.arange(Y.numel()), -Y.flatten()],
    "masked rows": lambda m, z: F.cross_entropy(z[PADDED >= 0], Y[PADDED >= 0]),
    "chosen rows": lambda m, z: z.index_select(1, torch.tensor([5, 0, 5])).softmax(-1).amax(-1),
    "top": lambda m, z: z.topk(3).values.sum(-1) + z.max(-1)[0],
    "entropy": lambda m, z: -(z.softmax(-1) * z.log_softmax(-1)).sum(-1),
    "mean": lambda m, z: z.square().mean() + z.sin().sum((0, 2)),
    "neighbours": lambda m, z: (z[:, 1:] - z[:, :-1].detach()).square().sum(-1),
    "some classes": lambda m, z: z[..., 5:35].logsumexp(-1) + z[..., 2] * 2,
    "mask": lambda m, z: z.masked_fill(SHARES > 1.5, -9).logsumexp(-1),
    "factor of a row": lambda m, z: (z * m.features(Y)[..., :1]).logsumexp(-1),
    "softmax across": lambda m, z: F.nll_loss(z.transpose(1, 2).log_softmax(1), Y),
    "probabilities": lambda m, z: F.nll_loss(z.softmax(-1).log().flatten(0, 1), Y.flatten()),
    "dropout": lambda m, z: flat_loss(F.dropout(z, 0.3)),
    "blanks": lambda m, z: flat_loss(z) + z.new_ones(2).sum() + torch.ones_like(z[0, 0]).sum(),
    "mlp": lambda m, z: F.linear(F.gelu(z), m.head.weight.T, m.mix.bias),
    "frozen, with gaps": lambda m, z: F.linear(m.features(Y)[:, 1:], m.head.weight.detach()).amax(
        -1
    ),
    "einsum": lambda m, z: flat_loss(torch.einsum("btd,vd->btv", m.features(Y), m.embed.weight)),
    "padding only": lambda m, z: flat_loss(z, torch.full_like(Y, -100)),
    "padding over none": lambda m, z: flat_loss(z, torch.full_like(Y, -100), reduction="sum") / 0,
    **{f.__name__: f for f in (distilled, in_place, gated, input_written, offloaded)},
}


def with_plain_tensors_as_the_head(model, z):
    weight, features = model.embed.weight.detach(), model.features(Y)
    outputs = [F.linear(x, weight, SOFT[0, 0]) * SHARES for x in features.unbind(1)]
    return flat_loss(torch.stack(outputs, 1))


def left_out(model, z):
    unused = model.head(model.features(Y) * model.scale)
    return flat_loss(torch.stack([z, unused])[0])


def filled_without_gradients(model, z):
    probs = torch.zeros(2, BATCH * STEPS, CLASSES, dtype=z.dtype)
    with torch.no_grad():
        probs[0] = (z * model.scale).flatten(0, 1)
    probs[1] = z.flatten(0, 1)
    return probs[0].logsumexp(-1) * probs[1].amax(-1)


LOOPS = {
    "left out": left_out,
    "plain tensors": with_plain_tensors_as_the_head,
    "partly without gradients": filled_without_gradients,
    "stacked": stacked,
    "filled": filled,
    "empty": lambda m, z: filled(m, z, torch.empty),
    "joined": lambda m, z: flat_loss(torch.cat([z[:, 4:], m.head(m.features(Y))[:, :4]], 1)),
}
WHOLE = {
    "across rows": lambda m, z: z.softmax(1).square().sum(-1),
    "flipped": lambda m, z: flat_loss(z.flip(1)),
    "similarity": lambda m, z: z[0] @ z[1].T,
    "reversed": lambda m, z: flat_loss(Reversed.apply(z)),
    "marked as written": lambda m, z: flat_loss(Doubled.apply(z * 1)),
    "checkpoint": lambda m, z: checkpoint(flat_loss, z, use_reentrant=False),
    "reentrant": lambda m, z: checkpoint(flat_loss, z, use_reentrant=True),
    "unlike chains": lambda m, z: torch.stack([z.tanh(), z.sin()]).logsumexp(-1),
    "heads": lambda m, z: z.view(BATCH, STEPS, 5, -1).transpose(1, 2).softmax(2).amax(-1),
    "numbers": lambda m, z: flat_loss(z) * float(z.detach().numpy().max()),
    "squeezed in place": lambda m, z: z[:1].clone().squeeze_(0).sin(),
    **{f.__name__: f for f in (hooked, hooked_late, penalised, written_between, part_written)},
}


def train(finish, wrap, inside=True, tied=False):
    torch.manual_seed(0)
    model = LanguageModel(finish if inside else None, tied).double()
    call, optimiser, found = wrap(model), torch.optim.SGD(model.parameters(), 0.01), []
    for step in range(3):
        optimiser.zero_grad()
        result = call(tokens(step + 5))
        result = result if inside else finish(model, result)
        (result * torch.linspace(1, 2, result.numel()).view(result.shape)).sum().backward()
        gradients = (x.grad for x in model.parameters())
        found.append([result.detach().clone(), *(x if x is None else x.clone() for x in gradients)])
        optimiser.step()
    return found


def assert_as_plain(finish, inside=True, tied=False, exact=False):
    with tensors_made() as widths:
        found = train(finish, slimskip.convert, inside, tied)
    tolerance = 0 if exact else 1e-9
    expected = train(
        finish, partial(slimskip.convert, bitwise=True) if exact else lambda x: x, inside, tied
    )
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    return widths


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("name", IN_CHUNKS)
def test_a_row_wise_loss_never_makes_the_logits(name, inside):
    with always_cut():
        assert assert_as_plain(IN_CHUNKS[name], inside, tied=inside) == []


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_never_makes_its_steps_logits(name, monkeypatch):
    monkeypatch.setattr("slimskip.backends.torch.replay.holding.copies.SMALL_BYTES", 0)
    with always_cut():
        assert assert_as_plain(LOOPS[name]) == []


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("name", WHOLE)
def test_any_other_use_makes_them(name, inside):
    with always_cut():
        assert assert_as_plain(WHOLE[name], inside)


@pytest.mark.parametrize("name", IN_CHUNKS | LOOPS | WHOLE)
def test_a_tensor_that_is_deferred_and_then_made_gives_plain_codes_bits(name):
    with always_cut(cut=False):
        assert assert_as_plain((IN_CHUNKS | LOOPS | WHOLE)[name], exact=True)


@pytest.mark.parametrize("wrong", [CLASSES, -1])
def test_a_target_out_of_range_raises(wrong):
    with always_cut(), pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        train(lambda m, z: flat_loss(z, Y.index_fill(1, torch.tensor(2), wrong)), slimskip.convert)


def test_a_sum_over_an_axis_that_does_not_exist_raises():
    with always_cut(), pytest.raises(IndexError, match="out of range"):
        train(lambda m, z: z.sum((0, 1, 5)), slimskip.convert)


def test_a_write_to_a_saved_tensor_that_was_made_late_raises():
    def finish(model, z):
        saved = z.sin()
        made = saved.flip(1)
        z.mul_(2)
        return made

    with always_cut(), pytest.raises(RuntimeError, match="modified by an inplace"):
        train(finish, slimskip.convert)


def _scaled_in_place(z, other, model):
    return z.clone().mul_(0.5)


def _under_no_grad(z, other, model):
    with torch.no_grad():
        factor = other.cos()
    return z * factor


def _hooked(z, other, model):
    if z.requires_grad:
        z.register_hook(lambda gradient: None if gradient is None else gradient * 1.5)
    return z


def _row_replaced(z, other, model):
    z = z.clone()
    z[:, 1] = other[:, 2]
    return z


def _read(z, other, model):
    z.detach()[0, 0].tolist()
    return z


WIDE_OPS = [
    lambda z, other, m: z.tanh(),
    lambda z, other, m: z + other,
    lambda z, other, m: z * other.detach().sigmoid(),
    lambda z, other, m: z.log_softmax(-1),
    lambda z, other, m: z * m.scale - SHARES,
    lambda z, other, m: z - z.mean(-1, keepdim=True),
    lambda z, other, m: torch.where(SOFT > 0.03, z, other),
    lambda z, other, m: z.transpose(0, 1).contiguous().transpose(0, 1),
    lambda z, other, m: z.transpose(1, 2).softmax(1).transpose(1, 2),
    lambda z, other, m: torch.cat([z[:, 3:], z[:, :3]], 1),
    lambda z, other, m: torch.stack(z.unbind(1)[::-1], 1),
    lambda z, other, m: z[:, torch.tensor([1, 1, 6, 0, 2, 5, 4])],
    lambda z, other, m: z[:1].expand(BATCH, -1, -1) * 2,
    lambda z, other, m: m.head(F.linear(z, m.embed.weight.T).tanh()),
    lambda z, other, m: z.cumsum(1) / 3,
    lambda z, other, m: Reversed.apply(z),
    *(_scaled_in_place, _under_no_grad, _hooked, _row_replaced, _read),
]
ENDS = [IN_CHUNKS[x] for x in ("cross-entropy", "each row", "gather", "mean", "top", "mlp")]


@pytest.mark.parametrize("seed", range(60))
def test_random_programs(seed):
    def finish(model, logits):
        draw, wide, total = random.Random(seed), [logits, model.head(model.features(Y))], 0
        for _ in range(6):
            wide.append(draw.choice(WIDE_OPS)(draw.choice(wide[-2:]), draw.choice(wide), model))
            if draw.random() < 0.3:
                total = total + draw.choice(ENDS)(model, draw.choice(wide)).sum()
        return total + draw.choice(ENDS)(model, wide[-1]).sum()

    with always_cut():
        assert_as_plain(finish, inside=seed % 2 == 0, tied=seed % 3 == 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["cross-entropy", "gather", "mlp", "mean", "stacked"])
def test_autocast_keeps_its_dtypes(name, dtype):
    found = []
    for scope in (contextlib.nullcontext, slimskip.recompute):
        torch.manual_seed(0)
        model = LanguageModel((IN_CHUNKS | LOOPS)[name])
        with always_cut(), tensors_made() as widths, torch.autocast("cpu", dtype), scope():
            result = model(Y)
        result.sum().backward()
        found.append([result, model.head.weight.grad, model.mix.weight.grad])
        assert widths == []
    for expected, own in zip(*found, strict=True):
        torch.testing.assert_close(own, expected, rtol=0, atol=0.03 * float(expected.abs().max()))


class Halved(torch.Tensor):
    """A weight that turns each op into others, as a quantised one does."""

    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op.is_view:
            return cls(op(args[0].inner, *args[1:]))
        return op(*(x.inner * 2 if isinstance(x, cls) else x for x in args))


def test_a_product_inside_a_subclass_op_keeps_its_gradient():
    def finish(model, _):
        weight = nn.Parameter(Halved(model.head.weight.detach() / 2))
        loss = flat_loss(F.linear(model.features(Y), weight))
        (gradient,) = torch.autograd.grad(loss, weight, retain_graph=True)
        return loss * gradient.abs().sum()

    with always_cut():
        assert_as_plain(finish)
