import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import slimskip
from slimskip.backends import host_memory
from tests.support.recipes import recipes_for, relative_error, run, take_slimskip_out

RECIPES = recipes_for("torch")


def peak_and_gradients(recipe):
    gradients = []

    def note(optimiser, *_):
        weights = (weight for group in optimiser.param_groups for weight in group["params"])
        gradients.extend(weight.grad.numpy().copy() for weight in weights)

    torch.manual_seed(0)
    with register_optimizer_step_post_hook(note):
        return run(recipe)[0], gradients


@pytest.mark.slow
@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe_gives_plain_gradients_in_less_memory(title, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(host_memory, "free_bytes", lambda: 14 * 2**20)  # so that "auto" must save
    peak, gradients = peak_and_gradients(RECIPES[title])

    take_slimskip_out(monkeypatch)
    monkeypatch.setattr(torch, "compile", lambda model: model)
    plain_peak, expected = peak_and_gradients(RECIPES[title])
    assert relative_error(gradients, expected) < 1e-3
    assert peak < 0.7 * plain_peak


def test_a_whole_model_that_the_trainer_saves_loads_as_a_plain_one(tmp_path):
    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=8, n_head=2, n_layer=1))
    Trainer(slimskip.convert(model), TrainingArguments(tmp_path)).save_model()
    loaded = GPT2LMHeadModel.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
