"""Refusals, explicit halos, budgets, files and bad arguments."""

import collections
import copy
import dataclasses
import itertools
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.vae import DecoderOutput
from torch import nn
from torchvision.models.swin_transformer import SwinTransformerBlock, SwinTransformerBlockV2
from torchvision.ops import Permute
from torchvision.transforms import Normalize
from transformers.modeling_outputs import BaseModelOutput

from slimskip import SlimskipWarning
from slimskip.profiling import profile
from slimskip.tiling import results, tiled
from tests.support.on_torch.budgets import on_threads
from tests.support.on_torch.skip_models import Apply

MIB = 2**20


def convolutions(count=3, width=16):
    torch.manual_seed(0)
    widths = [3, *[width] * (count - 1), 3]
    pairs = itertools.pairwise(widths)
    layers = [part for a, b in pairs for part in (nn.Conv2d(a, b, 3, padding=1), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).requires_grad_(False)


def attention(x, layer):
    tokens = x.flatten(2).transpose(1, 2)
    return layer(tokens, tokens, tokens)[0].transpose(1, 2).reshape(x.shape)


def write_border(x):
    y = x.clone()
    y[:, :, :2] = 0
    return y


@torch.library.custom_op("tests::blur_", mutates_args=["x"])
def blur_(x: torch.Tensor) -> None:
    x.copy_(F.avg_pool2d(x, 5, 1, 2))


def writing(write):
    return Apply(lambda x: (y := x * 2, write(y))[0])


INEXACT = {
    "silent_custom_write": (lambda: writing(blur_), "reach is known"),
    "silent_write": (lambda: writing(lambda y: torch._foreach_add_([y], [y.flip(-1)])), "writes"),
    "data_assigned": (lambda: writing(lambda y: setattr(y, "data", y.flip(-1))), "changed"),
    "layer_norm_over_pixels": (lambda: nn.LayerNorm([24, 24]), "whole image"),
    "attention": (
        lambda: Apply(attention, nn.MultiheadAttention(4, 1, batch_first=True)),
        "[aA]ttention",
    ),
    "circular": (lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="circular"), "circular"),
    "dropout": (lambda: nn.Dropout2d(), "random"),
    "noise": (lambda: Apply(lambda x: x + torch.randn(1, 4, 1, 1)), "random"),
    "unknown_op": (lambda: Apply(lambda x: torch.fft.fft2(x).real), "reach is known"),
    "numpy": (lambda: Apply(lambda x: torch.from_numpy(np.tanh(x.numpy()))), "without data"),
    "own_kernel": (lambda: Apply(lambda x: (x.data_ptr(), torch.empty_like(x))[1]), "without data"),
    "branch_on_data": (lambda: Apply(lambda x: x if x.max() > 1 else -x), "without data"),
    "flip": (lambda: Apply(lambda x: x.flip(-1)), "moves"),
    "joined_sideways": (lambda: Apply(lambda x: torch.cat([x, x], -1)), "joins"),
    "writes_a_border": (lambda: Apply(write_border), "changed through another"),
}


@pytest.mark.parametrize("name", INEXACT)
def test_refusal_names_the_layer_and_changes_nothing(name):
    build, reason = INEXACT[name]
    model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1))
    model.add_module("culprit", build())
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=rf"halo=.*layer 'culprit.*{reason}"):
        tiled(model, torch.randn(1, 3, 24, 24), tile_size=8)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def in_windows(attend, x, size=4):
    batch, channels, height, width = x.shape
    grid = x.view(batch, channels, height // size, size, width // size, size)
    grid = grid.permute(0, 2, 4, 3, 5, 1)
    heads = grid.reshape(-1, size * size, 2, channels // 2).transpose(1, 2)
    return attend(heads).transpose(1, 2).reshape(grid.shape).permute(0, 5, 1, 3, 2, 4).reshape_as(x)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    "attend",
    [lambda x: (x @ x.mT).softmax(-1) @ x, lambda x: F.scaled_dot_product_attention(x, x, x)],
)
def test_window_attention_is_refused_for_its_windows_and_runs_with_a_halo(attend, batch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), Apply(lambda x: in_windows(attend, x))).double()
    x = torch.randn(batch, 3, 32, 32, dtype=torch.float64)
    with pytest.raises(ValueError, match=r"halo=.*layer '1'.*cannot follow such tokens or windows"):
        tiled(model, x, tile_size=16)
    with pytest.warns(UserWarning, match="unverified"):
        torch.testing.assert_close(tiled(model, x, tile_size=16, halo=4), model(x))


