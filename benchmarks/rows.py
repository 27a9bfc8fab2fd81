"""Unchanged language models and decoder loops, whose wide tensors `convert` never makes."""

import contextlib
from functools import partial

from benchmarks.harness import Case, Step
from benchmarks.tables import Table, race

CLASSES, WIDTH = 16_000, 128
PRETRAINED, LONGEST, CAP_MIB = "HuggingFaceTB/SmolLM2-135M-Instruct", 8192, 2048
RIVALS = {"plain": "plain", "`checkpoint`": "checkpoint", "lean": "lean"}


def llama(method: str, classes: int = CLASSES):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": 4}
    config = LlamaConfig(
        vocab_size=classes,
        num_attention_heads=4,
        tie_word_embeddings=True,
        use_cache=False,
        **sizes,
    )
    model = LlamaForCausalLM(config).train()
    if method == "checkpoint":
        model.activation_checkpointing_enable()
    return model


def _step(model, loss) -> Step:
    def step() -> None:
        loss().backward()
        model.zero_grad()

    return step


def _converted(model, method: str):
    from slimskip import convert

    return convert(model) if method == "lean" else model


def _scope(method: str):
    from slimskip import recompute

    return recompute() if method == "lean" else contextlib.nullcontext()


def labels_step(method: str, classes: int = CLASSES, batch: tuple[int, int] = (2, 1024)) -> Step:
    import torch

    model, tokens = _converted(llama(method, classes), method), torch.randint(classes, batch)
    return _step(model, lambda: model(tokens, labels=tokens).loss)


def held_step(method: str) -> Step:
    import torch

    model, tokens = _converted(llama(method), method), torch.randint(CLASSES, (2, 1024))

    def step() -> None:
        outputs = model(tokens, labels=tokens)
        outputs.loss.backward()
        model.zero_grad()

    return step


def preference_step(method: str) -> Step:
    import torch

    model, tokens = _converted(llama(method), method), torch.randint(CLASSES, (2, 1024))

    def loss():
        log_probs = model(tokens).logits[:, :-1].log_softmax(-1)
        chosen, rejected = log_probs.gather(-1, tokens[:, 1:, None]).sum((1, 2))
        return -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected))

    return _step(model, loss)


def distillation_step(method: str) -> Step:
    import torch
    import torch.nn.functional as F

    student, teacher = llama(method), llama("plain").eval()
    tokens = torch.randint(CLASSES, (2, 1024))

    def loss():
        with _scope(method):
            with torch.no_grad():
                targets = F.softmax(teacher(tokens).logits / 2, dim=-1)
            log_probs = F.log_softmax(student(tokens).logits / 2, dim=-1)
            return F.kl_div(log_probs, targets, reduction="batchmean")

    return _step(student, loss)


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

    return _step(nn.ModuleList(parts), loss)


def with_lora(method: str):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    model.config.use_cache = False
    if method == "checkpoint":
        model.activation_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")).train()
    return _converted(model, method)


def _longest(method: str) -> tuple[int, float]:
    """Memory grows in proportion, so two short steps tell where to start trying."""
    import torch

    from slimskip import profile

    def mebibytes(length: int) -> float:
        model = with_lora(method)  # anew, since it is a first step that has to fit
        tokens = torch.randint(model.config.vocab_size, (1, length))
        step = _step(model, lambda: model(tokens, labels=tokens).loss)
        return (profile(step).peak_bytes + sum(x.nbytes for x in model.parameters())) / 2**20

    short, longer = mebibytes(256), mebibytes(512)
    length = min(256 + (CAP_MIB - short) / max(longer - short, 1) * 256, LONGEST) // 64 * 64
    while (taken := mebibytes(int(length))) > CAP_MIB:
        length -= max(64, length * (1 - CAP_MIB / taken) // 64 * 64)
    return int(length), taken


def longest_sequences() -> Table:
    found = {name: _longest(method) for name, method in RIVALS.items()}
    rows = [[name, f"{length:,}", f"{taken:.0f}"] for name, (length, taken) in found.items()]
    title = "The longest sequence in 2 GiB, for SmolLM2-135M with LoRA"
    return Table(title, ["", "Tokens", "MiB, with the weights"], rows)


def table(title: str, builder: str, **options) -> Table:
    cases = {
        name: Case(f"{__name__}:{builder}", {"method": method, **options})
        for name, method in RIVALS.items()
    }
    return race(title, cases)


TABLES = {
    "labels": partial(table, "Llama with `labels=`", "labels_step"),
    "held": partial(table, "The same, with its outputs held", "held_step"),
    "preference": partial(table, "Preference loss", "preference_step"),
    "distillation": partial(table, "Distillation", "distillation_step"),
    "mlp": partial(table, "Llama whose MLP counts", "labels_step", classes=256, batch=(16, 512)),
    "decoder": partial(table, "Decoder that stacks a list", "decoder_step"),
    "longest": longest_sequences,
}
