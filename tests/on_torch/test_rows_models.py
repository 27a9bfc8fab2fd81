"""Other libraries' language models, unchanged and the choice between chunks and whole tensors."""

import copy
import warnings

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import slimskip
from slimskip.conversion import report
from tests.support.comparing import assert_same
from tests.support.on_torch.rows_tools import always_cut, tensors_made

CLASSES = 4096
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
DECODER = SIZES | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
CAUSAL, MASKED = transformers.AutoModelForCausalLM, transformers.AutoModelForMaskedLM
SEQ2SEQ = transformers.AutoModelForSeq2SeqLM
BART = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "ffn_dim")}
FAMILIES = {
    "llama": (CAUSAL, DECODER | {"tie_word_embeddings": True}),
    "gemma2": (CAUSAL, DECODER),  # with a soft cap
    "phi3": (CAUSAL, DECODER | {"pad_token_id": 0}),  # with one product for both gates
    "gpt2": (CAUSAL, {"n_embd": 16, "n_layer": 2, "n_head": 2}),
    "bert": (MASKED, SIZES | {"num_attention_heads": 2}),
    "t5": (SEQ2SEQ, {"d_model": 16, "d_ff": 32, "num_layers": 1, "decoder_start_token_id": 0}),
    "bart": (SEQ2SEQ, BART | {"d_model": 16}),
}


def build(family, **changes):
    kind, sizes = FAMILIES[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{"vocab_size": CLASSES} | sizes | changes)
    return kind.from_config(config).train()


def batch(seed, shape=(8, 128)):
    tokens = torch.randint(3, CLASSES, shape, generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(shape[1]) < shape[1] - 2 * torch.arange(shape[0])[:, None]
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(~mask, -100)}


def train(model, call, shape=(8, 128)):
    optimiser, losses = torch.optim.SGD(model.parameters(), 0.1), []
    torch.manual_seed(1)
    for step in range(3):
        optimiser.zero_grad()
        losses.append(call(**batch(step, shape)).loss)
        losses[-1].backward()
        optimiser.step()
    return losses, [each.grad for each in model.parameters()]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_of_a_model_with_labels_are_never_made(family):
    plain = build(family).double()
    lean = slimskip.convert(copy.deepcopy(plain))
    with always_cut(), tensors_made() as widths:
        found = train(lean, lean, (2, 9))
    # Their losses and norms work in float32.
    assert_same(found, train(plain, plain, (2, 9)), 1e-5)
    assert CLASSES not in widths
    assert any(f"widened to {CLASSES}" in name for name, _ in report(lean).plan.rows)


def peak(call, inputs):
    return slimskip.profile(lambda: call(**inputs).loss.backward()).peak_bytes


@pytest.mark.filterwarnings("ignore:Recomputing saves less")  # under `bitwise=True`
def test_the_first_step_already_takes_a_fraction_of_the_memory():
    model, inputs = build("llama"), batch(0, (16, 128))
    lean, logits = slimskip.convert(model), 16 * 128 * CLASSES * 4
    assert max(peak(lean, inputs), peak(lean, inputs)) < logits / 2
    assert peak(slimskip.convert(model, bitwise=True), inputs) > 2 * logits
    assert "rounded in another order" in str(report(lean))


def test_bitwise_keeps_plain_codes_bits():
    plain = build("llama")
    lean = slimskip.convert(copy.deepcopy(plain), bitwise=True)
    with warnings.catch_warnings(action="ignore"):  # it saves little
        assert_same(train(lean, lean), train(plain, plain), None)
    assert report(lean).plan.rows == ()


@pytest.mark.parametrize(("shape", "family"), [((16, 128), "llama"), ((32, 64), "gpt2")])
def test_the_least_budget_holds_in_every_step(shape, family):
    model, inputs = build(family), batch(0, shape)
    with pytest.raises(slimskip.BudgetError) as error:
        slimskip.convert(model, max_bytes=1)(**inputs)
    lean = slimskip.convert(model, max_bytes=(least := error.value.least_bytes))
    assert least < shape[0] * shape[1] * CLASSES * 4 / 2
    for _ in range(3):
        model.zero_grad()
        assert peak(lean, inputs) <= least