@pytest.mark.parametrize("kind", [SwinTransformerBlock, SwinTransformerBlockV2])
def test_shifted_windows_are_blamed_though_a_write_into_a_mask_or_a_bias_stops_the_trace(kind):
    torch.manual_seed(0)
    block = kind(8, 2, window_size=[4, 4], shift_size=[2, 2])
    model = nn.Sequential(Permute([0, 2, 3, 1]), block, Permute([0, 3, 1, 2])).double().eval()
    x = torch.randn(1, 8, 32, 32, dtype=torch.float64)
    with pytest.raises(ValueError, match=r"halo=.*'1.attn'.*cannot follow such tokens or windows"):
        tiled(model, x, tile_size=16)
    with pytest.warns(UserWarning, match="unverified"):
        torch.testing.assert_close(tiled(model, x, tile_size=16, halo=4), model(x))


@pytest.mark.parametrize(
    ("last", "reason"), [(lambda x: x.flip(-1), "moves"), (write_border, "changed through another")]
)
def test_windows_are_not_blamed_once_they_are_an_image_again(last, reason):
    windows = Apply(lambda x: in_windows(lambda x: (x @ x.mT).softmax(-1) @ x, x))
    model = nn.Sequential(windows, nn.Conv2d(4, 256, 1), Apply(last))
    with pytest.raises(ValueError, match=f"Received: layer '2'.*{reason}"):
        tiled(model, torch.zeros(1, 4, 32, 32), tile_size=16)


class Constrained(nn.Conv2d):
    def forward(self, x):
        self.weight.data = self.constrain(self.weight.data)
        return super().forward(x)


@pytest.mark.parametrize("norm", [nn.Identity, nn.InstanceNorm2d])
def test_a_weight_that_the_model_assigns_to_keeps_its_data(norm):
    model, x = nn.Sequential(Constrained(2, 4, 3), norm(4)).double(), torch.randn(1, 2, 40, 40)
    model[0].constrain, x = lambda weight: weight.clamp(-0.1, 0.1), x.double()
    twin = copy.deepcopy(model)
    torch.testing.assert_close(tiled(model, x, tile_size=16), twin(x))
    model[0].constrain = lambda weight: weight[:2]
    with pytest.raises(ValueError, match="gives a weight another shape"):
        tiled(model, x, tile_size=16)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_an_assignment_to_data_is_followed():
    model = writing(lambda y: setattr(y, "data", F.avg_pool2d(y, 5, 1, 2)))
    x = torch.randn(1, 2, 40, 40)
    torch.testing.assert_close(tiled(model, x, tile_size=8), model(x))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nearest_resizing_is_exact_or_refused(mode, dtype):
    x, refused = torch.arange(2520, dtype=dtype).view(1, 1, -1), set()
    for up, down in [*itertools.product(range(1, 9), repeat=2), (41, 1)]:
        for setting in {"scale_factor": up / down}, {"size": None}:

            def resize(x, up=up, down=down, setting=setting):
                size = {"size": x.shape[-1] * up // down} if "size" in setting else setting
                return F.interpolate(x, mode=mode, **size)

            try:
                assert torch.equal(tiled(resize, x, tile_size=900), resize(x))
            except ValueError as error:
                assert "rounding then decides" in str(error)
                refused.add((up, down))
    assert not refused & {(2, 1), (3, 1), (4, 1), (1, 2), (1, 3), (2, 3), (3, 2)}


@pytest.mark.parametrize("axis", [2, 3])
@pytest.mark.parametrize("tile_size", [4, 16, 30])
def test_a_reach_that_the_trace_misses_is_caught_at_the_first_seam(axis, tile_size):
    def model(x):
        is_real = type(x) is torch.Tensor
        return F.avg_pool2d(x.roll(5, axis) if is_real else x, 3, 1, 1) + x.cumsum(1)

    with pytest.raises(ValueError, match=rf"first two tiles differ.*halo=.*axis {axis}"):
        tiled(model, torch.randn(1, 2, 60, 60), tile_size=tile_size)


@pytest.mark.parametrize(
    "swamp",
    [
        lambda y, x: y * torch.tensor([1e9, 1e9, 1])[:, None, None],
        lambda y, x: torch.where(x > 1, -1e9, y),
    ],
    ids=["channels", "mask"],
)
def test_huge_values_hide_no_difference_at_the_first_seam(swamp):
    def model(x):
        y = F.avg_pool2d(x, 3, 1, 1)
        last = y[:, 2:].roll(5, 3) if type(x) is torch.Tensor else y[:, 2:]
        return swamp(torch.cat([y[:, :2], last], 1), x)

    torch.manual_seed(0)
    with pytest.raises(ValueError, match="first two tiles differ"):
        tiled(model, torch.randn(1, 3, 60, 60), tile_size=16)


@dataclasses.dataclass(frozen=True)
class Pair:
    first: torch.Tensor
    second: torch.Tensor


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: DecoderOutput(sample=x),
        lambda x: BaseModelOutput(last_hidden_state=x, hidden_states=(x + 1, x + 2)),
        lambda x: Pair(x, x + 1),
        lambda x: x.max(1),
        lambda x: collections.defaultdict(list, a=x),
    ],
)
def test_a_result_keeps_its_class(wrap):
    x = torch.randn(1, 2, 20, 20)
    found, expected = tiled(wrap, x, tile_size=8), wrap(x)
    assert type(found) is type(expected)
    torch.testing.assert_close(*(getattr(y, "__dict__", y) for y in (found, expected)))


