"""LoRA on bitsandbytes' quantised layers, set up as PEFT's guide to quantisation does it."""

import os
import tempfile
from functools import partial

from benchmarks.harness import Case, Step
from benchmarks.rows import RIVALS
from benchmarks.tables import COMPILED_PEER, Table, race
from benchmarks.training import step_of

CLASSES = 256


def lora_model(bits: int, checkpoints: bool = False, width: int = 256, depth: int = 8):
    os.environ.setdefault("HF_HUB_OFFLINE", "1")  # or bitsandbytes may look for a kernel there
    import peft
    import torch
    from transformers import BitsAndBytesConfig, LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 11 * width // 4, "num_hidden_layers": depth}
    config = LlamaConfig(vocab_size=CLASSES, num_attention_heads=4, use_cache=False, **sizes)
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    quantisation = BitsAndBytesConfig(**nf4 if bits == 4 else {"load_in_8bit": True})
    with tempfile.TemporaryDirectory() as folder:
        LlamaForCausalLM(config).save_pretrained(folder)
        model = LlamaForCausalLM.from_pretrained(
            folder, quantization_config=quantisation, device_map="cpu"
        )
    model = peft.prepare_model_for_kbit_training(model, checkpoints, {"use_reentrant": False})
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    return peft.get_peft_model(model, adapters).train()


def training_step(bits: int, method: str, compiles: bool = False) -> Step:
    model = lora_model(bits, method == "checkpoint")
    import torch

    import slimskip
    from benchmarks.compiling import compiled

    model = slimskip.convert(model) if method == "lean" else model
    call, tokens = compiled(model) if compiles else model, torch.randint(CLASSES, (4, 256))
    return step_of(model, lambda: call(tokens, labels=tokens).loss)


def lora(bits: int) -> Table:
    builder = "benchmarks.quantised:training_step"
    cases = {name: Case(builder, {"bits": bits, "method": each}) for name, each in RIVALS.items()}
    if bits == 4:
        options = {"bits": bits, "method": "checkpoint", "compiles": True}
        cases[COMPILED_PEER] = Case(builder, options)
    return race(f"LoRA on a Llama in {bits} bits, 4x256 tokens", cases)


TABLES = {f"{bits}-bit": partial(lora, bits) for bits in (4, 8)}
