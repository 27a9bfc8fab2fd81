"""Unchanged language models and decoder loops, whose wide tensors `convert` never makes."""

import contextlib
from functools import partial

from benchmarks.harness import Case, Step
from benchmarks.tables import Table, race
from benchmarks.training import chunked_loss, step_of

CLASSES, WIDTH = 16_000, 128
RIVALS = {"plain": "plain", "`checkpoint`": "checkpoint", "lean": "lean"}
WITH_CHUNKED_LOSS = {**RIVALS, "`checkpoint`, chunked loss": "chunked"}


def llama(method: str, classes: int = CLASSES, width: int = WIDTH):
    """`method` is one of `RIVALS`, or "chunked": `checkpoint` beside torch's chunked loss."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from slimskip import convert

    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 4}
    config = LlamaConfig(
        vocab_size=classes,
        num_attention_heads=4,
        tie_word_embeddings=True,
        use_cache=False,
        **sizes,
    )
    model = LlamaForCausalLM(config).train()
    if method in ("checkpoint", "chunked"):
        model.activation_checkpointing_enable()
    return convert(model) if method == "lean" else model


def next_token_loss(model, tokens, is_chunked: bool):
    if is_chunked:
        return chunked_next_token_loss(model, model.model(tokens).last_hidden_state, tokens)
    return model(tokens, labels=tokens).loss


def chunked_next_token_loss(model, features, tokens):
    return chunked_loss(model.lm_head, features[:, :-1], tokens[:, 1:])


def _scope(method: str):
    from slimskip import recompute

    return recompute() if method == "lean" else contextlib.nullcontext()


def labels_step(method: str, classes: int = CLASSES, batch: tuple[int, int] = (2, 1024)) -> Step:
    import torch

    model, tokens = llama(method, classes), torch.randint(classes, batch)
    return step_of(model, lambda: next_token_loss(model, tokens, method == "chunked"))


def preference_step(method: str) -> Step:
    import torch

    model, tokens = llama(method), torch.randint(CLASSES, (2, 1024))

    def loss():
        log_probs = model(tokens).logits[:, :-1].log_softmax(-1)
        chosen, rejected = log_probs.gather(-1, tokens[:, 1:, None]).sum((1, 2))
        return -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected))

    return step_of(model, loss)


def distillation_step(method: str) -> Step:
    import torch
    import torch.nn.functional as F

    student, teacher = llama("plain" if method == "lean" else method), llama("plain").eval()
    tokens = torch.randint(CLASSES, (2, 1024))

    def loss():
        with _scope(method):
            with torch.no_grad():
                targets = F.softmax(teacher(tokens).logits / 2, dim=-1)
            log_probs = F.log_softmax(student(tokens).logits / 2, dim=-1)
            return F.kl_div(log_probs, targets, reduction="batchmean")

    return step_of(student, loss)


def decoder_step(method: str, classes: int = 8000, batch: int = 32, steps: int = 100) -> Step:
    import torch
    from torch import nn
    from torch.utils.checkpoint import checkpoint

    torch.manual_seed(0)
    parts = nn.Embedding(classes, WIDTH), nn.GRUCell(WIDTH, WIDTH), nn.Linear(WIDTH, classes)
    (embed, cell, head), tokens = parts, torch.randint(classes, (batch, steps + 1))

    def advance(token, state):
        state = cell(embed(token), state)
        return head(state).log_softmax(-1), state

    if method == "checkpoint":
        advance = partial(checkpoint, advance, use_reentrant=False)

    def loss():
        with _scope(method):
            outputs, state = [], torch.zeros(batch, WIDTH)
            for token in tokens[:, :-1].unbind(1):
                log_probs, state = advance(token, state)
                outputs.append(log_probs)
            stacked = torch.stack(outputs, 1)
            return nn.functional.nll_loss(stacked.flatten(0, 1), tokens[:, 1:].flatten())

    return step_of(nn.ModuleList(parts), loss)


def table(title: str, builder: str, rivals: dict[str, str] = RIVALS, **options) -> Table:
    cases = {
        name: Case(f"{__name__}:{builder}", {"method": method, **options})
        for name, method in rivals.items()
    }
    return race(title, cases)


TABLES = {
    "labels": partial(table, "Llama with `labels=`", "labels_step", WITH_CHUNKED_LOSS),
    "preference": partial(table, "Preference loss", "preference_step"),
    "distillation": partial(table, "Distillation", "distillation_step"),
    "mlp": partial(table, "Llama whose MLP counts", "labels_step", classes=256, batch=(16, 512)),
    "decoder": partial(table, "Decoder that stacks a list", "decoder_step"),
}