@pytest.mark.parametrize(
    "model",
    [
        Normalize([0.5, 0.4, 0.3], [0.2, 0.3, 0.4]),
        lambda x: torch.einsum("bchw,dc->bdhw", x, torch.arange(6.0).view(2, 3)),
        lambda x: torch.einsum("dc, bc...", torch.arange(6.0).view(2, 3), x).movedim(
            (0, 1), (2, 3)
        ),
        lambda x: torch.einsum("bchw,bdhw->bchw", x, F.avg_pool2d(x, 3, 1, 1)),
        lambda x: torch.tensordot(x, torch.arange(6.0).view(2, 3), ([1], [-1])),
        lambda x: torch.tensordot(torch.arange(3.0), F.avg_pool2d(x, 3, 1, 1), ([0], [1])),
    ],
)
def test_checks_on_constants_and_sums_over_channels_are_exact(model):
    x = torch.randn(2, 3, 20, 21)
    torch.testing.assert_close(tiled(model, x, tile_size=8), model(x))


@pytest.mark.parametrize("equation", ["bchw,bcyx->bhwyx", "bchw,bdyw->bchw", "bchh,bcyx->bcyx"])
def test_an_einsum_across_pixels_is_refused(equation):
    with pytest.raises(ValueError, match=r"halo=.*einsum"):
        tiled(lambda x: torch.einsum(equation, x, x), torch.randn(1, 2, 12, 12), tile_size=4)


def test_a_tensordot_across_pixels_is_refused():
    with pytest.raises(ValueError, match=r"halo=.*tensordot"):
        tiled(lambda x: torch.tensordot(x, torch.eye(12), 1), torch.ones(1, 2, 9, 12), tile_size=4)


class Halving(nn.Module):
    """Its sum needs sizes that divide by 8."""

    def forward(self, x):
        low = F.avg_pool2d(F.avg_pool2d(x, 8), 3, 1, 1)
        return x + F.interpolate(low, scale_factor=8), low


@pytest.mark.parametrize("mode", ["reflect", "edge"])
@pytest.mark.parametrize(("shape", "tile_size"), [((75, 97), 8), ((75, 97), 200), ((2, 90), 24)])
def test_pad_equals_padding_the_image_and_cropping_the_result(mode, shape, tile_size):
    x = np.random.default_rng(0).random((1, 2, *shape))
    with pytest.raises(ValueError, match=r"Pass `pad=8`.*halo="):
        tiled(Halving(), x, tile_size=tile_size)
    full, low = Halving()(
        torch.tensor(np.pad(x, [(0, 0)] * 2 + [(0, -n % 8) for n in shape], mode))
    )
    for given in (x, torch.tensor(x)):
        found = tiled(Halving(), given, tile_size=tile_size, pad=8, pad_mode=mode)
        np.testing.assert_allclose(found[0], full[..., : shape[0], : shape[1]])
        np.testing.assert_allclose(found[1], low)


