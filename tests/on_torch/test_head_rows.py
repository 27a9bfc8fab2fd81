"""A head that chunks of rows would change runs whole, and any other keeps its chunks."""

import contextlib
import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from slimskip import SlimskipWarning, recompute
from slimskip.layers.torch import Decoder, LinearCrossEntropy

BATCH, STEPS, WIDTH, CLASSES = 6, 25, 4, 7  # more rows than a chunk has


class Head(nn.Module):
    """`function(head, x)`, then a projection. The gate and the table start at zero."""

    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner, self.out = function, inner, nn.Linear(WIDTH, CLASSES)
        self.gate, self.table = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(99, WIDTH))
        self.register_buffer("total", torch.ones(()))
        self.calls = 0

    def forward(self, x):
        return self.out(self.function(self, x))


def tracking(head, x):
    head.total.data += x.detach().sum()
    return x


def cooling(head, x):
    head.calls += head.training
    return x / (1 + head.calls)


def of(function, inner=lambda: None):
    return lambda: Head(function, inner())


def hooked():
    head = nn.Linear(WIDTH, CLASSES)
    head.register_forward_hook(lambda _, __, logits: logits - logits.mean(0))
    return head


MIXING = {
    "mean over the batch": of(lambda _, x: x - x.mean(0)),
    "softmax over the batch": of(lambda _, x: x.softmax(0)),
    "maximum of all": of(lambda _, x: x / x.detach().amax()),
    "behind a closed gate": of(lambda head, x: x + head.gate * x.mean(0)),
    "weakly": of(lambda _, x: x + 1e-4 * x.mean(0)),
    "after dropout": of(lambda head, x: F.dropout(x, 0.3, head.training) - x.mean(0)),
    "in training only": of(lambda head, x: x - x.mean(0) if head.training else x),
    "attention": of(lambda head, x: head.inner(x, x, x)[0], lambda: nn.MultiheadAttention(4, 2)),
    "in a hook": hooked,
}
WHOLE = MIXING | {
    "mean over time": of(lambda _, x: x - x.mean(1, keepdim=True)),
    "earlier steps": of(lambda _, x: x.cumsum(1)),
    "recurrent": of(lambda head, x: head.inner(x)[0], lambda: nn.GRU(4, 4, batch_first=True)),
    "convolution": of(lambda head, x: head.inner(x.mT).mT, lambda: nn.Conv1d(4, 4, 3, padding=1)),
    "positions at zero": of(lambda head, x: x + head.table[: x.shape[-2]]),
    "size of the batch": of(lambda _, x: x / len(x)),
    "one shape only": of(lambda head, x: x + head.table[:STEPS]),
    "one mask a sequence": of(
        lambda head, x: x * F.dropout(torch.ones_like(x[..., :1, :]), 0.5, head.training)
    ),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, CLASSES)),
    "a statistic": of(tracking),
    "a counter": of(cooling),
}


def batches(dtype=torch.float64):
    for _ in range(3):
        features = torch.randn(BATCH, STEPS, WIDTH, dtype=dtype, requires_grad=True)
        yield features, torch.randint(CLASSES, (BATCH, STEPS))


def trained(make, loss_of):
    """All that three steps give and leave behind."""
    torch.manual_seed(0)
    head, found = make().double(), []
    optimiser = torch.optim.SGD(head.parameters(), 0.5)
    for x, y in batches():
        optimiser.zero_grad()
        (loss := loss_of(head, x, y)).backward()
        optimiser.step()
        found += [loss, x.grad, copy.deepcopy(head.state_dict())]
    return found


def plain(head, x, y):
    return F.cross_entropy(head(x).mT, y)


def chunked(head, x, y):
    return LinearCrossEntropy(head)(x, y)


@pytest.mark.parametrize("kind", WHOLE)
def test_a_head_that_chunks_would_change_runs_whole(kind):
    with pytest.warns(SlimskipWarning, match=r"The head `\w+` .*runs whole"):
        found = trained(WHOLE[kind], chunked)
    torch.testing.assert_close(found, trained(WHOLE[kind], plain), rtol=1e-11, atol=1e-11)


def experts(head, x):
    chosen, result = x[..., 0] > 0, x.clone()
    result[chosen] = head.inner(x[chosen])
    return result