def test_a_budget_that_whole_logits_fit_gives_plain_codes_bits():
    plain = build("llama")
    lean = slimskip.convert(copy.deepcopy(plain), max_bytes="2GiB")
    assert_same(train(lean, lean), train(plain, plain), None)
    assert report(lean).plan.rows == ()


class Block(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.up, self.down = nn.Linear(16, middle), nn.Linear(middle, 16)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


class AfterALargerStage(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block(64)

    def forward(self, x):
        larger = x.repeat(1, 16).sin().mul(self.block.up.weight[0, 0]).sin()
        return self.block(larger.view(len(x), -1, 16).mean(1))


def test_the_middle_of_an_mlp_is_cut_up_if_it_sets_the_peak():
    model, x = nn.Sequential(Block(256), Block(256)), torch.randn(1 << 14, 16)
    lean, middle = slimskip.convert(model), len(x) * 256 * 4
    for _ in range(2):
        assert slimskip.profile(lambda: lean(x).sum().backward()).peak_bytes < middle


@pytest.mark.filterwarnings("ignore:Recomputing saves less")
def test_one_that_does_not_set_the_peak_stays_bit_for_bit_and_is_not_deferred_again():
    model, x = AfterALargerStage(), torch.randn(1 << 14, 16)
    lean = slimskip.convert(model)
    expected = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
    for is_first in (True, False):
        with tensors_made() as widths:
            found = torch.autograd.grad(lean(x).square().sum(), list(model.parameters()))
        assert_same(found, expected, None)
        assert (bool(widths), report(lean).plan.rows) == (is_first, ())


def test_a_loss_that_needs_large_logits_whole_warns_and_a_later_one_is_cut_again():
    lean, tokens = slimskip.convert(build("llama")), batch(0, (16, 128))["input_ids"]
    with pytest.warns(slimskip.SlimskipWarning, match="32.0 MiB.*made whole, because `flip`"):
        lean(tokens).logits.flip(0)
    with tensors_made() as widths:
        lean(tokens).logits.logsumexp(-1).sum().backward()
    assert CLASSES not in widths


def test_a_budget_counts_logits_that_the_caller_makes_whole():
    lean = slimskip.convert(build("llama"), max_bytes="30MiB")
    tokens = batch(0, (12, 128))["input_ids"]
    with pytest.warns(slimskip.SlimskipWarning, match="made whole"):
        lean(tokens).logits.flip(0)
    with pytest.raises(slimskip.BudgetError):
        lean(tokens)


def test_verify_passes_a_model_whose_logits_are_not_made():
    model = build("llama")
    lean = slimskip.convert(model)
    slimskip.verify(model, lean, batch(0)["input_ids"])
    lean(**batch(0))
    assert report(lean).plan.rows


def test_offloading_gives_the_same_step():
    plain = build("llama")
    lean = slimskip.convert(copy.deepcopy(plain))

    def offloaded(**inputs):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
            return lean(**inputs)

    with always_cut(), tensors_made() as widths:
        found = train(lean, offloaded, (2, 9))
    assert_same(found, train(plain, plain, (2, 9)), 1e-5)
    assert widths == []


@pytest.mark.parametrize("bf16", [False, True])
def test_the_trainer_with_lora_and_accumulation(bf16, tmp_path):
    rows = batch(0, (12, 24))
    data = [{name: x[at] for name, x in rows.items()} for at in range(12)]
    settings = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        learning_rate=0.01,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=bf16,
    )
    found = []
    for wrap in (lambda model: model, slimskip.convert):
        lora = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
        trainer = transformers.Trainer(
            wrap(peft.get_peft_model(build("llama"), lora)), settings, train_dataset=data
        )
        with always_cut(), tensors_made() as widths:
            trainer.train()
        logs = trainer.state.log_history[:3]
        found.append(torch.tensor([[each["loss"], each["grad_norm"]] for each in logs]))
    assert_same(*found, 0.02 if bf16 else 1e-5)
    assert CLASSES not in widths