def test_max_bytes_counts_the_copies_of_large_weights():
    model = nn.Sequential(
        nn.Conv2d(3, 512, 1), nn.Conv2d(512, 512, 3, padding=1), nn.Conv2d(512, 1, 1)
    )
    x = torch.randn(1, 3, 24, 48)
    assert 9 * MIB < profile(lambda: tiled(model, x, max_bytes="24MiB")).peak_bytes <= 24 * MIB
    with pytest.raises(ValueError, match=r"at least.*halo="):
        tiled(model, x, max_bytes=14 * MIB)


def test_a_trace_leaves_no_fake_tensor_on_the_model():
    class Caching(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean, self.cache = torch.ones(1, 3, 1, 1, dtype=torch.float64), {}

        def forward(self, x):
            self.mean = self.mean.type_as(x)
            return (x - self.mean) * self.cache.setdefault("scale", torch.full((), 2.0))

    x = torch.randn(1, 3, 20, 20)
    torch.testing.assert_close(tiled(Caching(), x, tile_size=8), (x - 1) * 2)


def test_a_model_that_needs_the_usual_layout():
    def fold_channels(x):
        n, c, h, w = x.shape
        return x.view(n * c, 1, h, w).view(n, c, h, w) + 1

    x = torch.randn(2, 3, 20, 21)
    torch.testing.assert_close(tiled(fold_channels, x, tile_size=8), x + 1)


def test_lazy_modules_are_refused_and_stay_lazy():
    model = nn.LazyConv2d(2, 3)
    with pytest.raises(ValueError, match="Call it once"):
        tiled(model, torch.randn(1, 3, 20, 20), tile_size=8)
    assert model.has_uninitialized_params()


def test_compiled_model_and_autocast():
    model, x = convolutions(), torch.randn(1, 3, 30, 30)
    compiled = torch.compile(model, backend="eager")
    torch.testing.assert_close(tiled(compiled, x, tile_size=8), model(x))
    with torch.autocast("cpu"):
        torch.testing.assert_close(tiled(model, x, tile_size=8), model(x), atol=0.02, rtol=0.02)


def test_explicit_halo_keeps_the_stride_across_an_inexact_layer():
    norm = nn.InstanceNorm2d(4)
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 4, 1), norm, nn.ConvTranspose2d(4, 1, 4, 4))
    x = torch.randn(1, 3, 203, 201)
    with pytest.warns(UserWarning, match="unverified.*layer '1'"):
        result = tiled(model, x, tile_size=101, halo=3)
    assert 0 < (result - model(x)).abs().max() < 0.2


@pytest.mark.parametrize("scale", [0.5, 1, 2])
def test_explicit_halo_on_a_model_that_cannot_be_followed(scale):
    def model(x):
        y = torch.from_numpy(np.tanh(x.numpy()))
        return F.interpolate(F.avg_pool2d(y, 5, 1, 2), scale_factor=scale)

    x = torch.randn(1, 3, 61, 50)
    with pytest.warns(UserWarning, match="unverified"):
        enough, short = (tiled(model, x, tile_size=15, halo=halo) for halo in (4, 0))
    torch.testing.assert_close(enough, model(x))
    assert (short - model(x)).abs().max() > 0.01


def test_a_halo_that_covers_a_large_image_warns():
    model = nn.Conv1d(1, 64, 2, dilation=300_000, padding="same")
    with pytest.warns(SlimskipWarning, match="saves no memory"):
        tiled(lambda x: model(x), torch.zeros(1, 1, 150_000), tile_size=1000)


