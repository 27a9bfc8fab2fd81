"""Small models of each family that `convert` knows. The unconverted model is the reference."""

import copy

import pytest
import timm
import torch
from monai.networks.nets import DenseNet as MonaiDenseNet
from timm.layers import BlurPool2d
from timm.models.densenet import DenseNet as TimmDenseNet
from torch import nn
from torchvision.models import DenseNet

from slimskip.conversion import convert, report


def torchvision_net(**options):
    return DenseNet(4, (2, 2), 8, bn_size=2, num_classes=3, **options)


def timm_net(**options):
    return TimmDenseNet(4, (2, 2), num_classes=3, bn_size=2, **options)


def monai_net(dims=2, **options):
    return MonaiDenseNet(dims, 3, 3, 8, 4, (2, 2), 2, **options)


def vovnet(name, **options):
    sizes = {"stem_chs": [4, 4, 8], "stage_conv_chs": [8, 8, 4, 4], "stage_out_chs": [8] * 4}
    sizes |= {"layer_per_block": 2, "block_per_stage": [1, 2, 1, 1]}
    return timm.create_model(name, num_classes=3, **sizes, **options)


# These VoVNets are so narrow that a convolution's scratch sets their peak.
small_vovnets = pytest.mark.filterwarnings("ignore:Recomputing saves less.*`VovNet`")

IMAGES = (3, 3, 18, 21)
# Each has a builder, an input shape, and the paths of its stem, blocks and transitions.
FAMILIES = {
    "torchvision": (lambda: torchvision_net(drop_rate=0.2), IMAGES, {"grouped", "fused"}),
    "timm": (lambda: timm_net(proj_drop_rate=0.2), IMAGES, {"grouped", "fused"}),
    "timm deep stem, blur": (
        lambda: timm_net(stem_type="deep", aa_layer=BlurPool2d, aa_stem_only=False),
        IMAGES,
        {"replay", "planned", "fused"},
    ),
    "timm silu": (
        lambda: timm_net(act_layer="silu", proj_drop_rate=0.2),
        IMAGES,
        {"replay", "planned"},
    ),
    "monai 1-D": (lambda: monai_net(1, dropout_prob=0.2), (3, 3, 37), {"grouped", "fused"}),
    "monai 2-D": (lambda: monai_net(2, dropout_prob=0.2), IMAGES, {"grouped", "fused"}),
    "monai 3-D": (lambda: monai_net(3, dropout_prob=0.2), (2, 3, 9, 8, 13), {"grouped", "fused"}),
    "monai instance": (lambda: monai_net(norm="instance"), IMAGES, {"grouped", "planned"}),
    "monai group, prelu": (
        lambda: monai_net(norm=("group", {"num_groups": 2}), act="prelu", dropout_prob=0.2),
        IMAGES,
        {"replay", "planned"},
    ),
    "vovnet": (lambda: vovnet("vovnet39a"), (3, 3, 64, 64), {"planned"}),
    "vovnet depthwise, eSE": (
        lambda: vovnet("ese_vovnet19b_dw", drop_path_rate=0.3),
        (3, 3, 64, 64),
        {"planned"},
    ),
}


def randomised(model):
    """Fresh norms (γ = 1, β = 0) would hide most mistakes."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("running_var"):
                tensor.uniform_(0.5, 2)
            elif tensor.ndim == 1:
                tensor.normal_(name.endswith("weight"), 0.4)
    return model


def pair(build=torchvision_net, mode="lean", dtype=torch.float64):
    """A plain model, and a converted one with equal weights of its own."""
    torch.manual_seed(0)
    plain = randomised(build()).to(dtype)
    return plain, convert(copy.deepcopy(plain), mode=mode)


def images(shape=IMAGES, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(1))


def paths(model):
    return {finding.name: finding.path for finding in report(model).findings}


def step(model, x, call=None):
    """The output, every gradient and every buffer after one forward and backward."""
    torch.manual_seed(2)
    model.zero_grad()
    x = x.clone().requires_grad_()
    output = model(x) if call is None else call(x)
    outputs = list(output) if isinstance(output, list | tuple) else [output]
    sum(each.sin().sum() for each in outputs).backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    return outputs, x.grad, gradients, dict(model.named_buffers())


def assert_same_step(plain, lean, x=None, call=None, tolerance=1e-9):
    x = images() if x is None else x
    actual, expected = step(lean, x, call), step(plain, x)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


class OwnBlock(nn.Module):
    """A dense block as people write it."""

    def __init__(self, channels=4, activation=nn.ReLU):
        super().__init__()
        self.mode = "something of the user's"
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(width), activation(), nn.Conv2d(width, 2, 3, padding=1))
            for width in (channels, channels + 2)
        )

    def forward(self, x):
        for layer in self.layers:
            x = torch.cat([x, layer(x)], 1)
        return x
