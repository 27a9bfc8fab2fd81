"""Checks of whole dense layers through the kernels, shared by the interpreter and a GPU."""

import contextlib
from unittest import mock

import torch
from hypothesis import strategies as st
from torch import nn

from slimskip.backends.kernels.runtime.launch import name_of
from slimskip.backends.torch.dense.kernels.recording import Recording
from slimskip.layers.torch import DenseBlock, Transition
from tests.support import dense_cases as cases
from tests.support.on_torch.dense_tools import in_mode, norms_of, randomise, relative_error, step

LAYOUTS = ["usual", "channels last", "strided", "cropped"]


@contextlib.contextmanager
def launchers_run():
    """The names of the launchers that run outside a first-use check."""
    names, run = [], Recording.run

    def spy(self, tensors, sizes, watch=None):
        if watch is None:
            names.extend(".".join(name_of(each).split(".")[-2:]) for each in self.launchers)
        return run(self, tensors, sizes, watch)

    with mock.patch.object(Recording, "run", spy):
        yield names


def laid_out(x, layout):
    if layout == "channels last":
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "strided":
        return torch.stack([x, x * torch.nan], -1)[..., 0]
    if layout == "cropped":
        return nn.functional.pad(x, (1, 2), value=torch.nan)[..., 1:-2]
    return x


def draw_case(data, kind):
    """A float32 module with odd options and children, and an input."""
    shape = data.draw(cases.shapes())
    dims = len(shape) - 2
    torch.manual_seed(0)
    if kind is DenseBlock:
        mode = data.draw(st.sampled_from(["lean", "fast"]))
        options = data.draw(cases.block_options(dims))
        module = DenseBlock(shape[1], spatial_dims=dims, mode=mode, **options)
    else:
        outputs, options = data.draw(st.integers(1, 5)), data.draw(cases.stage_options())
        module = Transition(shape[1], outputs, spatial_dims=dims, **options)
    for norm in norms_of(randomise(module)):
        norm.train(data.draw(st.sampled_from([True, True, False])))
        norm.eps = data.draw(st.sampled_from([0.01, 0.1]))
    for parameter in module.parameters():
        parameter.requires_grad_(data.draw(st.sampled_from([True, True, True, False])))
    return module, torch.randn(shape), data.draw(st.sampled_from(LAYOUTS))


def assert_matches_plain(module, x, layout, tolerance=2e-4):
    """Against plain mode: in float64, unless dropout has to draw the same masks."""
    drops = any(isinstance(each, nn.Dropout) and each.p for each in module.modules())
    dtype = x.dtype if drops else torch.float64
    expected = step(in_mode(module, "plain").to(dtype), laid_out(x.to(dtype), layout))
    with launchers_run() as names:
        found = step(module, laid_out(x, layout))
    assert any(name.startswith("activation.settle") for name in names)
    largest = max(float(each.abs().max()) for each in expected.values() if each is not None)
    for name, wanted in expected.items():
        assert (found[name] is None) == (wanted is None), name
        if wanted is not None:
            # A gradient that is 0 in theory is the difference of larger terms.
            slack = tolerance * (float(wanted.abs().max()) + largest / 100)
            torch.testing.assert_close(
                found[name].double(),
                wanted.double(),
                rtol=0,
                atol=slack,
                msg=lambda m, n=name: n + m,
            )


def network(growth=4, channels=8, **options):
    torch.manual_seed(0)
    wide = channels + 2 * growth
    blocks = [DenseBlock(channels, 2, growth, **options), Transition(wide, channels)]
    return randomise(nn.Sequential(*blocks, DenseBlock(channels, 1, growth, **options)))


def assert_as_accurate_as_plain(model, x, how, dtype):
    """`how` is "autocast", "autocast with a half input" or "half weights"."""
    x = x.to(dtype).float() if how == "autocast" else x.to(dtype)
    if how == "half weights":
        model.to(dtype)
    exact = step(in_mode(model, "plain").double(), x.double())

    def run(module):
        autocast = torch.autocast(x.device.type, dtype, enabled=how != "half weights")
        return step(module, x, autocast(module.forward))

    plain = run(in_mode(model, "plain"))
    with launchers_run() as names:
        lean = run(model)
    assert "pointwise.backward" in names
    assert [each.dtype for each in lean.values()] == [each.dtype for each in plain.values()]

    def error(found, prefix):
        names = [name for name in exact if name.startswith(prefix)]
        return relative_error(*(torch.cat([r[n].flatten() for n in names]) for r in (found, exact)))

    for prefix in ("output", "d input", "d 0", "d 1", "d 2", "0.", "1."):
        limit = 2.5 * error(plain, prefix) + 4 * torch.finfo(dtype).eps
        assert error(lean, prefix) <= limit, prefix
