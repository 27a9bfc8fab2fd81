"""A head that chunks of rows would change runs whole, and any other keeps its chunks."""

import contextlib
import copy
import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import prune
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


def counting_outside():
    outside = SimpleNamespace(stats=SimpleNamespace(calls=0))

    def count(head, x):
        outside.stats.calls += 1
        return x / outside.stats.calls

    return Head(count)


def counting_in_a_closure():
    calls = 0

    def count(_, __, logits):
        nonlocal calls
        calls += 1
        return logits / calls

    head = nn.Linear(WIDTH, CLASSES)
    head.register_forward_hook(count)
    return head


def counting_by_an_iterator():
    numbers = itertools.count(1)
    return Head(lambda _, x: x / next(numbers))


def of(function, inner=lambda: None):
    return lambda: Head(function, inner())


def hooked():
    head = nn.Linear(WIDTH, CLASSES)
    head.register_forward_hook(lambda _, __, logits: logits - logits.mean(0))
    return head


class CentredGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean(0)


def clipped(_, x):
    if (x := x.tanh()).requires_grad:
        x.register_hook(lambda gradient: gradient / gradient.norm())
    return x


def with_a_backward_hook():
    head = nn.Linear(WIDTH, CLASSES)
    head.register_full_backward_pre_hook(lambda _, given: (given[0] / given[0].norm(),))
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
    "a custom backward": of(lambda _, x: CentredGradient.apply(x)),
    "a hook on a tensor": of(clipped),
    "a backward hook": with_a_backward_hook,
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
    "a counter behind an object": counting_outside,
    "a counter in a closure": counting_in_a_closure,
    "an iterator": counting_by_an_iterator,
    "a write through a view": of(lambda head, x: x * head.total.view(1).mul_(0.9).clone()),
    "a tap": of(lambda head, x: setattr(head, "seen", x.detach()) or x),
    "Python's generator": of(lambda _, x: x * random.random()),
    "a mask on the weights": of(lambda head, x: x * F.dropout(head.table[0] + 1, 0.5)),
    "in large batches only": of(lambda _, x: x - x.mean(0) if x[..., 0].numel() > 140 else x),
    "far apart": of(lambda _, x: x + F.pad(x[:, :-20], (0, 0, 20, 0))),
    "far apart once flattened": of(
        lambda _, x: x + F.pad(x.flatten(0, 1)[:-140], (0, 0, 140, 0)).view_as(x)
    ),
    "pairs of steps": of(
        lambda _, x: F.avg_pool1d(x.flatten(0, 1).T, 2).repeat_interleave(2, 1).T.reshape(x.shape)
    ),
    "late positions": of(lambda _, x: x * (torch.arange(x.shape[1]) < 20)[:, None]),
    "other weights for many rows": of(
        lambda head, x: head.inner[x[..., 0].numel() > 140](x),
        lambda: nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2)),
    ),
    "many rows": of(lambda _, x: x / (1 + x[..., 0].numel() // 140)),
    "axes swapped": of(lambda _, x: x.transpose(0, 1).reshape(x.shape)),
    "rows picked by position": of(
        lambda _, x: x.index_put(
            [torch.arange(x[..., 0].numel()).view(x.shape[:-1]) > 140], x.new_zeros(())
        )
    ),
}


def batches(dtype=torch.float64):
    for _ in range(3):
        features = torch.randn(BATCH, STEPS, WIDTH, dtype=dtype, requires_grad=True)
        yield features, torch.randint(CLASSES, (BATCH, STEPS))


def trained(make, loss_of):
    """All that three steps give and leave behind."""
    torch.manual_seed(0)
    random.seed(0)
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
    "flattened rows": of(
        lambda head, x: (x.reshape(-1, WIDTH).mm(head.table[:WIDTH] + 1)).view_as(x)
    ),
    "unit length": of(lambda _, x: F.normalize(x, dim=-1)),
    "a product in each row": of(
        lambda _, x: (x[..., None, :] @ x[..., None].expand(*x.shape, WIDTH))[..., 0, :]
    ),
    "pruned": lambda: prune.l1_unstructured(nn.Linear(WIDTH, CLASSES), "weight", 0.5),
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


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_scripted_head_keeps_its_chunks():
    def make():
        return torch.jit.script(nn.Sequential(nn.Tanh(), nn.Linear(WIDTH, CLASSES)))

    torch.testing.assert_close(trained(make, chunked), trained(make, plain))


@pytest.mark.parametrize("is_a_unit", [False, True])
def test_a_head_under_fully_shard(process_group, is_a_unit):
    torch.manual_seed(0)
    head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)).double()
    mesh = init_device_mesh("cpu", (1,))
    twin, layer = copy.deepcopy(head), LinearCrossEntropy(head)
    for module in (head, layer) if is_a_unit else (layer,):
        fully_shard(module, mesh=mesh)
    with pytest.warns(SlimskipWarning, match="FSDP") if is_a_unit else contextlib.nullcontext():
        for x, y in batches():
            layer(x, y).backward()
            plain(twin, x, y).backward()
    torch.testing.assert_close(head[1].weight.grad.full_tensor(), twin[1].weight.grad)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_and_rounding_are_no_obstacles(dtype):
    torch.manual_seed(0)
    parts = [nn.Dropout(0.1), nn.Linear(WIDTH, 300), nn.GELU(), nn.LayerNorm(300)]
    head = nn.Sequential(*parts, nn.Linear(300, 1000))
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        loss = chunked(head, *next(batches(torch.float32)))
    assert all(each.any() for each in torch.autograd.grad(loss, list(head.parameters())))