def test_memory_beyond_the_result_is_flat():
    model, extra = convolutions(), []
    for height in (192, 1920):
        x = torch.randn(1, 3, height, 192)
        extra.append(profile(lambda x=x: tiled(model, x, tile_size=64)).peak_bytes - x.nbytes)
    assert extra[0] == pytest.approx(extra[1], rel=0.01)
    assert extra[1] < profile(lambda: model(x)).peak_bytes / 40


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("budget", [3 * MIB, 9 * MIB])
def test_max_bytes_is_kept(dtype, budget):
    model, x = convolutions().to(dtype), torch.randn(1, 3, 251, 257, dtype=dtype)
    results = []
    peak = profile(lambda: results.append(tiled(model, x, max_bytes=budget))).peak_bytes
    assert budget / 4 < peak <= budget
    torch.testing.assert_close(results[0], model(x))


def test_max_bytes_counts_each_thread_s_copy_of_a_tile_to_undo_a_stride():
    model, x = nn.ConvTranspose3d(64, 6, 4, 2, 1), torch.randn(1, 64, 16, 16, 16)
    with on_threads(64):
        peak = profile(lambda: tiled(model, x, max_bytes=20 * MIB)).peak_bytes
    assert peak <= 20 * MIB


def test_max_bytes_counts_a_float32_copy_of_half_precision():
    model, x = nn.Conv2d(16, 1, 1).bfloat16(), torch.randn(1, 16, 256, 256).bfloat16()
    assert profile(lambda: tiled(model, x, max_bytes=4 * MIB)).peak_bytes <= 4 * MIB


def test_max_bytes_is_refused_with_the_least_that_would_do():
    model, x = nn.Sequential(nn.Conv2d(3, 8, 9, 8), nn.Conv2d(8, 2, 3)), torch.randn(1, 3, 80, 80)
    with pytest.raises(ValueError, match="at least") as refusal:
        tiled(model, x, max_bytes=1000)
    least = int(re.search(r"at least (\d+)", str(refusal.value))[1])
    assert profile(lambda: tiled(model, x, max_bytes=least)).peak_bytes <= least
    with pytest.raises(ValueError, match=f"at least {least}"):
        tiled(model, x, max_bytes=least - 1)


def test_max_bytes_counts_the_result_after_per_tile():
    model, x = nn.Conv2d(3, 64, 1), torch.randn(1, 3, 200, 200)  # 10 MiB of logits
    labels = tiled(model, x, max_bytes=2 * MIB, per_tile=lambda y: y.argmax(1).byte())
    assert labels.dtype == torch.uint8 and (labels == model(x).argmax(1)).float().mean() > 0.999


def test_memory_maps_on_both_sides(tmp_path):
    model = convolutions().double()
    np.save(
        tmp_path / "x.npy", np.random.default_rng(0).integers(256, size=(1, 3, 40, 41), dtype="u1")
    )
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    expected = model((torch.tensor(x) / 255.0).double()).argmax(1)
    options = {"tile_size": 16, "per_tile": lambda y: y.argmax(1).byte()}

    def scaled(tile):
        return model((tile / 255.0).double())

    made = tiled(scaled, x, out=tmp_path / "made.npy", **options)
    given = np.lib.format.open_memmap(tmp_path / "given.npy", "w+", "u1", (1, 40, 41))
    assert tiled(scaled, x, out=given, **options) is given
    assert isinstance(made, np.memmap) and made.dtype == np.uint8
    for name in ("made.npy", "given.npy"):
        np.testing.assert_array_equal(np.load(tmp_path / name), expected)


def test_files_are_neither_overwritten_nor_left_half_written(tmp_path):
    model, x, path = convolutions(), torch.randn(1, 3, 40, 40), tmp_path / "y.npy"
    seen = []

    def fail_later(part):
        seen.append(part)
        if len(seen) == 3:
            raise KeyboardInterrupt
        return part

    with pytest.raises(KeyboardInterrupt):
        tiled(model, x, tile_size=16, out=path, per_tile=fail_later)
    assert not list(tmp_path.iterdir())
    np.save(path, x.numpy())
    with pytest.raises(ValueError, match="new file"):
        tiled(model, x, tile_size=16, out=path)
    with pytest.raises(ValueError, match="share"):
        tiled(model, np.load(path, "r"), tile_size=16, out=np.load(path, "r+"))
    np.testing.assert_array_equal(np.load(path), x)


