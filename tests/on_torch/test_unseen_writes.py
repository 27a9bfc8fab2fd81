"""A write between forward and backward gives plain code's gradient, or an error with a name."""

import contextlib
import ctypes
import pickle
import sys
import types
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import slimskip
from slimskip.backends.torch import checksums, internals
from slimskip.backends.torch.replay import recording, storages, values
from slimskip.backends.torch.replay.holding import probation, seals
from slimskip.conversion import report
from slimskip.layers.torch import (
    DenseBlock,
    Edge,
    LinearCrossEntropy,
    Node,
    SkipGraph,
    SkipSum,
    Transition,
)
from tests.support.comparing import assert_same
from tests.support.on_torch.writes import WRITES

pytestmark = pytest.mark.filterwarnings("ignore:Recomputing saves less")
ROWS, WIDTH = 96, 48  # in float64, a batch and a weight are both too large to be copied
UNSEEN = [name for name in WRITES if name != "through_a_view"]
WRAPPERS = {"plan": slimskip.convert, "region": lambda model: SkipSum([model], gate=None)}


def mlp():
    return nn.Sequential(*(m for _ in range(3) for m in (nn.Linear(WIDTH, WIDTH), nn.GELU())))


def batch():
    return torch.randn(ROWS, WIDTH, dtype=torch.float64)


class Model(nn.Module):
    def __init__(self, run, **buffers):
        super().__init__()
        self.run, self.body, self.head = run, mlp(), mlp()
        self.project = nn.Linear(WIDTH, WIDTH, bias=False)
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, x):
        return self.run(self, x)


def train(make, wrap, step):
    torch.manual_seed(0)
    model = make().double()
    call, found = wrap(model), []
    for _ in range(3):
        model.zero_grad()
        step(call, model)
        found.append([weight.grad for weight in model.parameters()])
    return found, model.state_dict()


def one_pass(call, _):
    call(batch()).sum().backward()


def assert_as_plain(make, wrap, step):
    assert_same(train(make, wrap, step), train(make, lambda model: model, step), None)


@contextlib.contextmanager
def as_on_an_accelerator():
    """There no checksum is compared before the backward pass ends."""
    with (
        mock.patch.object(seals, "can_compare_at_once", lambda _: False),
        mock.patch.object(values, "can_compare_at_once", lambda _: False),
    ):
        yield


# C++


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("by_marks", [False, True])
def test_an_extension_that_starts_to_edit_in_a_later_step(wrapper, by_marks, monkeypatch):
    def run(model, x):
        hidden = model.project(x) + 1
        model.steps += 1
        if model.steps > 1:
            ctypes.c_double.from_address(internals.address_of(hidden)).value = 9.0
        return model.head(hidden.sin())

    extension = types.ModuleType("extension")
    extension.__file__ = torch._C.__file__  # it is linked as one is
    monkeypatch.setitem(sys.modules, "extension", extension)
    monkeypatch.setattr(probation, "takes_marks", lambda _: by_marks)
    probation._is_extension_among.cache_clear()
    assert_as_plain(lambda: Model(run, steps=torch.tensor(0)), WRAPPERS[wrapper], one_pass)
    probation._is_extension_among.cache_clear()


def test_the_usual_libraries_are_not_taken_for_extensions():
    pytest.importorskip("torchvision")
    assert not probation.is_extension_loaded()


# Results

FEATURES = {
    "made again": lambda m, x: m.project(x),
    "with a counter of its own": lambda m, x: m.project(x.view(2, -1, WIDTH)).flatten(0, 1),
    "kept": lambda m, x: x.index_add(0, torch.arange(ROWS), m.project(x)),
}


def two_results(features):
    def run(model, x):
        found = FEATURES[features](model, model.body(x))
        return found, model.head(found + x)

    return lambda: Model(run)


