"""Users' autograd functions and other libraries' ops: replayed where that is safe, else kept."""

import contextlib
import ctypes
import itertools
import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import slimskip
from slimskip import SlimskipWarning, convert
from slimskip.backends.algorithms.planning import forecast
from slimskip.backends.torch import internals
from slimskip.backends.torch.replay.custom import kernels
from slimskip.backends.torch.replay.holding import seals
from slimskip.conversion import register_replayable, report
from slimskip.layers.torch import SkipSum
from tests.support.comparing import assert_same

ROWS, WIDTH, DEPTH = 512, 32, 12
ACTIVATION = ROWS * WIDTH * 4
_names = itertools.count()

pytestmark = pytest.mark.filterwarnings("ignore:Recomputing saves less")
quietly = pytest.mark.filterwarnings("ignore::slimskip.SlimskipWarning")


class Chain(nn.Module):
    def __init__(self, middle):
        super().__init__()
        torch.manual_seed(0)
        self.middle = middle
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))

    def forward(self, x):
        for layer in self.layers:
            hidden = layer(x)
            earlier = (hidden + 1).cos()
            x = x + (self.middle(hidden).sin() + earlier + (hidden + 2).sin()).tanh()
        return x


def raw(tensor):
    """Its memory, as a kernel in C++ has it: with no op, and no call that Python sees."""
    kind = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}[tensor.dtype]
    return np.ctypeslib.as_array((kind * tensor.numel()).from_address(internals.address_of(tensor)))


def function_of(forward, save=True):
    """A new class each time, with a backward that reads what `forward(ctx, x)` returns."""

    def saving(ctx, x):
        result = forward(ctx, x)
        ctx.save_for_backward(*[result] * save)
        return result

    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0].cos() if save else 0.5)

    members = {"forward": staticmethod(saving), "backward": staticmethod(backward)}
    return type("Mine", (Function,), members)


def op_of(kernel):
    op = torch.library.custom_op(
        f"slimskip_tests::op{next(_names)}", kernel, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_autograd(lambda ctx, gradient: gradient * 0.5)
    return op


def step_of(model, surround=contextlib.nullcontext, dtype=torch.float32):
    with surround():
        loss = model(torch.randn(ROWS, WIDTH, dtype=dtype)).square().mean()
    return loss, *torch.autograd.grad(loss, list(model.parameters()))


def train(make, wrap, **options):
    """`make(clock)` gives the middle of each layer. `clock` is a list with the step's number."""
    clock = [0]
    model = wrap(Chain(make(clock)).to(options.get("dtype", torch.float32)))
    random.seed(0), np.random.seed(0)
    found = []
    for clock[0] in range(3):
        found.append(step_of(model, **options))
    return found, torch.rand(1), random.random(), np.random.rand()


def activations_at_peak(model, **options):
    return slimskip.profile(lambda: step_of(model, **options), warmup=1).peak_bytes / ACTIVATION


def by_pointer(ctx, x):
    result = torch.empty_like(x)
    x.data_ptr(), result.data_ptr()  # as Triton asks for them
    np.sin(raw(x), out=raw(result))
    return result


def in_place(ctx, x):
    ctx.mark_dirty(x)
    return x.mul_(0.5)


class WithSetup(Function):
    @staticmethod
    def forward(x, factor=2):
        return (x * factor).sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], output)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] * ctx.saved_tensors[1], None


class Derived(WithSetup):
    pass


def nested(_):
    inner = register_replayable(function_of(by_pointer))
    return function_of(lambda ctx, x: inner.apply(x * 2) + 1).apply


def dirty(_):
    function = function_of(in_place)
    return lambda x: function.apply(x * 2)


REPLAYED = {
    "visible ops": lambda _: function_of(lambda ctx, x: x * x.sigmoid()).apply,
    "identity": lambda _: function_of(lambda ctx, x: x).apply,
    "filled zeros": lambda _: function_of(lambda ctx, x: torch.zeros_like(x).add_(x)).apply,
    "dropout": lambda _: function_of(lambda ctx, x: nn.functional.dropout(x)).apply,
    "in place": dirty,
    "setup_context": lambda _: WithSetup.apply,
    "derived": lambda _: Derived.apply,
    "library op": lambda _: op_of(lambda x: x @ torch.ones(WIDTH, WIDTH, dtype=x.dtype).triu() / 9),
    "library op with a raw kernel": lambda _: op_of(lambda x: by_pointer(None, x)),
    "registered": lambda _: register_replayable(function_of(by_pointer)).apply,
    "registered, inside another": nested,
}


@pytest.mark.parametrize("case", REPLAYED)
def test_it_is_replayed_with_the_same_bits(case):
    make = REPLAYED[case]
    assert_same(*(train(make, x, dtype=torch.float64) for x in (convert, lambda x: x)), None)
    lean = convert(Chain(make([0])))
    assert activations_at_peak(lean) < 0.4 * activations_at_peak(Chain(make([0])))
    assert not report(lean).plan.kept


