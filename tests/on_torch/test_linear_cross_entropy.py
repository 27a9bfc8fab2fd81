"""`LinearCrossEntropy` against torch's own cross-entropy, in float64."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from slimskip import SlimskipWarning, convert, profile
from slimskip.backends.algorithms.loss import cross_entropy, scoring
from slimskip.backends.torch import chunks, internals
from slimskip.layers.torch import Decoder, LinearCrossEntropy
from tests.support.comparing import assert_same

WIDTH, CLASSES = 5, 11


class LowRank(nn.Module):
    def __init__(self, width=WIDTH, classes=CLASSES):
        super().__init__()
        self.base = nn.Linear(width, classes).requires_grad_(False)
        self.down, self.up = nn.Linear(width, 2, bias=False), nn.Linear(2, classes, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


HEADS = {
    "linear": lambda: nn.Linear(WIDTH, CLASSES),
    "no bias": lambda: nn.Linear(WIDTH, CLASSES, bias=False),
    "frozen": lambda: nn.Linear(WIDTH, CLASSES).requires_grad_(False),
    "LoRA": LowRank,
    "parametrised": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, CLASSES)),
    "log-softmax": lambda: nn.Sequential(nn.Linear(WIDTH, CLASSES), nn.LogSoftmax(-1)),
}


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(cross_entropy, "chunk_rows", lambda *_, on_cpu: 4)
    monkeypatch.setattr(scoring, "_CHUNK_ROWS", 4)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("mode", ["lean", "fast", "plain"])
def test_every_option_gives_torchs_loss_gradients_and_predictions(small_chunks, head, mode):
    @settings(max_examples=15)
    @given(
        st.lists(st.integers(1, 5), min_size=1, max_size=3),
        st.sampled_from([0.0, 0.1]),
        st.sampled_from([None, 0.7]),
        st.sampled_from(["mean", "sum", "none"]),
    )
    def check(leading, smoothing, cap, reduction):
        torch.manual_seed(0)
        module = HEADS[head]().double()
        x = torch.randn(*leading, WIDTH, dtype=torch.float64, requires_grad=True)
        y, mask = torch.randint(CLASSES, leading), torch.rand(leading) < 0.8
        weights = torch.rand(leading, dtype=torch.float64, requires_grad=True)
        options = {"label_smoothing": smoothing, "ignore_index": 3}
        logits = module(x) if cap is None else cap * torch.tanh(module(x) / cap)
        scales = weights * mask * (y != 3)
        rows = F.cross_entropy(logits.view(-1, CLASSES), y.flatten(), reduction="none", **options)
        expected = rows.view(leading) * scales
        if reduction != "none":
            expected = expected.sum() / (
                scales.sum() if reduction == "mean" and scales.any() else 1
            )
        layer = LinearCrossEntropy(module, mode, logit_soft_cap=cap)
        options |= {"weights": weights, "mask": mask, "reduction": reduction}
        loss, predictions = layer(x, y, returns=("loss", "predictions"), **options)
        sources = [x, weights, *(each for each in module.parameters() if each.requires_grad)]
        found, wanted = (
            [z, *torch.autograd.grad(z.sin().sum(), sources)] for z in (loss, expected)
        )
        torch.testing.assert_close(found, wanted, rtol=1e-11, atol=1e-11)
        assert torch.equal(predictions, logits.argmax(-1))
        torch.testing.assert_close(layer(x), logits)
        torch.testing.assert_close(layer(x, returns="log_probs"), logits.log_softmax(-1))

    check()


def test_a_tied_head_under_a_plan_and_a_second_backward():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Embedding(CLASSES, WIDTH), *[nn.Tanh()] * 3).double()
    head, y = nn.Linear(WIDTH, CLASSES, bias=False), torch.randint(CLASSES, (6, 9))
    head.weight = body[0].weight
    expected = torch.autograd.grad(3 * F.cross_entropy(head(body(y)).mT, y), head.weight)
    loss = 3 * LinearCrossEntropy(head)(convert(body, max_bytes="1GiB")(y), y)
    for retain in (True, False):
        found = torch.autograd.grad(loss, head.weight, retain_graph=retain)
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("head", [nn.Linear, LowRank])
@pytest.mark.parametrize("mode", ["lean", "fast"])
def test_the_logits_are_never_held(head, mode):
    layer = LinearCrossEntropy(head(16, 8000), mode)
    x, y = torch.randn(4, 1024, 16, requires_grad=True), torch.randint(8000, (4, 1024))
    peak = profile(lambda: layer(x, y, returns=("loss", "predictions"))[0].backward()).peak_bytes
    assert peak < 4 * 4096 * 8000 / 5


class Identity(nn.Module):
    def forward(self, token, state, context):
        return 30 * F.one_hot(token, CLASSES).double(), state


class OwnSoftmax(nn.Module):
    def forward(self, x):
        return x.softmax(-1)


@pytest.mark.parametrize("mode", ["lean", "plain"])
def test_a_head_that_ends_in_softmax_gets_no_second_one(mode):
    tokens, head = torch.arange(10).view(2, 5), nn.Sequential(nn.Identity(), nn.Softmax(-1))
    features = Identity()(tokens, None, None)[0]
    decoder = Decoder(Identity(), head, mode=mode)
    assert 0 <= decoder(tokens, targets=tokens) < 1e-10
    assert 0 <= LinearCrossEntropy(head, mode)(features, tokens) < 1e-10
    torch.testing.assert_close(decoder(tokens), head(features))
    drawn = decoder.generate(tokens[:, 1], max_steps=20, sample=True)
    assert (drawn.tokens == tokens[:, 1:2]).all() and drawn.scores.abs().max() < 1e-9
    hidden = Decoder(Identity(), OwnSoftmax(), mode=mode)
    for call in (
        lambda: hidden(tokens, targets=tokens),
        lambda: hidden.generate(tokens[:, 0], max_steps=2),
        lambda: LinearCrossEntropy(OwnSoftmax(), mode)(features, tokens),
    ):
        with pytest.raises(ValueError, match="softmax"):
            call()


def test_a_batch_norm_in_the_head_sees_the_whole_batch(small_chunks):
    head = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, CLASSES))
    x, y, twin = torch.randn(20, WIDTH), torch.randint(CLASSES, (20,)), copy.deepcopy(head)
    with pytest.warns(SlimskipWarning, match="batch norm"):
        torch.testing.assert_close(LinearCrossEntropy(head)(x, y), F.cross_entropy(twin(x), y))
    torch.testing.assert_close(head.state_dict(), twin.state_dict())


class WideHead(nn.Module):
    def __init__(self, is_fused, is_transposed):
        super().__init__()
        self.trunk, head = nn.Sequential(nn.Linear(8, 16), nn.Tanh()), nn.Linear(16, 16_000)
        if is_transposed:
            head.weight.data = head.weight.data.t().contiguous().t()
        self.head, self.is_fused = LinearCrossEntropy(head) if is_fused else head, is_fused

    def forward(self, x, y):
        if self.is_fused:
            return self.head(self.trunk(x), y, reduction="none").sin().sum()
        return F.cross_entropy(self.head(self.trunk(x)), y, reduction="none").sin().sum()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("way", ["layer", "converted layer", "converted"])
def test_the_products_of_onednn_give_torchs_gradients(monkeypatch, way, is_transposed):
    def step(model, x):
        loss = model(x, y)
        return [each.double() for each in (loss, *torch.autograd.grad(loss, [*model.parameters()]))]

    monkeypatch.setattr(chunks, "WIDE_VECTORS", True)
    spy = mock.Mock(wraps=internals.onednn_linear.found)
    monkeypatch.setattr(internals.onednn_linear, "found", spy)
    torch.manual_seed(0)
    x, y = torch.randn(300, 8), torch.randint(16_000, (300,))
    torch.manual_seed(0)
    expected = step(WideHead(False, is_transposed).double(), x.double())
    torch.manual_seed(0)
    model = WideHead("layer" in way, is_transposed)
    model = convert(model) if "converted" in way else model
    for _ in range(3):
        assert_same(step(model, x), expected, 1e-4)
    assert spy.called


X, Y = torch.zeros(2, 3, WIDTH), torch.zeros(2, 3, dtype=torch.long)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer: layer(X, Y[0]), "shape of the rows"),
        (lambda layer: layer(X, Y.float()), "integers"),
        (lambda layer: layer(X, Y + CLASSES), "vocabulary"),
        (lambda layer: layer(X[0, 0], Y[0, 0]), "rows"),
        (lambda layer: layer(X, returns="loss"), "needs `targets`"),
        (lambda layer: layer(X, Y, returns="state"), "returns"),
        (lambda layer: LinearCrossEntropy(layer.head, logit_soft_cap=0), "above 0"),
        (lambda layer: LinearCrossEntropy(layer.head.weight), "head"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=f"{message}.*Received: "):
        call(LinearCrossEntropy(nn.Linear(WIDTH, CLASSES)))
