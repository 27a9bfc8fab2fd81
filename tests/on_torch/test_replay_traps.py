"""Code that cannot be run twice, or that writes where torch does not look, gets plain's bits."""

import contextlib
import ctypes
import itertools
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import slimskip
from slimskip.backends.torch import internals
from slimskip.backends.torch.replay.regions import recompute
from slimskip.layers.torch import Recompute, SkipSum
from tests.support.comparing import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Recomputing saves less")
WIDTH = 8


class Around(nn.Module):
    """`middle(self, x)`, between layers that are worth recomputing."""

    def __init__(self, middle, **parts):
        super().__init__()
        self.middle = middle
        self.before, self.after = (
            nn.Sequential(*(m for _ in range(3) for m in (nn.Linear(WIDTH, WIDTH), nn.GELU())))
            for _ in range(2)
        )
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.after(self.middle(self, self.before(x)))


def scale_unseen(tensor, factor, address_of=internals.address_of):
    """As a C++ kernel writes: through an address that Python never sees."""
    memory = (ctypes.c_float * tensor.numel()).from_address(address_of(tensor))
    np.ctypeslib.as_array(memory)[:] *= factor


class Raw(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, way):
        x = x.clone() if way == "copy" else x
        scale_unseen(x, 3)
        if way == "dirty":
            ctx.mark_dirty(x)
        if way == "saved":
            ctx.save_for_backward(x)
            return torch.ones(x.shape)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * (ctx.saved_tensors or [1])[0], None


def raw(way):
    def middle(_, x):
        x = x + 1
        earlier = (x + 2).sin()
        return Raw.apply(x, way).sin() + earlier

    return lambda: Around(middle)


def write_of_an_extension(_, x):
    earlier = (x + 2).sin()
    scale_unseen(x, 3)
    return x.sin() + earlier


def write_of_triton_that_starts_late(model, x):
    scale_unseen(x, 1 + next(model.calls) // 2, lambda x: x.data_ptr())
    return x.sin()


def write_through_dlpack(_, x):
    np.from_dlpack(x.detach())[0] = 7
    return x.sin()


def numpy_edits_what_was_saved(_, x):
    result = (saved := x.tanh()) + 1
    saved.detach().numpy()[0] = 0.5
    return result


def blank_filled_unseen(_, x):
    mask = torch.ones(x.shape)
    scale_unseen(mask, 5)
    return (x + mask).sin()


def numpy_writes(_, x):
    mask = (x.detach() > 0).float()
    mask.numpy()[0] = 7
    return (x + mask).sin()


def numpy_buffer_used_again(_, x):
    array = np.ones(WIDTH, "float32")
    shared = torch.from_numpy(array)
    for _ in range(3):
        x = (x + shared).sin()
        array *= 2
    return x


def coverage(model, x):
    for _ in range(3):
        x = (x + model.coverage[: len(x), :WIDTH]).softmax(1)
        model.coverage[: len(x), :WIDTH] += x.detach()
    return x


def tapped():
    model = Around(lambda m, x: x * m.tap.sigmoid())
    model.before[0].register_forward_hook(lambda _, __, output: setattr(model, "tap", output))
    return model


def attention(_, x):
    with sdpa_kernel(SDPBackend.MATH):
        x = x.view(2, 2, -1, WIDTH)
        return functional.scaled_dot_product_attention(x, x, x, dropout_p=0.2).view(-1, WIDTH)


def other_default_dtype(_, x):
    torch.set_default_dtype(torch.float64)
    try:
        return (x + torch.arange(WIDTH) / 3).sin().float()
    finally:
        torch.set_default_dtype(torch.float32)


def without_onednn(model, x):
    torch.backends.mkldnn.enabled = False
    try:
        return model.conv(x.view(4, 4, -1, WIDTH)).sin().view(-1, WIDTH)
    finally:
        torch.backends.mkldnn.enabled = True


def switched(switch, middle):
    def run(_, x):
        with switch():
            return middle(x)

    return lambda: Around(run)


@contextlib.contextmanager
def calling_with(setter, inside, outside):
    setter(inside)
    try:
        yield
    finally:
        setter(outside)


def long_sum(x):
    return (x * 1e-3 * x.repeat(99, 9).sum()).sin()


def complex_inverse(_, x):
    return torch.linalg.pinv(torch.complex(x, x.flip(0))).imag.T.sin()


def under_autocast(model, x):
    with torch.autocast("cpu"):
        return model.linear(model.linear(x).sin()).float()


@torch.library.custom_op("slimskip_tests::gram", mutates_args=())
def gram(x: torch.Tensor) -> torch.Tensor:
    return x.T @ x


def autocast_inside_ops(model, x):
    with torch.autocast("cpu"):
        return (model.bilinear(x, x.sin()) + gram(x.detach())[0] + x.pinverse().T).sin()


def default_device(_, x):
    with torch.device("cpu"):
        return (x + torch.arange(WIDTH)).sin()


def scripted():
    with warnings.catch_warnings(action="ignore"):
        norm = torch.jit.script(nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH)))
    return calling(norm)