@pytest.mark.parametrize("case", ["visible ops", "library op", "registered"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast(case, dtype):
    def product(ctx, x):
        return (x @ x[:WIDTH]).float() / WIDTH

    def make(_):
        function = function_of(product)
        call = op_of(lambda x: product(None, x)) if case == "library op" else function.apply
        if case == "registered":
            register_replayable(function)
        return lambda x: call(x.float())

    options = {"surround": lambda: torch.autocast("cpu", dtype)}
    assert_same(train(make, convert, **options), train(make, lambda x: x, **options), None)
    step_of(lean := convert(Chain(make(None))), **options)
    assert not report(lean).plan.kept


@quietly
@pytest.mark.parametrize("case", ["visible ops", "library op", "registered"])
def test_in_a_region_and_under_hooks(case):
    make = REPLAYED[case]
    expected = train(make, lambda x: x)
    assert_same(train(make, lambda model: SkipSum([model], gate=None)), expected, None)
    assert_same(train(make, convert, surround=save_on_cpu), expected, None)
    rounding = saved_tensors_hooks(lambda x: (x.dtype, x.half()), lambda x: x[1].to(x[0]))
    assert_same(train(make, convert, surround=lambda: rounding), expected, 0.05)


def test_the_python_of_a_function_runs_once_and_its_class_is_left_as_it_was():
    calls = []
    function = function_of(lambda ctx, x: (calls.append(1), x.exp())[1])
    before = dict(vars(function)), dict(vars(Derived))
    train(lambda _: lambda x: Derived.apply(function.apply(x)), convert)
    assert len(calls) == 3 * DEPTH and (vars(function), vars(Derived)) == before


def with_state(_):
    mean, calls = torch.zeros(ROWS, WIDTH), itertools.count()
    return lambda ctx, x: x - mean.lerp_(x, 0.1) + next(calls) / 99


def with_own_generator(_):
    generator = torch.Generator().manual_seed(1)
    return lambda ctx, x: x + torch.rand(x.shape, generator=generator)


def edits(what, start):
    def make(clock):
        def forward(ctx, x):
            factor = 0.5 if clock[0] >= start else 1
            if what == "argument":
                raw(x)[:] *= factor
            between = x * 2
            if what == "intermediate":
                raw(between)[:] *= factor
            result = between + 1
            if what == "result":
                raw(result)[:] *= factor
            return result

        return forward

    return make


IMPURE = {
    "torch's generator": lambda _: lambda ctx, x: x + torch.rand_like(x),
    "own generator": with_own_generator,
    "Python's generator": lambda _: lambda ctx, x: x + random.random(),
    "NumPy's generator": lambda _: lambda ctx, x: x + np.random.rand(),
    "edits its argument": edits("argument", 0),
    "edits its argument later": edits("argument", 1),
}
UNSEEN = {
    "state": with_state,
    **{f"{x} from {n}": edits(x, n) for x in ("result", "intermediate") for n in (0, 1, 2)},
}
WAYS = {
    "function": lambda forward: function_of(forward).apply,
    "registered": lambda forward: register_replayable(function_of(forward)).apply,
    "library op": lambda forward: op_of(lambda x: forward(None, x)),
}


@quietly
@pytest.mark.parametrize("case", IMPURE)
@pytest.mark.parametrize("way", WAYS)
def test_what_is_not_pure_still_gives_plain_numbers(way, case):
    def make(clock):
        return WAYS[way](IMPURE[case](clock))

    assert_same(train(make, convert), train(make, lambda x: x), None)


@quietly
@pytest.mark.parametrize("case", UNSEEN)
def test_a_function_with_state_or_unseen_edits_gives_plain_numbers(case):
    def make(clock):
        return function_of(UNSEEN[case](clock)).apply

    assert_same(train(make, convert), train(make, lambda x: x), None)


@quietly
@pytest.mark.parametrize("way", ["registered", "library op"])
def test_a_kernel_that_updates_a_tensor_does_so_once(way):
    def make(_):
        mean = torch.zeros(WIDTH)
        return WAYS[way](lambda ctx, x: x - mean.lerp_(x.mean(0), 0.1))

    assert_same(train(make, convert), train(make, lambda x: x), None)


@quietly
def test_a_library_op_that_calls_a_collective_calls_it_once(process_group):
    def summed(x):
        torch.distributed.all_reduce(result := x.clone())
        done.append(1)
        return result

    done = []
    step_of(lean := convert(Chain(op_of(summed))))
    assert len(done) == DEPTH and "calls a collective" in str(report(lean))


@contextlib.contextmanager
def as_on_an_accelerator():
    with (
        mock.patch.object(kernels, "compares_in_forward", lambda _: False),
        mock.patch.object(seals, "can_compare_at_once", lambda _: internals.backward_pass() == -1),
    ):
        yield


@quietly
@pytest.mark.parametrize("device", [contextlib.nullcontext, as_on_an_accelerator])
@pytest.mark.parametrize("way", ["registered", "library op"])
def test_a_kernel_that_changes_its_ways_raises_once_and_is_then_kept(way, device):
    scale = [1]
    middle = WAYS[way](lambda ctx, x: x * scale[0])
    plain, lean = Chain(middle), convert(Chain(middle))
    with device():
        step_of(lean)
        loss = lean(torch.randn(ROWS, WIDTH)).sum()
        scale[0] = 2
        with pytest.raises(RuntimeError, match=r"`(Mine|.*op\d+)` gives another result"):
            loss.backward()
        found = torch.manual_seed(0) and step_of(lean)
    assert_same(found, torch.manual_seed(0) and step_of(plain), None)


@quietly
@pytest.mark.parametrize("way", ["registered", "library op"])
def test_an_accelerator_finds_a_late_edit_of_an_argument_in_backward(way):
    with as_on_an_accelerator(), pytest.raises(RuntimeError, match="writes to a tensor"):
        train(lambda clock: WAYS[way](edits("argument", 1)(clock)), convert)


def test_a_raw_kernel_is_named_in_one_warning_with_the_remedy():
    lean = convert(Chain(function_of(by_pointer).apply))
    with pytest.warns(SlimskipWarning, match=r"`Mine`.*register_replayable\(Mine\)") as caught:
        for _ in range(3):
            step_of(lean)
    assert len(caught) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_model_s_own_checkpointing_is_named_with_its_switch(reentrant):
    class Checkpointed(Chain):
        def forward(self, x):
            x = self.layers[0](x)
            for layer in self.layers[1:]:
                x = checkpoint(lambda x, layer=layer: layer(x).tanh(), x, use_reentrant=reentrant)
            return x

    with pytest.warns(SlimskipWarning, match="own gradient checkpointing.*_disable") as caught:
        convert(Checkpointed(None))(torch.randn(ROWS, WIDTH)).sum().backward()
    assert "custom" not in str(caught[0].message)


@quietly
def test_what_a_function_holds_on_its_context_is_reported_and_planned_for():
    def holding(ctx, x):
        ctx.held = (None, x)
        return x * 2

    lean = convert(Chain(function_of(holding, save=False).apply))
    peak = activations_at_peak(lean) * ACTIVATION
    assert report(lean).plan.kept == (("`Mine` holds it on its `ctx`", DEPTH * ACTIVATION),)
    assert peak <= report(lean).plan.peak_bytes <= 1.25 * peak


@pytest.mark.parametrize("wrong", [WithSetup.apply, nn.Linear, None])
def test_only_a_function_s_class_can_be_registered(wrong):
    with pytest.raises(TypeError, match=r"subclass of `torch\.autograd\.Function`"):
        register_replayable(wrong)


@quietly
@pytest.mark.parametrize("start", [1, 9])
def test_what_the_plan_keeps_of_a_function_s_insides_is_checked_and_stays_in_the_plan(start):
    def make(clock):
        def forward(ctx, x):
            narrow = x @ torch.eye(WIDTH, 2)
            result = narrow.repeat(1, WIDTH // 2)
            raw(narrow)[:] *= 1 + (clock[0] >= start)
            return result

        return function_of(forward).apply

    with mock.patch.object(forecast, "carry_over", wraps=forecast.carry_over) as carry_over:
        found = train(make, lambda model: convert(model, "fast"))
    assert_same(found, train(make, lambda x: x), None)
    assert carry_over.called == (start == 1)  # which shows that a step differed from the first


class Destroying(Function):
    """Its backward writes the gradient over what it saved, as Liger's kernels do."""

    @staticmethod
    def forward(ctx, x, write):
        ctx.save_for_backward(x)
        ctx.write = write
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        ctx.write(x, gradient * x.cos())
        return x, None


OVERWRITES = {
    "raw": lambda x, new: np.copyto(raw(x), raw(new)),
    "data": lambda x, new: x.data.copy_(new),
}


@quietly
@pytest.mark.parametrize("write", OVERWRITES)
@pytest.mark.parametrize("options", [{}, {"mode": "fast"}, {"max_bytes": 45 * ACTIVATION}])
@pytest.mark.parametrize("surround", [contextlib.nullcontext, save_on_cpu])
def test_a_backward_that_overwrites_what_it_saved_spoils_no_replay(write, options, surround):
    def make(_):
        return lambda x: Destroying.apply(x, OVERWRITES[write])

    found = train(make, lambda model: convert(model, **options), surround=surround)
    assert_same(found, train(make, lambda x: x), None)


@pytest.mark.parametrize("way", WAYS)
def test_a_function_that_works_in_numpy_is_kept_with_a_warning_that_says_so(way):
    def in_numpy(ctx, x):
        return torch.from_numpy(np.sin(x.detach().numpy()))

    def make(_):
        return WAYS[way](in_numpy)

    with pytest.warns(SlimskipWarning, match="shares it with NumPy"):
        assert_same(train(make, convert), train(make, lambda x: x), None)
