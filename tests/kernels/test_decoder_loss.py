import numpy as np
import pytest
import torch

import slimskip
from slimskip.backends.algorithms.loss import cross_entropy as algorithm
from slimskip.backends.kernels.cross_entropy import softmax_loss
from slimskip.backends.torch.kernel_runner import TorchRunner
from tests.reference import decoder as reference
from tests.support.comparing import assert_same
from tests.support.kernel_tools import guarded, watched
from tests.support.on_torch.decoder_tools import Case
from tests.support.on_torch.rows_tools import LanguageModel, always_cut, tokens

RUNNER = TorchRunner(torch.device("cpu"))
TOLERANCES = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def expected(logits, targets, scales, smoothing):
    logits, classes = logits.double().numpy(), logits.shape[1]
    wanted = (1 - smoothing) * (
        targets.numpy()[:, None] == np.arange(classes)
    ) + smoothing / classes
    gradient = (np.exp(reference.log_softmax(logits)) - wanted) * scales.numpy()[:, None]
    return reference.cross_entropy(logits, targets.numpy(), None, smoothing, "none"), gradient


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("classes", "smoothing"), [(1, 0.1), (5, 0.0), (512, 0.1), (513, 0.0), (1025, 1.0), (8195, 0.1)]
)
def test_any_vocabulary_matches_the_reference_within_its_bounds(dtype, classes, smoothing):
    torch.manual_seed(classes)
    logits = (torch.randn(3, classes) * 3).to(dtype)
    targets, scales = torch.tensor([classes - 1, -1, 0]), torch.tensor([0.7, 0.0, -1.0])
    wanted = expected(logits, targets, scales, smoothing)
    views, checks = zip(*map(guarded, (logits, targets, scales)), strict=True)
    with watched() as seen:
        losses, gradient = softmax_loss(RUNNER, *views, smoothing)
    for check in checks:
        check()
    assert len(seen) == 1
    assert gradient.data_ptr() == views[0].data_ptr()
    np.testing.assert_allclose(losses, wanted[0], rtol=2e-6, atol=2e-6)
    np.testing.assert_allclose(gradient.double(), wanted[1], atol=TOLERANCES[dtype])


def test_without_scales_the_logits_are_left_alone():
    logits, targets = torch.randn(9, 2).T, torch.tensor([3, 8], dtype=torch.int32)
    before = logits.clone()
    with watched():
        losses, gradient = softmax_loss(RUNNER, logits, targets, None, 0.0)
    assert gradient is None
    assert torch.equal(logits, before)
    np.testing.assert_allclose(losses, expected(before, targets, torch.ones(2), 0)[0], rtol=1e-5)


def test_huge_logits_and_a_whole_block_of_banned_tokens():
    logits = torch.randn(2, 700) * 50 + 1e4
    logits[:, :600] = -torch.inf
    targets, scales = torch.tensor([650, -1]), torch.tensor([1.0, 0.0])
    wanted = expected(logits[:, 600:], targets - 600, scales, 0.0)
    losses, gradient = softmax_loss(RUNNER, logits, targets, scales, 0.0)
    np.testing.assert_allclose(losses, wanted[0], rtol=1e-6)
    np.testing.assert_allclose(gradient, np.pad(wanted[1], [(0, 0), (600, 0)]), atol=1e-6)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_decoder_uses_the_kernel_and_matches_the_plain_loop(monkeypatch, reduction):
    monkeypatch.setenv("SLIMSKIP_KERNELS", "on")
    monkeypatch.setattr(algorithm, "chunk_rows", lambda *_, on_cpu: 8)
    results = []
    with watched() as seen:
        for mode in ("lean", "plain"):
            case = Case(mode).as_float32()
            case.targets[1] = -100
            loss = case.loss(reduction=reduction, label_smoothing=0.1)
            results.append((loss, case.gradients(loss.sum() * 3)))
    assert [each.name for each in seen].count("_softmax_loss") >= 3
    assert_same(*results, 2e-5)


@pytest.mark.filterwarnings("ignore:Recomputing saves less")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_converted_models_cross_entropy_uses_the_kernel(monkeypatch, reduction):
    monkeypatch.setenv("SLIMSKIP_KERNELS", "on")
    model, results = LanguageModel(), []
    with watched() as seen, always_cut():
        for call in (slimskip.convert(model), model):
            logits = call(tokens()).mT
            loss = torch.nn.functional.cross_entropy(logits, tokens(1), reduction=reduction)
            results.append((loss, torch.autograd.grad(loss.sum() * 3, model.head.weight)))
    assert [each.name for each in seen].count("_softmax_loss") >= 5
    assert_same(*results, 2e-5)
