"""Seeded random programs of views, in-place ops and random ops give plain's very bits.

Some also write to their argument, results, buffer and weight, in ways that autograd cannot see.
They give the same bits too, or else an error.
"""

import contextlib
import random
from functools import partial

import pytest
import torch
from torch.nn import functional

import slimskip
from slimskip.backends.torch.replay.holding import copies
from slimskip.backends.torch.replay.regions import recompute
from tests.support.comparing import assert_same
from tests.support.on_torch.writes import WRITES

pytestmark = pytest.mark.filterwarnings("ignore:Recomputing saves less")
SIDE, WAYS = 6, ("lean", "fast", "regions")


class Doubling(torch.autograd.Function):
    """Writes through NumPy, where no dispatcher sees it."""

    @staticmethod
    def forward(ctx, x):
        result = torch.empty_like(x)
        result.numpy()[...] = 2 * x.detach().numpy()
        return result

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def assign(x, y, _):
    x[1:3] = y[:2]
    return x


def untracked(x, _, state):
    with torch.no_grad():
        state.total.lerp_(x, 0.5)
    return x + state.total


def halves(x, y, _):
    first, second = (x + y).unsafe_chunk(2)
    return torch.cat([first.sigmoid_(), second.tanh_()])


OPS = [
    lambda x, y, _: x * y,
    lambda x, y, _: x + y,
    lambda x, y, _: x + y,
    lambda x, y, s: (x @ s.weight).tanh(),
    lambda x, y, s: (x + s.total).sin(),
    lambda x, y, _: x.softmax(0) + 1,
    lambda x, y, _: x.t(),
    lambda x, y, _: x.flatten().view(SIDE, SIDE),
    lambda x, y, _: x[:1].expand(SIDE, -1) + y,
    lambda x, y, _: torch.cat([x[:, ::2], y[:, 1::2]], 1),
    lambda x, y, _: x.detach() + y,
    lambda x, y, _: x.float().double() * 0.5,
    lambda x, y, _: x.sort(1).values + y.max(0).values,
    lambda x, y, _: x[x[:, 0].argsort()] + y[y > 0].sum(),
    lambda x, y, _: torch.view_as_real(torch.complex(x, y).conj() * y)[..., 1],
    lambda x, y, _: x.add_(y.clone()),
    lambda x, y, _: x.mul_(0.5),
    lambda x, y, _: (x + 1).relu_() * 2,
    lambda x, y, _: (x[::2].neg_(), x)[1],
    lambda x, y, _: (x * 2).t_().unsqueeze_(0).squeeze_(0),
    lambda x, y, _: (x.data.mul_(0.5), x)[1],
    lambda x, y, _: torch.zeros_like(x).add_(y),
    lambda x, y, _: x.index_add(0, torch.tensor([0, 0]), y[:2]),
    lambda x, y, s: x + s.total.add_(y.detach(), alpha=0.1),
    lambda x, y, _: functional.dropout(x, 0.3),
    lambda x, y, _: functional.dropout(x + y, 0.3, inplace=True),
    lambda x, y, _: functional.rrelu(x + y, training=True),
    lambda x, y, _: torch.native_dropout(x, 0.3, True)[0],
    lambda x, y, _: x * torch.randn_like(y),
    lambda x, y, s: x * torch.rand(SIDE, generator=s.generator),
    lambda x, y, s: functional.batch_norm(x, s.mean, s.variance, training=True),
    lambda x, y, s: (x + s.mean) * s.variance.sqrt(),
    lambda x, y, _: Doubling.apply(x),
    lambda x, y, _: assign(x, y.clone(), _),
    untracked,
    halves,
]


def writing(write, target):
    def op(x, y, state):
        write({"result": x, "buffer": state.total, "weight": state.weight}[target])
        return x + y

    return op


WRITING_OPS = [writing(w, x) for w in WRITES.values() for x in ("result", "buffer", "weight")]
TARGETS = ("argument", "result", "buffer", "weight")


class State:
    def __init__(self):
        self.weight = torch.randn(SIDE, SIDE, dtype=torch.float64, requires_grad=True)
        self.total = torch.randn(SIDE, SIDE, dtype=torch.float64)
        self.mean, self.variance = torch.zeros(SIDE).double(), torch.ones(SIDE).double()
        self.generator = torch.Generator().manual_seed(5)


def run(program, way, writes=()):
    """`writes` has a moment, a target and a way for each write that is made outside the program."""
    torch.manual_seed(0)
    state, x, seen = State(), torch.randn(SIDE, SIDE).double().requires_grad_(), []

    def part(values, steps):
        for op, first, second in steps:
            values = [*values[-3:], op(values[first], values[second], state)]
        return values

    def forward():
        with slimskip.recompute(way) if way in ("lean", "fast") else contextlib.nullcontext():
            values = [x * scale for scale in (1, 2, 3, -1)]
            for start in range(0, len(program), 7):
                steps = partial(part, steps=program[start : start + 7])
                if way == "regions":
                    values = recompute(lambda *given, steps=steps: steps(given), [], *values)
                else:
                    values = steps(values)
            return values[-2], sum(value.sin().sum() for value in values) + (x @ state.weight).sum()

    def write(now, result):
        targets = dict(zip(TARGETS, (x, result, state.total, state.weight), strict=True))
        for moment, target, how in writes:
            if moment == now and how == "a call without gradients":
                with torch.no_grad():
                    forward()
            elif moment == now:
                WRITES[how](targets[target])

    for _ in range(3):
        write("before", x.detach().clone())
        result, loss = forward()
        write("between", result)
        loss.backward(retain_graph=True)
        write("after", result)
        seen += [loss, torch.autograd.grad(loss, [x, state.weight]), x.grad.clone()]
    return seen, state.total, state.mean, state.variance, torch.rand(1)


def valid_program(rng, ops, length):
    """Grown op by op, leaving out those after which plain autograd raises."""
    program = []
    while len(program) < length:
        longer = [*program, (rng.choice(ops), rng.choice([-1, -1, -2, -4]), rng.randrange(4))]
        with contextlib.suppress(RuntimeError):
            run(longer, "plain")
            program = longer
    return program


def valid_writes(rng, program):
    writes, ways = [], [*WRITES, "a call without gradients"]
    for moment in ("before", "between", "between", "after"):
        longer = [*writes, (moment, rng.choice(TARGETS), rng.choice(ways))]
        with contextlib.suppress(RuntimeError):
            run(program, "plain", longer)
            writes = longer
    return writes


def copy_nothing(monkeypatch):
    """These tiny tensors are then treated as large ones."""
    monkeypatch.setattr(copies, "SMALL_BYTES", 0)
    monkeypatch.setattr(copies, "MOST_BYTES_OF_A_STORAGE", 0)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program(seed, monkeypatch):
    program = valid_program(random.Random(seed), OPS, 24)
    expected = run(program, "plain")
    if seed % 2:
        copy_nothing(monkeypatch)
    for way in WAYS:
        assert_same(run(program, way), expected, None, way)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_with_unseen_writes(seed, monkeypatch):
    rng = random.Random(seed)
    program = valid_program(rng, OPS + rng.sample(WRITING_OPS, 6), 12)
    writes = valid_writes(rng, program)
    expected = run(program, "plain", writes)
    for way in WAYS:
        assert_same(run(program, way, writes), expected, None, f"{way}, on small tensors")
    copy_nothing(monkeypatch)
    for way in WAYS:
        try:
            found = run(program, way, writes)
        except RuntimeError as error:
            assert "Received: a change to a tensor of shape" in str(error)
        else:
            assert_same(found, expected, None, f"{way}, on large tensors")
