"""Unchanged models under Inductor: plain, with `checkpoint` on each block, and converted."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import slimskip
from benchmarks import planning_torch, rows
from benchmarks.compiling import compiled, with_memory_budget
from benchmarks.harness import Step
from benchmarks.training import checkpoint_blocks, step_of


class Workload(NamedTuple):
    """`blocks` names the classes that get a `checkpoint`."""

    model: nn.Module
    batch: dict[str, Tensor]
    loss: Callable[[Any], Tensor]
    blocks: tuple[str, ...]


def _mean_square(result: Tensor) -> Tensor:
    return result.square().mean()


def _llama_trunk() -> Workload:
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 8}
    model = LlamaModel(LlamaConfig(vocab_size=256, num_attention_heads=4, use_cache=False, **sizes))
    batch = {"input_ids": torch.randint(256, (8, 512))}
    return Workload(model, batch, lambda x: _mean_square(x[0]), ("LlamaDecoderLayer",))


def _llama() -> Workload:
    tokens = torch.randint(rows.CLASSES, (2, 1024))
    batch = {"input_ids": tokens, "labels": tokens}
    return Workload(rows.llama("plain"), batch, lambda x: x.loss, ("LlamaDecoderLayer",))


def _resnet18() -> Workload:
    import torchvision

    model = torchvision.models.resnet18().to(memory_format=torch.channels_last)
    images = torch.randn(32, 3, 128, 128).to(memory_format=torch.channels_last)
    return Workload(model, {"x": images}, _mean_square, ("BasicBlock",))


def _family(name: str) -> Workload:
    model, images = planning_torch.build(name)
    argument, *_ = inspect.signature(model.forward).parameters
    return Workload(model, {argument: images}, _mean_square, planning_torch.FAMILIES[name][3])


BUILDERS = {"trunk": _llama_trunk, "llama": _llama, "resnet18": _resnet18}


def build(name: str, kind: str) -> Workload:
    torch.manual_seed(0)
    workload = BUILDERS[name]() if name in BUILDERS else _family(name)
    if kind == "checkpoint":
        checkpoint_blocks(workload.model, workload.blocks)
    elif kind == "lean":
        return workload._replace(model=slimskip.convert(workload.model))
    return workload


def training_step(name: str, kind: str, memory_budget: float = 1.0) -> Step:
    """`kind` is "plain", "checkpoint", "lean" or, for the Llama, "chunked" (see `rows.llama`).

    `memory_budget` is `activation_memory_budget`.
    """
    model, batch, loss, _ = build(name, "checkpoint" if kind == "chunked" else kind)
    if kind == "chunked":
        # torch's chunked loss cannot be part of a whole graph.
        trunk = compiled(lambda: model.model(batch["input_ids"])[0], fullgraph=True)
        return step_of(model, lambda: rows.chunked_next_token_loss(model, trunk(), batch["labels"]))
    call = compiled(lambda: model(**batch), fullgraph=True)
    return with_memory_budget(step_of(model, lambda: loss(call())), memory_budget)
