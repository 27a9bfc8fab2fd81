import re
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download

SCRIPT = Path(__file__).parents[2] / "examples" / "finetune_budget.py"


@pytest.fixture(autouse=True)
def online(monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)


@pytest.mark.slow
def test_a_pretrained_resnet_is_tuned_under_its_budget():
    try:
        hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except Exception as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    flags = ["--steps=2", "--held-out=32"]
    done = subprocess.run([sys.executable, SCRIPT, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    plain, lean, *process = map(float, re.findall(r"(?:plain|budget) +([\d.]+) MiB", done.stdout))
    assert lean <= 180 < plain
    assert "Growth of the whole process" in done.stdout and process[1] < process[0]
    assert "held-out accuracy" in done.stdout


@pytest.mark.slow
def test_a_language_model_is_tuned_with_plain_codes_gradients():
    try:
        hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except Exception as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    command = [sys.executable, SCRIPT.with_stem("finetune_language_model"), "--steps=2"]
    done = subprocess.run([*command, "--batch=2", "--length=24"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lean, plain = map(float, re.findall(r"gradient norm ([\d.]+)", done.stdout))
    before, after = map(float, re.findall(r"held-out loss \w+: ([\d.]+)", done.stdout))
    assert lean == pytest.approx(plain, rel=1e-3) and after < before