def test_a_file_that_appears_during_the_run_is_kept_and_so_is_the_result(tmp_path):
    model, x, path = convolutions(), torch.randn(1, 3, 20, 20), tmp_path / "y.npy"
    with pytest.raises(FileExistsError, match="The result is in") as error:
        tiled(model, x, tile_size=8, out=path, per_tile=lambda y: (path.write_text("mine"), y)[1])
    [result] = set(tmp_path.iterdir()) - {path}
    assert path.read_text() == "mine" and str(result) in str(error.value)
    np.testing.assert_allclose(np.load(result), model(x), atol=1e-6)


@pytest.mark.parametrize("out", [np.zeros((1, 20, 20), "u1"), torch.zeros(1, 20, 20).byte()])
def test_labels_do_not_wrap_round_in_a_narrow_out(out):
    x = torch.zeros(1, 300, 20, 20)
    x[:, 255] = 1
    assert (tiled(lambda x: x.argmax(1), x, tile_size=8, out=out) == 255).all()
    x[:, 256, -1, -1] = 2
    with pytest.raises(ValueError, match=r"from 255 to 256.*uint8"):
        tiled(lambda x: x.argmax(1), x, tile_size=8, out=out)


def test_axes_and_big_endian_input():
    model, x = convolutions(), torch.randn(30, 31, 3)

    def channels_last(image):
        return model(image.permute(2, 0, 1)).permute(1, 2, 0)

    result = tiled(channels_last, x.numpy().astype(">f4"), tile_size=(8, 12), axes=(0, 1))
    np.testing.assert_allclose(result, channels_last(x), atol=1e-6)


def test_progress_shows_only_on_long_runs(capsys, monkeypatch):
    model, x = convolutions(), torch.randn(1, 3, 32, 32)
    tiled(model, x, tile_size=8, progress=False)
    monkeypatch.setattr(results, "_QUIET_SECONDS", 1e6)
    tiled(model, x, tile_size=8)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(results, "_QUIET_SECONDS", 0)
    tiled(model, x, tile_size=8)
    assert "16/16" in capsys.readouterr().err


X = torch.zeros(1, 3, 20, 20)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tile_size": None}, "exactly one"),
        ({"max_bytes": 10**9}, "exactly one"),
        ({"tile_size": 0}, "at least 1"),
        ({"tile_size": 8.0}, "integer"),
        ({"tile_size": (8, 8, 8)}, "each of the 2"),
        ({"tile_size": None, "max_bytes": float("nan")}, "positive"),
        ({"tile_size": None, "max_bytes": "2 gigs"}, "2GiB"),
        ({"pad": 0}, "at least 1"),
        ({"pad_mode": "wrap"}, "pad_mode"),
        ({"halo": -1}, "at least 0"),
        ({"axes": (2, -2)}, "different dimensions"),
        ({"axes": (1,)}, "Conv2d"),
        ({"x": [X, 1]}, "a tensor or an array"),
        ({"x": (X,), "halo": 1}, "single input"),
        ({"scratch": "no such folder"}, "folder that exists"),
        ({"x": X[0, 0]}, "batch, channels"),
        ({"x": X[:, :, :0]}, "empty"),
        ({"x": X[:, :2]}, "layer '0'"),
        ({"x": X[..., :1].expand(1, 3, 20, 10**8)}, "at most 1,000,000"),
        ({"out": X[:, :, 1:]}, "share"),
        ({"out": torch.zeros(1, 3, 20, 21)}, "result's shape"),
        ({"out": X.byte()}, "fractions"),
        ({"out": np.zeros(X.shape, ">i2")}, "fractions"),
        ({"out": X.clone(), "per_tile": torch.Tensor.cfloat}, "complex"),
        ({"x": X.double()}, "shape and dtype of `x`"),
        ({"model": lambda x: x + X, "halo": 1}, "takes a tile"),
        ({"out": 3}, "writable"),
        ({"per_tile": torch.mean}, "keep the image's axes"),
        ({"per_tile": "argmax"}, "callable"),
        ({"model": None}, "callable"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message) as error:
        tiled(**{"model": convolutions(), "x": X, "tile_size": 8, **options})
    assert "Received: " in str(error.value)