def editing_a_result(write):
    def step(call, _):
        features, logits = call(batch())
        write(features)
        (features.mean() + logits.square().mean()).backward()

    return step


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("features", FEATURES)
def test_a_result_may_be_edited(features, write):
    assert_as_plain(two_results(features), slimskip.convert, editing_a_result(WRITES[write]))


@pytest.mark.parametrize("features", FEATURES)
def test_an_ordinary_edit_of_a_result_needs_no_checksum(features):
    with as_on_an_accelerator():
        step = editing_a_result(lambda x: x.div_(0.07))
        assert_as_plain(two_results(features), slimskip.convert, step)


def hooks(pack):
    return torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x)


HOOKS = {
    "none": contextlib.nullcontext,
    "sharing": lambda: hooks(lambda x: x.detach()),
    "copying": lambda: hooks(lambda x: x.detach().clone()),
}


@pytest.mark.parametrize("write", UNSEEN)
@pytest.mark.parametrize("where", ["inside", "between"])
@pytest.mark.parametrize("kind", HOOKS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_saved_tensor_that_is_edited_and_dropped(wrapper, kind, where, write):
    taps = []

    def run(model, x):
        taps.append(model.body(x).tanh())
        result = model.head(taps[-1] + 1)
        if where == "inside":
            WRITES[write](taps.pop())
        return result

    def step(call, _):
        with HOOKS[kind]():
            loss = call(batch()).square().mean()
        if where == "between":
            WRITES[write](taps.pop())
        loss.backward()

    assert_as_plain(lambda: Model(run), WRAPPERS[wrapper], step)


# Weights and arguments


def shifted():
    return Model(lambda model, x: model.head(model.body(x + 1)))


@pytest.mark.parametrize("device", [contextlib.nullcontext, as_on_an_accelerator])
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_changed_weight_or_argument_is_named(wrapper, write, device):
    model, x = shifted().double(), batch()
    call = WRAPPERS[wrapper](model)
    targets = {r"`Model\.body\.0\.weight`": model.body[0].weight}
    if wrapper == "plan":  # a skip layer gives a branch like this one a copy of its input
        targets[r"shape \(96, 48\)"] = x
    for name, target in targets.items():
        with device():
            call(x).sum().backward()
            loss = call(x).sum()
            WRITES[write](target)
            with pytest.raises(RuntimeError, match=f"inplace operation.*{name}"):
                loss.backward()


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_small_weight_may_change(wrapper, write):
    def step(call, model):
        loss = call(batch()).square().sum()
        WRITES[write](model.body[0].bias)
        loss.backward()

    assert_as_plain(shifted, WRAPPERS[wrapper], step)


def test_a_fused_optimiser_between_two_backward_passes_is_found():
    model = nn.Sequential(nn.Embedding(100, WIDTH), mlp())
    optimiser = torch.optim.AdamW(model[0].parameters(), fused=True)
    lean = slimskip.convert(model)
    y = lean(torch.randint(100, (ROWS,)))
    y.mean().backward(retain_graph=True)
    optimiser.step()
    with pytest.raises(RuntimeError, match=r"`Sequential\.0\.weight`"):
        y.square().mean().backward()


def test_an_optimiser_may_step_during_backward():
    def make():
        model = shifted().double()
        for weight in model.parameters():
            optimiser = torch.optim.SGD([weight], 0.1, fused=True)
            weight.register_post_accumulate_grad_hook(lambda _, own=optimiser: own.step())
        return model

    for device in (contextlib.nullcontext, as_on_an_accelerator):
        with device():
            assert_as_plain(make, slimskip.convert, one_pass)


def test_a_write_that_a_later_call_copies_is_still_found():
    model = Model(lambda m, x: m.body(x + m.bank.mul_(1)), bank=batch()).double()
    lean = slimskip.convert(model)
    loss = lean(batch()).sum()
    model.bank.data.add_(1)
    lean(batch())
    with pytest.raises(RuntimeError, match=r"`Model\.bank`"):
        loss.backward()


def test_a_change_under_hooks_matters_only_if_they_do_not_copy():
    def step(kind):
        def run(call, _):
            with HOOKS[kind]():
                loss = call(x := batch()).square().sum()
            x.data.zero_()
            loss.backward()

        return run

    assert_as_plain(shifted, slimskip.convert, step("copying"))
    with pytest.raises(RuntimeError, match=r"\(96, 48\)"):
        train(shifted, slimskip.convert, step("sharing"))


def test_an_accelerator_is_waited_for_once(monkeypatch):
    loss = slimskip.convert(shifted().double())(batch()).sum()
    monkeypatch.setattr(torch, "equal", equal := mock.Mock(wraps=torch.equal))
    with as_on_an_accelerator():
        loss.backward()
    assert equal.call_count == 1


def test_a_few_rows_of_a_large_table_are_kept_and_not_checked(monkeypatch):
    def step(call, model):
        loss = call(torch.randint(2000, (ROWS,))).square().sum()
        model[0].weight.data.mul_(0.5)
        loss.backward()

    def make():
        return nn.Sequential(nn.Embedding(2000, WIDTH), mlp())

    monkeypatch.setattr(recording, "_LARGE_TABLE", 1 << 18)
    assert_as_plain(make, slimskip.convert, step)
    step(lean := slimskip.convert(model := make()), model)
    assert recording.LOOKED_UP in dict(report(lean).plan.kept)


# Buffers

SMALL_BUFFERS = {
    "whole": lambda: (x := torch.randn(WIDTH).double(), x),
    "a part of it is read": lambda: (x := torch.randn(4, WIDTH).double(), x[-1]),
    "a column is read": lambda: (x := torch.randn(WIDTH, 4).double(), x[:, 0]),
    "it is a part of a large one": lambda: (x := batch()[5], x),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("buffer", SMALL_BUFFERS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_small_buffer_may_change_at_any_time(wrapper, buffer, write):
    def make():
        whole, read = SMALL_BUFFERS[buffer]()

        def run(model, x):
            x = model.body(x + read)
            WRITES[write](model.whole)
            return model.head(x + read)

        return Model(run, whole=whole)

    def step(call, model):
        loss = call(batch()).square().sum()
        WRITES[write](model.whole)
        loss.backward()

    assert_as_plain(make, WRAPPERS[wrapper], step)


CHANGES = {name: write for name, write in WRITES.items() if name != "by_address"} | {
    "other data": lambda x: setattr(x, "data", batch()),
    "other storage": lambda x: x.set_(batch()),
    "transposed and back": lambda x: x.t_().mul_(0.5).t_(),
    "as a result": lambda x: torch.add(batch(), 1, out=x.data),
    "in a list": lambda x: torch._foreach_mul_([x.data], 0.5),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_model_may_change_a_large_buffer(wrapper, change, mode):
    def run(model, x):
        x = model.body(x + model.bank)
        with contextlib.nullcontext() if change in WRITES else torch.inference_mode(False):
            CHANGES[change](model.bank)
        return model.head(x + model.bank)

    def step(call, _):
        loss = call(batch()).square().sum()
        with mode():
            call(batch())
        loss.backward()

    assert_as_plain(lambda: Model(run, bank=batch()), WRAPPERS[wrapper], step)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_small_buffer_that_grows(wrapper):
    def run(model, x):
        for rows in (1, ROWS):
            x = model.body(x + model.bank.resize_(rows, WIDTH).copy_(batch()[:rows]))
        return x

    assert_as_plain(lambda: Model(run, bank=torch.zeros(1)), WRAPPERS[wrapper], one_pass)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_large_mask_that_numpy_fills_again_and_again(wrapper):
    def run(model, x):
        array = (mask := torch.zeros(x.shape, dtype=x.dtype)).numpy()
        for row, layer in enumerate(model.body):
            array[row] = 1
            x = layer(x + mask)
            array[row] = 0
        return x

    assert_as_plain(lambda: Model(run), WRAPPERS[wrapper], one_pass)


def test_a_call_without_gradients_is_watched_only_while_a_backward_is_due(monkeypatch):
    monkeypatch.setattr(storages, "_all_readers", set())  # an earlier test's graph may live on
    modes = []
    model = Model(lambda m, x: (modes.append(internals.mode_count()), m.body(x))[1]).double()
    lean = slimskip.convert(model)
    loss = lean(batch()).sum()
    torch.no_grad()(lean)(batch())
    loss.backward()
    torch.no_grad()(lean)(batch())
    assert modes == [1, 1, 0]


def test_the_methods_that_report_an_access_can_still_be_pickled():
    slimskip.convert(shifted().double())(batch())
    assert pickle.loads(pickle.dumps(torch.Tensor.numpy))(torch.ones(1)) == 1


# Hand-written passes


def folded():
    adapter = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    return SkipGraph(["x"], ["y"], {"y": Node(nn.Identity(), [Edge("x", adapter)])})


def first(model, kind):
    return next(each for each in model.modules() if isinstance(each, kind))


class RowLosses(nn.Module):
    def __init__(self):
        super().__init__()
        self.loss = LinearCrossEntropy(nn.Linear(6, 5))

    def forward(self, x):
        return self.loss(x, torch.ones(x.shape[:-1], dtype=torch.long), reduction="none")


FUSED = {
    "a weight of the head": (RowLosses, nn.Linear, "bias"),
    "the input of the head": (RowLosses, None, "input"),
    "a weight of a DenseBlock": (lambda: DenseBlock(4, 2, 3), nn.BatchNorm2d, "bias"),
    "the output of a DenseBlock": (lambda: DenseBlock(4, 2, 3), None, "output"),
    "a weight of a Transition": (lambda: Transition(4, 3), nn.Conv2d, "weight"),
    "the input of a Transition": (lambda: Transition(4, 3), None, "input"),
    "the input of a skip layer's adapter": (folded, None, "input"),
}


@pytest.mark.parametrize("write", UNSEEN)
@pytest.mark.parametrize("subject", FUSED)
def test_a_fused_layer_finds_what_has_changed(subject, write):
    make, kind, name = FUSED[subject]
    layer, x = make(), torch.randn(2, 4, 6, 6)
    for weight in layer.parameters():
        nn.init.normal_(weight)
    layer(x).sum().backward()
    loss = (y := layer(x)).sum()
    WRITES[write](getattr(first(layer, kind), name) if kind else {"input": x, "output": y}[name])
    with pytest.raises(RuntimeError, match=f"a change to {subject}"):
        loss.backward()


# Checksums

DTYPES = [torch.uint8, torch.bfloat16, torch.float32, torch.float64, torch.complex128]
VIEWS = [lambda x: x, lambda x: x.T, lambda x: x[1:, 1::2], lambda x: x[-1, 1:].expand(3, -1)]


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.sampled_from(DTYPES), st.sampled_from(VIEWS), st.randoms(use_true_random=True))
def test_a_checksum_shows_each_bit_a_swap_and_a_change_of_sign(dtype, view, rng):
    torch.manual_seed(rng.randrange(2**32))
    x = view((99 * torch.rand(rng.randint(2, 40), rng.randint(2, 40)) + 1).to(dtype))
    one, other = (tuple(map(rng.randrange, x.shape)) for _ in range(2))
    original = x.clone()
    expected = [checksums.checksum(each) for each in (original, x)]

    def changed():
        return checksums.differing(expected, [checksums.checksum(each) for each in (original, x)])

    def flip():
        x[one].unsqueeze(0).view(torch.uint8)[rng.randrange(x.itemsize)] ^= 1 << rng.randrange(8)

    def swap():
        x[one], x[other] = original[other], original[one]

    rows = x if x.stride(0) else x[0]
    for change in (flip, swap, rows.neg_):
        change()
        assert changed() == ([] if change is swap and torch.equal(x, original) else [1])
        rows.copy_(original if x.stride(0) else original[0])
        assert changed() == []
