"""The models that are converted, with random weights and a batch. They are tiny in a dry run.

To add one, write its builder, and name it in `BUILDERS` and in the catalogue's `MODELS`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from benchmarks.gpu.figures import DRY_RUN
from benchmarks.gpu.measuring import DEVICE, Step, training


class Workload(NamedTuple):
    """`batch` holds the model's keyword arguments, and `block` is the class to checkpoint."""

    model: nn.Module
    batch: dict[str, Tensor]
    loss: Callable[[Any], Tensor]
    block: type[nn.Module]

    def step(self, model: Callable[..., Any]) -> Step:
        """A training step of `model`, which is this one or shares its weights."""
        return training(lambda: self.loss(model(**self.batch)), self.model.parameters())


def resnet() -> Workload:
    """ResNet-50, channels last, on 256 images."""
    from torchvision.models.resnet import Bottleneck, ResNet

    depths, count, side = ([1, 1, 1, 1], 4, 64) if DRY_RUN else ([3, 4, 6, 3], 256, 224)
    model = ResNet(Bottleneck, depths).to(memory_format=torch.channels_last)
    if DRY_RUN:  # the gradients of the wide stages would be most of the peak
        model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(512, 1000)
    images = torch.randn(count, 3, side, side).contiguous(memory_format=torch.channels_last)
    loss = functools.partial(nn.functional.cross_entropy, target=torch.randint(1000, (count,)))
    return Workload(model, {"x": images}, loss, Bottleneck)


def vit() -> Workload:
    """ViT-B/16 on 128 images."""
    from transformers import ViTConfig, ViTForImageClassification
    from transformers.models.vit.modeling_vit import ViTLayer

    tiny = {**_layers(4, 32, 2, 128), "image_size": 96, "patch_size": 8}
    # Otherwise the first step sets the problem's type, and the second is compiled again.
    task = {"num_labels": 1000, "problem_type": "single_label_classification"}
    config = ViTConfig(**task, **(tiny if DRY_RUN else {}))
    count = 8 if DRY_RUN else 128
    images = torch.randn(count, 3, config.image_size, config.image_size)
    batch = {"pixel_values": images, "labels": torch.randint(1000, (count,))}
    return Workload(ViTForImageClassification(config), batch, lambda result: result.loss, ViTLayer)


def llama() -> Workload:
    """A Llama of 200 million weights on 8 texts of 2,048 tokens."""
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    layers = _layers(4, 32, 8, 96) if DRY_RUN else _layers(12, 1024, 16, 2816)
    words, length = (100, 128) if DRY_RUN else (32000, 2048)
    config = LlamaConfig(vocab_size=words, num_key_value_heads=4, use_cache=False, **layers)
    tokens = torch.randint(words, (8, length))
    batch = {"input_ids": tokens, "labels": tokens}
    return Workload(LlamaForCausalLM(config), batch, lambda result: result.loss, LlamaDecoderLayer)


def _layers(count: int, width: int, heads: int, inner_width: int) -> dict[str, int]:
    return {
        "num_hidden_layers": count,
        "hidden_size": width,
        "num_attention_heads": heads,
        "intermediate_size": inner_width,
    }


BUILDERS = {"resnet": resnet, "vit": vit, "llama": llama}


def build(name: str, *, checkpointed: bool = False) -> Workload:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        workload = BUILDERS[name]()
    if checkpointed:
        for block in workload.model.modules():
            if isinstance(block, workload.block):
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    workload.model.train()
    return workload
