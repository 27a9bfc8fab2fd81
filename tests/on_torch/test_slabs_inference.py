"""`tiled` in stages: exact through ops that read the whole image, and within a budget."""

import copy
import errno
import os
import re
from pathlib import Path

import pytest
import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
from diffusers import UNet2DModel
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.networks import nets
from torch import nn

from slimskip import SlimskipWarning, profile, tiled
from tests.support.comparing import assert_same
from tests.support.on_torch.random_networks import random_case
from tests.support.on_torch.skip_models import Apply

MIB = 2**20


def assert_exact(model, x, **options):
    """Also in the buffers. Returns the number of slabs of the results."""
    twin, parts = copy.deepcopy(model), []
    with torch.no_grad():
        expected = twin(*x) if isinstance(x, tuple) else twin(x.clone())
    found = tiled(model, x, per_tile=lambda y: (parts.append(y.shape), y)[1], **options)
    assert_same([found, model.state_dict()], [expected, twin.state_dict()])
    return len(parts)


def normed(width=16, count=2, rank=2):
    torch.manual_seed(0)
    convolution, layers = getattr(nn, f"Conv{rank}d"), []
    for inputs in [1, *[width] * (count - 1)]:
        layers += [convolution(inputs, width, 3, padding=1), nn.GroupNorm(4, width), nn.SiLU()]
    return nn.Sequential(*layers, convolution(width, 1, 1))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=80)
@given(st.integers(0, 2**31))
def test_random_networks(seed):
    model, x, _, tile_size = random_case(seed, is_global=True)
    assert_exact(model, x, tile_size=tile_size)


VOLUME, PHOTO = (1, 1, 24, 20, 28), (1, 3, 96, 64)
MODELS = {
    "BasicUNet": (lambda: nets.BasicUNet(features=(4, 4, 4, 8, 8, 4)), (1, 1, 33, 18, 21)),
    "UNet": (lambda: nets.UNet(3, 1, 2, (4, 8, 8), (2, 2), num_res_units=2), VOLUME),
    "UNet++": (lambda: nets.BasicUNetPlusPlus(2, 3, features=(4, 4, 4, 8, 8, 4)), PHOTO),
    "SegResNet": (lambda: nets.SegResNet(blocks_down=(1, 1, 1), blocks_up=(1, 1)), VOLUME),
    "FPN": (lambda: smp.FPN("resnet18", encoder_weights=None), PHOTO),
    "DeepLabV3+": (lambda: smp.DeepLabV3Plus("resnet18", encoder_weights=None), PHOTO),
    "EfficientNet": (lambda: smp.Unet("efficientnet-b0", encoder_weights=None), PHOTO),
}


@pytest.mark.filterwarnings("ignore:.*saves little memory.*corners")
@pytest.mark.parametrize("name", MODELS)
def test_models_of_other_libraries(name):
    torch.manual_seed(0)
    build, shape = MODELS[name]
    assert assert_exact(build().double().eval(), torch.randn(shape).double(), tile_size=16) > 1


OF_THE_WHOLE_IMAGE = {
    "position": Apply(lambda x: x + torch.arange(x.shape[-1])),
    "aligned_corners": nn.UpsamplingBilinear2d(scale_factor=2),
    "odd_ratio": Apply(lambda x: F.interpolate(x, x.shape[2] * 2 - 1)),
    "fixed_size": nn.Upsample(48),
    "divides_by_size": Apply(lambda x: x / x.shape[-1]),
    "size_as_a_tensor": Apply(lambda x: x / torch.tensor(x.shape[-1])),
    "branch_on_size": Apply(lambda x: x.sin() if x.shape[2] > 20 else x.cos()),
    "last_rows": Apply(lambda x: x[:, :, -20:]),
    "own_transpose": Apply(lambda x: x + x.mT),
    "pool_indices": Apply(lambda x: F.max_pool2d_with_indices(x, 2)[1]),
    "mask": Apply(lambda x: x * torch.ones(x.shape[2:]).tril()),
}


@pytest.mark.parametrize("name", OF_THE_WHOLE_IMAGE)
def test_code_that_depends_on_position_or_size(name):
    model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), OF_THE_WHOLE_IMAGE[name]).double()
    assert assert_exact(model, torch.randn(1, 3, 24, 24).double(), tile_size=8) > 3


def test_a_large_op_that_runs_whole_warns():
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.UpsamplingBilinear2d(scale_factor=8))
    with pytest.warns(SlimskipWarning, match="saves little.*layer '1'.*corners"):
        tiled(model, torch.randn(1, 1, 400, 400), tile_size=200)


def test_a_second_input_and_attention_at_the_coarsest_level():
    model = UNet2DModel(
        block_out_channels=(8, 8, 16),
        down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    )
    x = torch.randn(1, 3, 40, 36).double(), torch.tensor([17])
    assert assert_exact(model.double().eval(), x, tile_size=16) > 4


