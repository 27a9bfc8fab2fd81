"""Returned logits are a tensor in every way, at any time."""

import copy
import gc
import io
import pickle
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from monai.data import MetaTensor

import slimskip
from slimskip.backends.torch.rows import sources
from tests.support.comparing import assert_same
from tests.support.on_torch.rows_tools import (
    CLASSES,
    WIDTH,
    LanguageModel,
    always_cut,
    tensors_made,
    tokens,
)

pytestmark = pytest.mark.filterwarnings("ignore:Recomputing saves less")
X, Y = tokens(0), tokens(1)


@pytest.fixture(autouse=True)
def in_chunks(monkeypatch):
    monkeypatch.setattr("slimskip.backends.torch.replay.holding.copies.SMALL_BYTES", 0)
    with always_cut():
        yield


def loss_of(logits):
    return F.cross_entropy(logits.view(-1, CLASSES), Y.flatten())


def pair(**options):
    for wrap in (lambda model: model, lambda model: slimskip.convert(model, **options)):
        torch.manual_seed(0)
        model = LanguageModel(lambda _, logits: (loss_of(logits), logits)).double()
        yield model, wrap(model)


def saved(z):
    torch.save(z, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def through_numpy(z):
    z.detach().numpy()[0] = 3
    return z


def through_a_view(z):
    view = z[1]
    z.detach().mul_(2)
    return view


def given_other_data(z):
    z.data = z.data.flip(0)
    return z + 1


def as_the_data_of_another(z):
    other = torch.zeros(1, dtype=z.dtype)
    other.data = z.detach()
    return other


def in_inference_mode(z):
    with torch.inference_mode():
        best = z.argmax(-1)
    return best, z * 2


def with_an_attribute(z):
    z.note = torch.ones(1)
    return pickle.loads(pickle.dumps(z)).note


USES = {
    "values": lambda z: z,
    "numpy": lambda z: z.detach().numpy(),
    "array": lambda z: np.asarray(z.detach()),
    "list": lambda z: np.array(z[0, -1].tolist()),
    "item": lambda z: np.array(z[0, 0, 0].item()),
    "pickle": lambda z: pickle.loads(pickle.dumps(z)),
    "copy": lambda z: copy.deepcopy(z.detach()),
    "dlpack": lambda z: torch.from_dlpack(z.detach()),
    "text": lambda z: np.frombuffer(repr(z.detach()).encode(), np.uint8),
    "argmax": lambda z: z.argmax(-1),
    "iteration": lambda z: list(z),
    "cast": lambda z: z.float().cpu(),
    "sampling": lambda z: torch.distributions.Categorical(logits=z).entropy(),
    "another subclass": lambda z: (MetaTensor(torch.ones(CLASSES)) * z).as_tensor(),
    "made a subclass": lambda z: MetaTensor(z).as_tensor(),
    "parameter": lambda z: torch.nn.Parameter(z.detach()) * 1,
    "vmap": lambda z: torch.vmap(torch.sin)(z.detach()),
    "as out": lambda z: torch.ones(z.shape, dtype=z.dtype, out=z.detach()) + z,
    "facts": lambda z: np.array(
        [*z.shape, *z.stride(), z.requires_grad, z.is_leaf, z.nbytes, z._version, len(z)]
    ),
    **{f.__name__: f for f in (saved, through_numpy, through_a_view, given_other_data)},
    **{f.__name__: f for f in (as_the_data_of_another, in_inference_mode, with_an_attribute)},
}


def optimiser_step(model):
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()


def step_by_hand(model):
    for weight in model.head.parameters():
        weight.data -= weight.grad


@pytest.mark.parametrize("update", [None, optimiser_step, step_by_hand])
@pytest.mark.parametrize("use", USES)
def test_a_use_gives_plain_codes_values(use, update):
    found = []
    for model, call in pair():
        loss, logits = call(X)
        assert isinstance(logits, torch.Tensor)
        if update:
            loss.backward()
            update(model)
        found.append(USES[use](logits))
    assert_same(*found)


def test_logits_that_are_never_read_are_never_made_and_leave_nothing_behind():
    _, (model, lean) = pair()
    earlier = sources._held_weights.copy()
    gc.disable()
    try:
        with tensors_made() as widths:
            for _ in range(3):
                loss, logits = lean(X)
                loss.backward()
                optimiser_step(model)
        memory = weakref.ref(logits.memory)
        del loss, logits
        assert (widths, memory(), sources._held_weights - earlier) == ([], None, set())
    finally:
        gc.enable()


def test_under_a_budget_the_optimisers_step_still_keeps_the_old_logits():
    found = []
    for model, call in pair(max_bytes="1GiB"):
        loss, logits = call(X)
        loss.backward()
        optimiser_step(model)
        found.append(logits)
    assert_same(*found)


def test_reading_them_after_a_write_that_nothing_sees_raises():
    _, (model, lean) = pair()
    _, logits = lean(X)
    model.head.weight.data[3, 1] += 1
    with pytest.raises(RuntimeError, match=r"Read it before.*`LanguageModel.head.weight`"):
        logits.tolist()


def test_a_write_that_a_later_call_makes_is_seen():
    found = []
    for model, call in pair():
        _, logits = call(X)
        model.finish = call.finish = lambda m, _: m.head.weight.detach().mul_(2)
        with torch.no_grad():
            call(X)
        found.append(logits)
    assert_same(*found)


def retained(loss, logits):
    logits.retain_grad()
    loss.backward()
    return logits.grad


def read_and_then_hooked(loss, logits):
    seen = [logits.detach().numpy().copy()]
    logits.register_hook(seen.append)
    (loss + logits.flip(1)[0, 0].sum()).backward()
    return seen


def hook_of_its_node(loss, logits):
    seen = []
    logits.grad_fn.register_prehook(seen.append)
    loss.backward()
    return seen


def twice(loss, logits):
    loss.backward(retain_graph=True)
    (2 * loss + logits.logsumexp(-1).sum()).backward()


def scripted(loss, logits):
    source = "def f(x):\n    return x.tanh().logsumexp(-1).sum()\n"
    torch.jit.CompilationUnit(source).f(logits).backward()


def weights_behind(loss):
    found, waiting = {}, [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        waiting += [each for each, _ in node.next_functions if each is not None]
        if hasattr(node, "variable"):
            found[node.variable.shape] = node.variable
    return found[WIDTH, WIDTH]


GRADIENTS = {
    "grad": lambda loss, logits: torch.autograd.grad(loss, logits),
    "inputs": lambda loss, logits: (loss.backward(inputs=[logits]), logits.grad)[1],
    "given": lambda loss, logits: logits.backward(torch.ones_like(logits)),
    "leaf": lambda _, z: torch.autograd.grad(loss_of(x := z.detach().requires_grad_()), x),
    "batched": lambda loss, z: torch.autograd.grad(
        loss, weights_behind(loss), torch.ones(2).double(), is_grads_batched=True
    ),
    "compiled": lambda _, z: torch.compile(loss_of, backend="aot_eager")(z).backward(),
    **{f.__name__: f for f in (retained, read_and_then_hooked, hook_of_its_node, twice, scripted)},
}


@pytest.mark.parametrize("use", GRADIENTS)
def test_their_gradient_is_plain_codes(use):
    found = [
        [GRADIENTS[use](*call(X)), [each.grad for each in model.parameters()]]
        for model, call in pair()
    ]
    assert_same(*found)


def test_a_write_to_logits_that_autograd_has_saved_raises_as_in_plain_code():
    for _, call in pair():
        _, logits = call(X)
        loss = logits.logsumexp(-1).sum()
        logits.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()
