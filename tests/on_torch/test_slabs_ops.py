"""Unusual ops between two convolutions give the whole run's numbers, in tiles and in slabs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import EncodecConfig, EncodecModel

import slimskip
from tests.support.comparing import assert_same
from tests.support.on_torch.skip_models import Apply
from tests.support.on_torch.slab_tools import in_slabs

# oneDNN's kernels and channels-last tiles are for float32 alone.
TOLERANCE = 1e-4


class OverRows(nn.Module):
    """A recurrent layer reads each row."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        rows, _ = self.layer(x[0].permute(2, 1, 0))
        return rows.permute(2, 1, 0)[None]


class Gate(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        return x * self.norm(x.mean((2, 3)))[..., None, None]


def as_pairs(x):
    pairs = torch.view_as_complex(x.unflatten(1, (2, 2)).movedim(2, -1).contiguous())
    return torch.view_as_real(pairs.square()).movedim(-1, 2).flatten(1, 2)


def conjugated(x):
    return torch.view_as_real(torch.fft.fft(x).conj().resolve_conj())[..., 1]


def as_bits(x):
    bits = x.detach().mT.contiguous().view(torch.int16)[..., 1::2]  # the halves with the sign
    return x * bits.sign().mT


OPS = {
    "LSTM": lambda: OverRows(nn.LSTM(4, 2, 2, bidirectional=True)),
    "RNN": lambda: OverRows(nn.RNN(4, 4)),
    "complex pairs": lambda: Apply(as_pairs),
    "a conjugate": lambda: Apply(conjugated),
    "another dtype's view": lambda: Apply(as_bits),
    "an expanded operand": lambda: Apply(lambda x: x[:, :1].expand_as(x).cummax(-1)[0] + x),
    "copy_": lambda: Apply(lambda x: torch.zeros_like(x).copy_(x)),
    "ldexp_": lambda: Apply(lambda x: x.clone().ldexp_(torch.full((1,), 2))),
    "a comparison in place": lambda: Apply(lambda x: x + x.clone().logical_not_()),
    "an op that passes no gradient on": lambda: Apply(lambda x: x + x.sin().norm(0, 1, True)),
    "a kernel that is chosen for its gradient": lambda: Apply(
        lambda x: x * F.embedding_bag(torch.tensor([[0, 1]]), x[0, 0, :2])
    ),
    "group norm without positions": lambda: Gate(nn.GroupNorm(2, 4, affine=False)),
}


def between_convolutions(name):
    """The op gets small tensors, since one that runs whole must not have the largest."""
    torch.manual_seed(0)
    down = nn.Conv2d(1, 16, 3, padding=1), nn.Tanh(), nn.Conv2d(16, 4, 3, 2)
    return nn.Sequential(*down, OPS[name](), nn.ConvTranspose2d(4, 2, 3, 2))


@pytest.mark.parametrize("name", OPS)
def test_in_tiles(name):
    model, x = between_convolutions(name), torch.randn(1, 1, 21, 25)
    assert_same(slimskip.tiled(model, x, tile_size=8), model(x).detach(), TOLERANCE)


@pytest.mark.parametrize("name", OPS)
def test_in_slabs(name):
    model, x = between_convolutions(name), torch.randn(1, 1, 21, 25)
    found, expected = (
        [y.detach(), torch.autograd.grad(y.square().sum(), list(model.parameters()))]
        for y in (in_slabs(model, x), model(x))
    )
    assert_same(found, expected, TOLERANCE)


def test_an_empty_result():
    def forward(x):
        return F.instance_norm(x), x[:, :0]

    x = torch.randn(1, 2, 20, 20).double()
    found = slimskip.tiled(forward, x, tile_size=8)
    assert found[1].shape == (1, 0, 20, 20) and torch.allclose(found[0], forward(x)[0])


ALIASES = {
    "contiguous": lambda x: x.contiguous(),
    "permuted": lambda x: x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),
    "reshape": lambda x: x.reshape(1, 6, *x.shape[2:]).view(x.shape),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", ALIASES)
def test_a_write_reaches_the_tensors_that_it_reaches_in_the_whole_run(name, layout):
    """Each of these copies in one layout, and gives the same memory in the other."""
    torch.manual_seed(0)
    writing = Apply(lambda x: ALIASES[name](x).relu_() + x)
    model = nn.Sequential(nn.Conv2d(3, 3, 3), writing)
    x = torch.randn(2, 3, 20, 21).contiguous(memory_format=layout)
    assert_same(slimskip.tiled(model, x, tile_size=8), model(x).detach(), TOLERANCE)


def test_stages_follow_the_inputs_own_layout():
    writing = Apply(lambda x: x.contiguous().relu_() + x)
    model, x = nn.Sequential(writing, nn.InstanceNorm2d(3)), torch.randn(1, 20, 21, 3).movedim(3, 1)
    assert_same(slimskip.tiled(model, x, tile_size=8), model(x), TOLERANCE)


def test_encodec():
    torch.manual_seed(0)
    config = EncodecConfig(hidden_size=8, num_filters=4, upsampling_ratios=[4, 4], codebook_size=8)
    codec = EncodecModel(config).eval()
    model, wave = nn.Sequential(codec.encoder, codec.decoder), torch.randn(1, 1, 1600)
    with torch.no_grad():
        assert_same(slimskip.tiled(model, wave, tile_size=256), model(wave), TOLERANCE)


def test_a_budget_trains_through_an_lstm():
    class Denoiser(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Sequential(
                nn.Conv1d(1, 32, 5), nn.ELU(), nn.Conv1d(32, 32, 5), nn.ELU()
            )
            self.down, self.lstm = nn.Conv1d(32, 8, 500, 500), nn.LSTM(8, 8)
            self.up = nn.ConvTranspose1d(8, 32, 500, 500)
            self.last = nn.Sequential(nn.ELU(), nn.Conv1d(32, 32, 5), nn.ELU(), nn.Conv1d(32, 1, 5))

        def forward(self, wave):
            middle, _ = self.lstm(self.down(skip := self.first(wave)).permute(2, 0, 1))
            return self.last(skip + self.up(middle.permute(1, 2, 0)))

    torch.manual_seed(0)
    exact, wave = Denoiser(), torch.randn(1, 1, 32008)
    lean = slimskip.convert(copy.deepcopy(exact), max_bytes="16MiB")
    exact.double()
    for _ in range(3):
        found, expected = (
            torch.autograd.grad(model(x).square().mean(), list(model.parameters()))
            for model, x in ((lean, wave), (exact, wave.double()))
        )
        assert_same([each.double() for each in found], list(expected), 1e-3)
    assert slimskip.conversion.report(lean).plan.slabs
