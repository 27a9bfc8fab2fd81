"""Fine-tuning on the quantised weights of bitsandbytes and torchao."""

import peft
import pytest
import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import LlamaConfig, LlamaForCausalLM

import slimskip
from benchmarks import quantised
from slimskip.conversion import report
from tests.support.comparing import assert_same

pytestmark = pytest.mark.slow
TOKENS = torch.randint(quantised.CLASSES, (8, 64), generator=torch.Generator().manual_seed(0))


def with_bitsandbytes(bits, checkpoints=False):
    return quantised.lora_model(bits, checkpoints, width=64, depth=6)


def with_torchao():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 6}
    config = LlamaConfig(vocab_size=256, num_attention_heads=4, use_cache=False, **sizes)
    model = peft.get_peft_model(LlamaForCausalLM(config), peft.LoraConfig())
    quantize_(
        model, Int8WeightOnlyConfig(), lambda _, name: name.endswith(("base_layer", "up_proj"))
    )
    return model.train()


def tuned(model, autocast=False):
    """Three steps, since LoRA starts at zero and hides a wrong gradient in the first."""
    weights, found = [x for x in model.parameters() if x.requires_grad], []
    optimiser = torch.optim.AdamW(weights, 0.01)
    for _ in range(3):
        optimiser.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            loss = model(TOKENS, labels=TOKENS).loss
        loss.backward()
        optimiser.step()
        found += [loss, *(x.grad for x in weights)]
    return found


def peak(model):
    return slimskip.profile(lambda: model(TOKENS, labels=TOKENS).loss.backward()).peak_bytes


@pytest.mark.parametrize(("bits", "autocast"), [(4, False), (4, True), (8, False)])
def test_bitsandbytes_gives_plain_bits_in_less_than_checkpoint_takes(bits, autocast):
    lean = slimskip.convert(with_bitsandbytes(bits))
    assert_same(tuned(lean, autocast), tuned(with_bitsandbytes(bits), autocast), None)
    kept = " ".join(why for why, _ in report(lean).plan.kept)
    assert "gemm_4bit" not in kept and ("holds it on its `ctx`" in kept) == (bits == 8)
    if not autocast:
        assert peak(lean) < peak(with_bitsandbytes(bits, checkpoints=True))


def test_the_checkpointing_that_peft_turns_on_is_named():
    with pytest.warns(slimskip.SlimskipWarning, match="use_gradient_checkpointing=False"):
        peak(slimskip.convert(with_bitsandbytes(4, checkpoints=True)))


def test_torchao_gives_plain_bits_in_less_memory():
    lean, plain = slimskip.convert(with_torchao()), with_torchao()
    assert_same(tuned(lean), tuned(plain), None)
    assert peak(lean) < 0.35 * peak(plain)