def calling(module, reshape=lambda x: x):
    def middle(model, x):
        result = model.part(reshape(x))
        return (result[0] if isinstance(result, tuple) else result).reshape(x.shape)

    return Around(middle, part=module)


def compiled():
    torch.compiler.reset()
    layer = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
    layer.compile(backend="aot_eager", fullgraph=True)
    return calling(layer)


def packed(model, x):
    sequences = nn.utils.rnn.pack_sequence(list(x.split([40, 24])))
    return model.part(sequences)[0].data


def inner_gradient(_, x):
    return torch.autograd.grad(x.sin().square().sum(), x, create_graph=True)[0]


def condition(model, x):
    scale = model.before[0].bias * 2
    return torch.cond(x.sum() > 0, lambda x: x.sin() * scale, lambda x: x.cos() * scale, (x,))


def cube(x):
    return x.view(4, WIDTH, -1)


CASES = {
    **{f"raw write, {way}": raw(way) for way in ("copy", "dirty", "returned", "saved")},
    "raw write to a blank": lambda: Around(blank_filled_unseen),
    "write of an extension": lambda: Around(write_of_an_extension),
    "late write": lambda: Around(write_of_triton_that_starts_late, calls=itertools.count()),
    "write through DLPack": lambda: Around(write_through_dlpack),
    "NumPy edits what was saved": lambda: Around(numpy_edits_what_was_saved),
    "NumPy writes": lambda: Around(numpy_writes),
    "NumPy buffer": lambda: Around(numpy_buffer_used_again),
    "small coverage": lambda: Around(coverage, coverage=torch.zeros(64, WIDTH)),
    "large coverage": lambda: Around(coverage, coverage=torch.zeros(99, 99)),
    "hook sets an attribute": tapped,
    "attention kernel": lambda: Around(attention),
    "default dtype": lambda: Around(other_default_dtype),
    "default device": lambda: Around(default_device),
    "oneDNN off": lambda: Around(without_onednn, conv=nn.Conv2d(4, 4, 3, padding=1)),
    "GELU without oneDNN": switched(
        lambda: torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), functional.gelu
    ),
    "other threads": switched(
        lambda: calling_with(torch.set_num_threads, 3, torch.get_num_threads()), long_sum
    ),
    "no denormals": switched(
        lambda: calling_with(torch.set_flush_denormal, True, False),
        lambda x: (x * 1e-38 * 1e38).sin(),
    ),
    "complex inverse": lambda: Around(complex_inverse),
    "autocast": lambda: Around(under_autocast, linear=nn.Linear(WIDTH, WIDTH)),
    "autocast inside ops": lambda: Around(autocast_inside_ops, bilinear=nn.Bilinear(*[WIDTH] * 3)),
    "scripted": scripted,
    "compiled": compiled,
    "lazy": lambda: calling(nn.LazyBatchNorm1d()),
    "instance statistics": lambda: calling(
        nn.InstanceNorm1d(WIDTH, track_running_stats=True), cube
    ),
    "spectral norm": lambda: calling(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))),
    "LSTM": lambda: calling(nn.LSTM(WIDTH, WIDTH, 2, dropout=0.3), lambda x: cube(x).mT),
    "RReLU": lambda: calling(nn.RReLU()),
    "vmap": lambda: Around(lambda m, x: torch.func.vmap(m.after)(x)),
    "forward mode": lambda: Around(lambda m, x: torch.func.jvp(m.after, (x,), (x,))[1]),
    "LSTM cell": lambda: calling(nn.LSTMCell(WIDTH, WIDTH)),
    "packed GRU": lambda: Around(packed, part=nn.GRU(WIDTH, WIDTH)),
    "sparse": lambda: Around(lambda _, x: torch.sparse.mm(torch.eye(64).to_sparse(), x.sin())),
    "Fourier": lambda: Around(lambda _, x: torch.fft.irfft(torch.fft.rfft(x).conj() * 2)),
    "branch on data": lambda: Around(lambda _, x: x.sin() if x[0, 0] > x[1, 0] else x.exp() + x),
    "cond": lambda: Around(condition),
    "inner gradient": lambda: Around(inner_gradient),
    "inner checkpoint": lambda: Around(lambda m, x: checkpoint(m.after, x, use_reentrant=False)),
    "reentrant checkpoint": lambda: Around(lambda m, x: checkpoint(m.after, x, use_reentrant=True)),
    "subclass": lambda: Around(
        lambda m, x: m.conv(MetaTensor(cube(x)).sin()).sin().as_tensor().view_as(x),
        conv=nn.Conv1d(WIDTH, WIDTH, 1),
    ),
}
WRAPPERS = {
    "plan": Recompute,
    "region": lambda model: SkipSum([model], gate=None),
}