def test_a_head_is_followed_once_and_again_when_it_changes(monkeypatch):
    head, shapes = Head(lambda head, x: x - x.mean(0) if head.centres else x).double(), []
    monkeypatch.setattr(
        F, "linear", lambda x, *_, stock=F.linear: shapes.append(x.shape) or stock(x, *_)
    )
    head.centres, (x, y) = False, next(batches())
    chunked(head, x, y)
    shapes.clear()
    chunked(head, x, y)
    assert shapes == [(128, 1, WIDTH)] * 2
    head.centres = True
    with pytest.warns(SlimskipWarning, match="mixes rows"):
        torch.testing.assert_close(chunked(head, x, y), plain(head, x, y))


@pytest.mark.parametrize("switch", ["an outside object", "a buffer"])
def test_a_head_that_starts_to_mix_later_is_noticed(switch):
    outside = SimpleNamespace(centres=False)
    reads = {
        "an outside object": lambda _: outside.centres,
        "a buffer": lambda head: head.total > 1,
    }[switch]
    head = Head(lambda head, x: x - x.mean(0) if reads(head) else x).double()
    x, y = next(batches())
    chunked(head, x, y)
    outside.centres = switch == "an outside object"
    head.total += 1
    with pytest.warns(SlimskipWarning, match="mixes rows"):
        torch.testing.assert_close(chunked(head, x, y), plain(head, x, y))


def test_state_that_cannot_be_put_back_is_an_error():
    numbers = SimpleNamespace(source=itertools.count(1))
    head = Head(lambda _, x: x / next(numbers.source)).double()
    with pytest.raises(ValueError, match=r'mode="plain".*Received: the head `Head`'):
        chunked(head, *next(batches()))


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


def test_a_decoder_reports_a_head_that_it_cannot_follow():
    make = of(lambda _, x: x.gather(-1, x.argsort(-1)))
    with pytest.warns(SlimskipWarning, match="cannot be shown.*one step at a time"):
        found = trained(make, lambda head, x, y: Decoder(Passes(), head)(x, targets=y))
    torch.testing.assert_close(found, trained(make, step_by_step))


def test_following_a_head_leaves_no_trace_in_taps_or_generators():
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