def barred():
    head = nn.Linear(WIDTH, CLASSES + 2)
    bars = torch.tensor([0] * CLASSES + [-1e30, -torch.inf])
    head.register_forward_hook(lambda _, __, logits: logits + bars)
    return head


APART = {
    "layer norm": of(lambda head, x: head.inner(x).relu_(), lambda: nn.LayerNorm(WIDTH)),
    "experts": of(experts, lambda: nn.Linear(WIDTH, WIDTH)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, CLASSES)),
    "barred classes": barred,
}


@pytest.mark.parametrize("kind", APART)
@pytest.mark.parametrize("around", ["nothing", "plan", "checkpoint", "cache"])
def test_another_head_keeps_its_chunks_and_its_gradients(kind, around):
    def loss_of(head, x, y):
        if around == "checkpoint":
            return checkpoint(chunked, head, x, y, use_reentrant=False)
        scopes = {"plan": recompute, "cache": nn.utils.parametrize.cached}
        with scopes.get(around, contextlib.nullcontext)():
            return chunked(head, x, y)

    found, expected = trained(APART[kind], loss_of), trained(APART[kind], plain)
    torch.testing.assert_close(found, expected, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_and_rounding_are_no_obstacles(dtype):
    torch.manual_seed(0)
    parts = [nn.Dropout(0.1), nn.Linear(WIDTH, 300), nn.GELU(), nn.LayerNorm(300)]
    head = nn.Sequential(*parts, nn.Linear(300, 1000))
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        loss = chunked(head, *next(batches(torch.float32)))
    assert all(each.any() for each in torch.autograd.grad(loss, list(head.parameters())))


def test_a_head_is_rehearsed_once_and_again_when_it_changes(monkeypatch):
    head, shapes = Head(lambda head, x: x - x.mean(0) if head.centres else x).double(), []
    monkeypatch.setattr(
        F, "linear", lambda x, *_, stock=F.linear: shapes.append(x.shape) or stock(x, *_)
    )
    head.centres, (x, y) = False, next(batches())
    chunked(head, x, y)
    shapes.clear()
    chunked(head, x, y)
    assert shapes == [(128, WIDTH)] * 2
    head.centres = True
    with pytest.warns(SlimskipWarning, match="mixes rows"):
        torch.testing.assert_close(chunked(head, x, y), plain(head, x, y))


class Passes(nn.Module):
    def forward(self, frame, state, context):
        return frame, state


def step_by_step(head, x, y):
    return F.cross_entropy(torch.stack([head(each) for each in x.unbind(1)], 2), y)


@pytest.mark.parametrize("kind", [*MIXING, "batch norm"])
def test_a_decoder_refuses_a_head_that_mixes_rows_and_its_advice_works(kind):
    make = MIXING.get(kind, of(lambda head, x: head.inner(x), lambda: nn.BatchNorm1d(WIDTH)))
    for mode in ("lean", "fast"):
        with pytest.raises(ValueError, match=r"in the step.*Received: the head `\w+`"):
            trained(make, lambda head, x, y, mode=mode: Decoder(Passes(), head, mode=mode)(x))

    def in_the_step(head, x, y):
        step = Passes()
        step.head, step.forward = head, lambda frame, state, context: (head(frame), state)
        return Decoder(step, nn.Identity())(x, targets=y)

    torch.testing.assert_close(trained(make, in_the_step), trained(make, step_by_step))


def test_a_rehearsal_leaves_no_trace_in_taps_or_generators():
    def run(decode):
        taps, seen, numbers = [], [], np.random.default_rng(0)
        generator = torch.Generator().manual_seed(0)
        random.seed(0)

        def noisy(head, x):
            taps.append(x)
            noise = torch.rand(x.shape, generator=generator) + torch.rand(x.shape)
            return cooling(head, x) + noise * numbers.random() * random.random()

        def make():
            head = Head(noisy)
            head.register_forward_hook(lambda _, __, logits: seen.append(logits))
            return head

        return trained(make, decode), taps, seen

    found = run(lambda head, x, y: Decoder(Passes(), head)(x, targets=y))
    torch.testing.assert_close(found, run(step_by_step))
