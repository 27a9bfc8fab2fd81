"""The profiler's advice, followed to the letter."""

import gc
import pickle
import re
import weakref

import monai
import pytest
import segmentation_models_pytorch as smp
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn

import slimskip
from slimskip.backends.sizes import parse_bytes
from slimskip.backends.structures import flatten
from slimskip.layers.torch import LinearCrossEntropy
from slimskip.profiling import load, profile


def chain(*extra):
    stages = (nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.Tanh()) for _ in range(8))
    return nn.Sequential(nn.Conv2d(3, 8, 1), *stages, *extra)


def small_bert():
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}
    return transformers.BertModel(
        transformers.BertConfig(vocab_size=50, num_hidden_layers=6, **sizes)
    )


def images(batch, side, channels=3):
    return lambda: torch.randn(batch, channels, side, side)


TRAINED = {
    "chain": (chain, images(8, 64)),
    "DenseNet": (lambda: torchvision.models.DenseNet(8, (6, 6), 16, num_classes=3), images(8, 96)),
    "ResNet": (lambda: timm.create_model("test_resnet"), images(16, 128)),
    "ViT": (lambda: timm.create_model("test_vit"), images(16, 160)),
    "MONAI": (lambda: monai.networks.nets.BasicUNet(2, features=[8] * 6), images(4, 96, 1)),
    "BERT": (small_bert, lambda: torch.randint(50, (16, 64))),
}
INFERRED = {
    "chain": (chain, images(1, 200), True),
    "smp U-Net": (
        lambda: smp.Unet("resnet18", 3, None, decoder_channels=[8] * 3),
        images(1, 512),
        True,
    ),
    "instance norm": (
        lambda: chain(nn.InstanceNorm2d(8), nn.Conv2d(8, 1, 1)),
        images(1, 400),
        True,
    ),
    "classifier": (lambda: timm.create_model("test_resnet"), images(2, 256), False),
    "many small images": (chain, images(64, 24), False),
}


def step_of(model, x):
    def step():
        sum(y.sum() for y in flatten(model(x))).backward()
        model.zero_grad()

    return step


@pytest.mark.parametrize("name", TRAINED)
def test_converting_saves_what_was_promised_and_is_not_advised_twice(name):
    model, x = (make() for make in TRAINED[name])
    before = profile(step_of(model, x))
    state = pickle.dumps([x.numpy() for x in model.state_dict().values()]), torch.get_rng_state()
    assert "`slimskip.convert(model)`" in before.advice
    assert state[0] == pickle.dumps([x.numpy() for x in model.state_dict().values()])
    assert torch.equal(state[1], torch.get_rng_state())
    after = profile(step_of(slimskip.convert(model), x), warmup=1)
    assert after.peak_bytes < 0.75 * before.peak_bytes and "convert" not in after.advice
    promised = parse_bytes(re.search(r"about ([\d.]+ \w+)", before.advice)[1])
    assert 0.5 * promised < after.peak_bytes < 1.15 * promised + 2**21  # a fused block's scratch


@pytest.mark.parametrize("name", INFERRED)
@torch.no_grad()
def test_tiles_are_advised_just_where_they_work(name):
    *makers, works = INFERRED[name]
    model, x = makers[0]().eval(), makers[1]()
    before = profile(lambda: model(x))
    advised = re.search(r"`(slimskip\.tiled\(.*\))`", before.advice)
    assert bool(advised) == works == ("would not help" not in before.advice)
    if advised:
        call = advised[1]
        assert profile(
            lambda: eval(call, {"slimskip": slimskip, "model": model, "x": x})
        ).peak_bytes < (0.7 * before.peak_bytes)


@pytest.mark.parametrize(
    "loss",
    [
        lambda logits, y: F.cross_entropy(logits.mT, y).backward(),
        lambda logits, y: (
            (logits.logsumexp(2) - logits.gather(2, y[..., None])[..., 0]).sum().backward()
        ),
        lambda logits, y: logits.argmax(2),
    ],
)
def test_logits_are_found_however_they_are_used(loss):
    head, x, y = nn.Linear(16, 5000), torch.randn(8, 500, 16), torch.randint(5000, (8, 500))
    before = profile(lambda: loss(head(x), y))
    if "LinearCrossEntropy(head)" in before.advice:  # a plan is only for training
        assert head.weight.grad is None
        after = profile(lambda: LinearCrossEntropy(head)(x, returns="predictions"))
    else:
        assert "`slimskip.convert(model)` makes" in before.advice
        after = profile(lambda: loss(slimskip.convert(head)(x), y))
    assert after.peak_bytes < before.peak_bytes / 4 and "Logits" not in after.advice


@pytest.mark.filterwarnings("ignore:Recomputing saves less")
def test_logits_that_convert_would_not_cut_up_get_other_advice():
    head, x = nn.Linear(16, 5000), torch.randn(8, 100, 16)

    def advice(call, use=lambda logits: logits):
        def step():
            use(call(x)).log_softmax(2)[..., 0].sum().backward()

        return profile(step, warmup=1).advice

    assert "`cumsum` needs them whole" in advice(head, lambda logits: logits.cumsum(1))
    assert "Without `bitwise=True`" in advice(slimskip.convert(head, bitwise=True))
    assert "Under a smaller `max_bytes`" in advice(slimskip.convert(head, max_bytes="1GiB"))


def test_an_optimizers_state_is_named_when_it_is_half_of_the_peak():
    model, x = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))), torch.randn(8, 256)

    def first_step(kind):
        model.zero_grad()
        optimizer = kind(model.parameters())
        return profile(lambda: (model(x).sum().backward(), optimizer.step()))

    before = first_step(torch.optim.Adam)
    assert "optimizer's state" in before.advice and "convert" not in before.advice
    assert first_step(torch.optim.Adafactor).peak_bytes < 0.6 * before.peak_bytes
    optimizer = torch.optim.Adam(model.parameters())
    later = profile(
        lambda: (model(x).sum().backward(), optimizer.step(), optimizer.zero_grad()), warmup=1
    )
    assert "their gradients" in later.advice


def test_several_models_and_lighter_plans_get_their_own_advice():
    first, second, x = chain(), chain()[1:], torch.randn(8, 3, 64, 64)
    assert "slimskip.recompute()" in profile(lambda: second(first(x)).sum().backward()).advice
    assert 'mode="lean"' in profile(step_of(slimskip.convert(first, mode="fast"), x)).advice


def test_a_step_under_a_budget_is_told_to_lower_it():
    model, x = chain(), torch.randn(8, 3, 64, 64)
    roomy = profile(step_of(slimskip.convert(model, max_bytes="1GiB"), x))
    assert "`max_bytes` below this peak" in roomy.advice and "lean" not in roomy.advice
    budget = int(0.8 * roomy.peak_bytes)
    assert profile(step_of(slimskip.convert(model, max_bytes=budget), x)).peak_bytes <= budget


def test_a_trial_shows_nothing_to_hooks_keeps_no_model_and_is_saved(tmp_path):
    model, x, seen = chain(), torch.randn(8, 3, 64, 64), []
    report = profile(step_of(model, x))
    report.save(tmp_path / "a.json")
    assert "Expect" in report.advice
    assert (
        load(tmp_path / "a.json")[0].advice
        == pickle.loads(pickle.dumps(report)).advice
        == report.advice
    )
    model.register_forward_hook(lambda *_: seen.append(1))
    assert "Expect" not in profile(step_of(model, x)).advice and seen == [1]
    report, alive = profile(step_of(model, x)), weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None and "slimskip.convert" in report.advice
