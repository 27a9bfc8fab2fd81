"""Unchanged models of other libraries, plain, under a plan, and under the stock remedies."""

import itertools
import math
from collections.abc import Callable
from unittest import mock

import torch
from torch import nn

import slimskip
from benchmarks import skips_torch
from benchmarks.decoder_torch import Problem
from benchmarks.harness import Step
from benchmarks.skips import STAGES
from benchmarks.training import checkpoint_blocks, step_of
from slimskip.backends.algorithms.planning import planner
from slimskip.backends.algorithms.planning.graph import Graph

_recordings = itertools.count()


class ResidualDense(nn.Module):
    """Five convolutions, each of which reads all features before it (Wang et al., ESRGAN, 2018)."""

    def __init__(self, width: int = 64, growth: int = 32) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(
            nn.Conv2d(width + at * growth, growth if at < 4 else width, 3, padding=1)
            for at in range(5)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        features = [x]
        for convolution in self.convolutions[:-1]:
            given = torch.cat(features, 1) if len(features) > 1 else x
            features.append(nn.functional.leaky_relu(convolution(given), 0.2, inplace=True))
        return self.convolutions[-1](torch.cat(features, 1)) * 0.2 + x


class ResidualInResidual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x) * 0.2 + x


class GatedNode(nn.Module):
    def __init__(self, node) -> None:
        super().__init__()
        self.concatenates, self.block = node.merge == "concat", node.block
        self.adapters = nn.ModuleList(edge.adapter for edge in node.edges if edge.adapter)
        self.gates = nn.Parameter(torch.zeros(len(self.adapters)))

    def forward(self, *sources: torch.Tensor) -> torch.Tensor:
        if not self.adapters:
            return self.block(*sources)
        edges = zip(self.gates.sigmoid(), self.adapters, sources, strict=True)
        terms = (gate * adapter(source) for gate, adapter, source in edges)
        return self.block(
            torch.cat(list(terms), 1) if self.concatenates else sum(terms, next(terms))
        )


class GatedLoop(nn.Module):
    """The skip benchmarks' graph, as a loop that knows nothing of slimskip."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes = nn.ModuleList(
            map(GatedNode, skips_torch.all_to_all(STAGES, "average").values())
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        values = [self.nodes[0](x)]
        for node in self.nodes[1:]:
            values.append(node(*values))
        return values[-1]


def _resnet() -> nn.Module:
    import torchvision

    return torchvision.models.resnet50()


def _esrgan() -> nn.Module:
    return nn.Sequential(
        *(ResidualInResidual(*(ResidualDense() for _ in range(3))) for _ in range(6))
    )


def _unet_plus_plus() -> nn.Module:
    import segmentation_models_pytorch

    return segmentation_models_pytorch.UnetPlusPlus("resnet34", encoder_weights=None)


def _vit() -> nn.Module:
    import timm

    return timm.create_model("vit_tiny_patch16_224")


class TinyLlama(nn.Module):
    def __init__(self) -> None:
        from transformers import LlamaConfig, LlamaModel

        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 16}
        config = LlamaConfig(vocab_size=32, num_attention_heads=2, use_cache=False, **sizes)
        self.trunk = LlamaModel(config)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.trunk(inputs_embeds=x).last_hidden_state


def _tiny_resnet() -> nn.Module:
    from torchvision.models.resnet import Bottleneck

    return nn.Sequential(*(Bottleneck(16, 4) for _ in range(16)))


# Each has a builder, a batch's shape, whether channels go last, and the classes of its blocks.
FAMILIES: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], bool, tuple[str, ...]]] = {
    "resnet": (_resnet, (8, 3, 224, 224), True, ("Bottleneck",)),
    "esrgan": (_esrgan, (2, 64, 48, 48), True, ("ResidualDense",)),
    "unet": (_unet_plus_plus, (4, 3, 192, 192), True, ("BasicBlock", "DecoderBlock")),
    "vit": (_vit, (16, 3, 224, 224), False, ("Block",)),
    "skips": (GatedLoop, (4, 5, 56, 56), False, ("GatedNode",)),
    "tiny-llama": (TinyLlama, (2, 8, 16), False, ("LlamaDecoderLayer",)),
    "tiny-resnet": (_tiny_resnet, (2, 16, 4, 4), False, ("Bottleneck",)),
}


def build(family: str) -> tuple[nn.Module, torch.Tensor]:
    builder, shape, channels_last, _ = FAMILIES[family]
    torch.manual_seed(0)
    model, x = builder(), torch.randn(shape)
    if channels_last:
        model, x = (each.to(memory_format=torch.channels_last) for each in (model, x))
    return model, x


def training_step(family: str, kind: str, budget: float | None = None) -> Step:
    model, x = build(family)
    if kind == "checkpoint":
        checkpoint_blocks(model, FAMILIES[family][3])
    elif kind != "plain":
        model = slimskip.convert(model, kind, max_bytes=budget)
    return step_of(model, lambda: model(x).square().mean())


def recorded_loop(ops: int) -> Graph:
    """The planner's view of a decoder's loop with about so many ops."""

    def record(steps: int) -> Graph:
        problem = Problem(batch=8, steps=steps, classes=50, width=32, positions=20)
        budget = 2**40 + next(_recordings)  # a goal of its own, so that no plan carries over
        with (
            mock.patch.object(planner, "make_plan", wraps=planner.make_plan) as spy,
            slimskip.recompute(max_bytes=budget),
        ):
            loss = problem.run(problem.tokens, problem.state, problem.head)[0].sum()
        loss.backward()
        return spy.call_args.args[0]

    return record(math.ceil(10 * ops / (len(record(20).ops) - len(record(10).ops))))