def test_two_images_of_different_sizes_and_a_result_without_axes():
    def forward(x, coarse):
        y = x * F.interpolate(coarse, scale_factor=2)
        return {"map": F.avg_pool2d(y, 3, 1, 1), "largest": y.amax((2, 3)), "total": y.sum()}

    x = torch.randn(2, 2, 30, 34).double(), torch.randn(2, 1, 15, 17).double()
    assert_same(tiled(forward, x, tile_size=8), forward(*x))


def test_a_large_mean_costs_the_statistics_no_digits():
    x = torch.randn(1, 2, 200, 200) + 1e4
    found = tiled(nn.InstanceNorm2d(2), x, tile_size=16)
    assert_same(found.double(), F.instance_norm(x.double()), 3e-3)  # sums of squares give NaN


def test_pad_is_applied_before_the_statistics():
    model = nn.Sequential(
        normed(4), Apply(lambda x: x + F.interpolate(F.avg_pool2d(x, 4), None, 4))
    )
    x = torch.randn(1, 1, 30, 33).double()
    with pytest.raises(ValueError, match="pad=4"):
        tiled(model.double(), x, tile_size=8)
    expected = model(F.pad(x, (0, 3, 0, 2), "reflect"))[..., :30, :33]
    assert_same(tiled(model, x, tile_size=8, pad=4), expected)


@pytest.mark.parametrize("shape", [(1, 1, 300_001), (2, 1, 401, 403), (1, 1, 65, 66, 67)])
@pytest.mark.parametrize("budget", [8 * MIB, 30 * MIB])
def test_a_budget_holds_with_the_cuts_in_memory_or_in_files(shape, budget, tmp_path):
    model, x, results = normed(rank=len(shape) - 2), torch.randn(shape), []
    step = profile(lambda: results.append(tiled(model, x, max_bytes=budget, scratch=tmp_path)))
    assert step.peak_bytes <= budget and not list(tmp_path.iterdir())
    assert_same(results[0], model.double()(x.double()).float(), 1e-4)


def test_the_least_budget_is_named_and_holds():
    model, x = normed(), torch.randn(1, 1, 300, 300)
    with pytest.raises(ValueError, match=r"at least.*halo=") as refusal:
        tiled(model, x, max_bytes=1000)
    least = int(re.search(r"at least (\d+)", str(refusal.value))[1])
    assert profile(lambda: tiled(model, x, max_bytes=least)).peak_bytes <= least < 4 * MIB


def test_stages_replace_tiles_that_would_be_mostly_halo():
    torch.manual_seed(0)
    model = nets.BasicUNet(2, features=(16, 16, 16, 16, 16, 16), norm="batch").eval()
    x = torch.randn(1, 1, 640, 640)
    with torch.no_grad(), Convolved() as plain:
        expected = model(x)
    with Convolved() as in_tiles:
        found = tiled(model, x, tile_size=160)
    assert_same(found, expected, 1e-4)
    assert plain.pixels < in_tiles.pixels < 1.7 * plain.pixels


class Convolved(torch.utils._python_dispatch.TorchDispatchMode):
    """Counts the values that real convolutions make."""

    pixels = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.pixels += (
            result.numel()
            if "conv" in func.__name__ and type(result) is torch.Tensor and result.is_cpu
            else 0
        )
        return result


def open_files():
    return len(list(Path("/dev/fd").iterdir()))


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_no_file_outlives_an_error(error, tmp_path):
    model, x, before, during = normed(count=6)[:-1], torch.randn(1, 1, 400, 400), open_files(), []

    def fail(part):
        during.append(open_files())
        raise error

    with pytest.raises(error) as caught:  # whose traceback holds every frame of the run
        tiled(model, x, max_bytes=5 * MIB, scratch=tmp_path, out=tmp_path / "y.npy", per_tile=fail)
    assert caught.traceback and during[0] > before == open_files()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("what", ["a temporary file", "the result"])
def test_a_full_disk_is_named(what, tmp_path, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", no_room, raising=False)
    budget = 5 * MIB if "temporary" in what else 500 * MIB
    with pytest.raises(OSError, match=f"no room for {what}") as error:
        x, out = torch.randn(1, 1, 400, 400), tmp_path / "y.npy"
        tiled(normed(count=6), x, max_bytes=budget, scratch=tmp_path, out=out)
    assert error.value.errno == errno.ENOSPC and not list(tmp_path.iterdir())


def test_autocast():
    model, x = normed(), torch.randn(1, 1, 50, 51)
    with torch.autocast("cpu"), torch.no_grad():
        assert_same(tiled(model, x, tile_size=16), model(x), 0.03)


def test_a_hook_s_change_to_a_result_is_kept():
    model = normed(4).double()
    model[1].register_forward_hook(lambda layer, inputs, result: 2 * result)
    assert assert_exact(model, torch.randn(1, 1, 30, 31).double(), tile_size=8) == 16