def train(make, wrap, surround=contextlib.nullcontext):
    torch.manual_seed(0)
    model = make()
    call, seen = wrap(model), []
    for _ in range(3):
        with surround():  # two forward passes, so the second writes what the first has read
            outputs = [call(torch.randn(64, WIDTH)) for _ in range(2)]
        (outputs[0] * outputs[1]).sum().backward()
        seen += outputs
    return seen, [weight.grad for weight in model.parameters()], model.state_dict(), torch.rand(1)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("case", CASES)
def test_the_same_bits_as_plain(case, wrapper):
    assert_same(
        train(CASES[case], WRAPPERS[wrapper]), train(CASES[case], lambda model: model), None
    )


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("case", ["small coverage", "large coverage", "spectral norm", "RReLU"])
def test_state_under_hooks_that_do_not_copy(case, wrapper):
    found = train(CASES[case], WRAPPERS[wrapper], torch.autograd.graph.save_on_cpu)
    assert_same(found, train(CASES[case], lambda model: model), None)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_changes_between_the_passes_do_not_reach_the_gradient(wrapper):
    def run(wrap):
        torch.manual_seed(0)
        model = calling(nn.Sequential(nn.Dropout(), nn.Linear(WIDTH, WIDTH)))
        model.middle, model.shift = (lambda m, x: (m.part(x) + m.shift).sin()), torch.ones(WIDTH)
        x = torch.randn(WIDTH, WIDTH, requires_grad=True)
        loss = wrap(model.requires_grad_(False))(x).sum()
        model.requires_grad_(True).eval().shift.add_(1)
        thread = threading.Thread(target=loss.backward)
        thread.start(), thread.join()
        return x.grad

    assert_same(run(WRAPPERS[wrapper]), run(lambda model: model), None)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_logged_statistic_keeps_no_earlier_input_alive(wrapper):
    model = Around(lambda m, x: (setattr(m, "energy", x.square().mean()), x)[1])
    call, inputs = WRAPPERS[wrapper](model), []
    for _ in range(5):
        x = torch.randn(1000, WIDTH)
        inputs.append(weakref.ref(x.untyped_storage()))
        call(x).sum().backward()
    assert [storage() for storage in inputs[:-1]] == [None] * 4


def test_a_region_that_has_to_keep_most_of_its_activations_warns():
    layer = SkipSum(
        [Around(lambda _, x: Raw.apply(x.repeat(1, 99), "copy").sin().view(-1, 99, WIDTH).sum(1))]
    )
    with pytest.warns(slimskip.SlimskipWarning, match="kept instead.*register_replayable.Raw"):
        layer(torch.randn(1000, WIDTH))


def test_a_later_region_writes_what_an_earlier_one_saved():
    def slope(run):
        x = torch.linspace(0, 1, 9, requires_grad=True)
        y = run(lambda x: (x * 2).tanh(), [], x)
        y = run(lambda y: (y.data.mul_(0.5), y + 1)[1], [], y)
        return torch.autograd.grad(y.sum(), x)

    assert_same(slope(recompute), slope(lambda function, _, x: function(x)), None)
