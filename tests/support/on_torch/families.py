"""Small, unchanged models of other libraries. Each entry gives a model and its arguments."""

import importlib

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

IMAGES = (4, 3, 64, 64)


def vision(module, name, shape, *args, **options):
    def build():
        model = getattr(importlib.import_module(module), name)(*args, **options)
        return model, (torch.randn(shape),), {}

    return build


def from_timm(name, shape=IMAGES, **options):
    return vision("timm", "create_model", shape, name, num_classes=5, **options)


def from_monai(name, shape, **options):
    return vision("monai.networks.nets", name, shape, **options)


def from_smp(name):
    options = {"encoder_name": "resnet18", "encoder_weights": None}
    return vision("segmentation_models_pytorch", name, IMAGES, **options)


def language(name, config, labels=True, **options):
    def build():
        library = importlib.import_module("transformers")
        model = getattr(library, name)(getattr(library, config)(vocab_size=50, **options))
        tokens = torch.randint(1, 50, (8, 48))
        given = {"input_ids": tokens, "attention_mask": (torch.arange(48) < 44).long().repeat(8, 1)}
        return model.train(), (), given | ({"labels": tokens} if labels else {})

    return build


def diffusion_unet():
    from diffusers import UNet2DModel

    model = UNet2DModel(
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        norm_num_groups=4,
        dropout=0.1,
    )
    return model, (torch.randn(4, 3, 32, 32), torch.tensor([3, 50, 7, 900])), {}


def autoencoder():
    from diffusers import AutoencoderKL

    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    model = AutoencoderKL(block_out_channels=(16, 16), norm_num_groups=4, **blocks)
    return model, (torch.randn(2, 3, 32, 32),), {"sample_posterior": True}


def transformer():
    model = nn.Transformer(32, 4, 2, 2, 128, batch_first=True)
    return model, (torch.randn(8, 40, 32), torch.randn(8, 30, 32)), {}


def lstm():
    return nn.LSTM(32, 64, 4, dropout=0.2), (torch.randn(50, 16, 32),), {}


TEXT = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "intermediate_size": 96,
}
VOLUME = {"spatial_dims": 3, "in_channels": 1, "out_channels": 2}
TORCHVISION = "torchvision.models"
FAMILIES = {
    "torchvision ResNet": vision(TORCHVISION, "resnet18", (8, 3, 128, 128), num_classes=5),
    "torchvision MobileNetV3": vision(TORCHVISION, "mobilenet_v3_small", (4, 3, 128, 128)),
    "torchvision EfficientNet": vision(TORCHVISION, "efficientnet_b0", IMAGES, num_classes=5),
    "torchvision ShuffleNet": vision(TORCHVISION, "shufflenet_v2_x0_5", (4, 3, 128, 128)),
    "timm ConvNeXt": from_timm("convnext_atto", (8, 3, 96, 96), drop_path_rate=0.2),
    "timm HRNet": from_timm("hrnet_w18_small", (4, 3, 96, 96), head="none"),
    "timm ViT": from_timm("vit_tiny_patch16_224", (4, 3, 224, 224), depth=4, attn_drop_rate=0.1),
    "timm Swin": from_timm(
        "swin_tiny_patch4_window7_224", (2, 3, 224, 224), embed_dim=12, depths=(2, 2, 2, 1)
    ),
    "MONAI BasicUNet": from_monai("BasicUNet", (1, 1, 32, 32, 32), features=(16,) * 6, **VOLUME),
    "MONAI UNet": from_monai(
        "UNet", (2, 1, 32, 32, 32), channels=(16, 16, 32), strides=(2, 2), num_res_units=2, **VOLUME
    ),
    "MONAI SegResNet": from_monai("SegResNet", (1, 1, 32, 32, 32), dropout_prob=0.1, **VOLUME),
    "smp UNet++": from_smp("UnetPlusPlus"),
    "smp DeepLabV3+": from_smp("DeepLabV3Plus"),
    "diffusers UNet": diffusion_unet,
    "diffusers VAE": autoencoder,
    "transformers GPT-2": language("GPT2LMHeadModel", "GPT2Config", n_embd=32, n_layer=3, n_head=4),
    "transformers T5": language(
        "T5ForConditionalGeneration",
        "T5Config",
        **{"d_model": 32, "d_kv": 8, "d_ff": 96, "num_layers": 2, "decoder_start_token_id": 0},
    ),
    "transformers BERT": language("BertModel", "BertConfig", labels=False, **TEXT),
    "transformers Llama": language(
        "LlamaForCausalLM", "LlamaConfig", num_key_value_heads=2, **TEXT
    ),
    "torch Transformer": transformer,
    "torch LSTM": lstm,
}


def build(name):
    torch.manual_seed(0)
    return FAMILIES[name]()


def outputs_of(result):
    return [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf) and leaf.requires_grad]


def step(model, args, kwargs):
    """All that one forward and backward gives or changes, the generator's next draw included."""
    torch.manual_seed(1)
    model.zero_grad()
    outputs = outputs_of(model(*args, **kwargs))
    sum(each.sum() if each.ndim == 0 else each.flatten()[::3].sum() for each in outputs).backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    return outputs, gradients, dict(model.named_buffers()), torch.rand(1)
