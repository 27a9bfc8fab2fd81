"""NaN, heads that give probabilities, and narrow integers give the right value, or raise."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from slimskip.backends.algorithms.loss import softmax_check
from slimskip.layers.torch import Decoder, LinearCrossEntropy


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *given):
        return self.function(*given)


def looks_up(table):
    return Calls(lambda token, state, context: (table[token.long()], state))


def linear(weight, bias, dtype=torch.float32):
    """Not an `nn.Linear` to the library, nor to autograd."""
    weight, bias = (torch.as_tensor(x, dtype=dtype) for x in (weight, bias))
    return Calls(lambda x: x @ weight + bias)


def uses(table, head, tokens):
    """Each way in which a head's outputs get a softmax."""
    decoder = Decoder(looks_up(table), head)
    return [
        lambda: LinearCrossEntropy(head)(table[tokens], tokens),
        lambda: LinearCrossEntropy(head, "plain")(table[tokens], returns="log_probs"),
        lambda: decoder(tokens, targets=tokens),
        lambda: decoder.generate(tokens[:, 0], max_steps=2).scores,
        lambda: decoder.generate(tokens[:, 0], max_steps=2, beams=2).scores,
    ]


@pytest.mark.parametrize("head", [nn.Softmax(-1), nn.Identity()])
def test_nan_reaches_the_loss_and_the_scores(head):
    table = torch.eye(3)
    table[1, 2] = math.nan
    for use in uses(table, head, torch.tensor([[1, 0]])):
        assert use().isnan().any()
    decoder = Decoder(looks_up(table), head)
    scores = decoder.generate(torch.tensor([0]), max_steps=3, beams=3, best=3).scores
    assert scores[0, 0].isnan()  # though the likeliest path never meets it
    with pytest.raises(RuntimeError, match="nan"):
        decoder.generate(torch.tensor([1]), max_steps=1, sample=True, top_k=2)


def test_a_softmax_head_keeps_a_tiny_chance_in_float64():
    logits = torch.tensor([[0.0, 300.0]], dtype=torch.float64)
    assert LinearCrossEntropy(nn.Softmax(-1))(logits, torch.tensor([0])) == pytest.approx(300)


SOFTMAXES = {
    "op": lambda x: x.softmax(-1),
    "by hand": lambda x: x.exp() / x.exp().sum(-1, keepdim=True),
    "in bfloat16": lambda x: x.bfloat16().softmax(-1).float(),
}


@pytest.mark.parametrize("softmax", SOFTMAXES)
@pytest.mark.parametrize("classes", [2, 3, 9])
@pytest.mark.parametrize("scale", [0.0, 1.0, 80.0])
def test_a_heads_own_softmax_is_refused_from_one_row(softmax, classes, scale):
    table = scale * (2 * torch.eye(classes) - 1)
    for use in uses(table, Calls(SOFTMAXES[softmax]), torch.tensor([[1]])):
        with pytest.raises(ValueError, match="softmax"):
            use()


def test_a_softmax_is_refused_at_zero_weights_under_a_cap_and_in_the_step():
    torch.manual_seed(0)
    x, tokens = torch.randn(2, 2), torch.tensor([[0], [1], [0], [1]])
    weight = torch.zeros(2, 2, requires_grad=True)
    for call in (
        lambda: LinearCrossEntropy(Calls(lambda x: (x @ weight).softmax(-1)))(x, tokens[:2, 0]),
        lambda: LinearCrossEntropy(Calls(SOFTMAXES["op"]), logit_soft_cap=0.5)(x, tokens[:2, 0]),
        *uses(torch.tensor([[0.1, 0.9], [0.6, 0.4]]), nn.Identity(), tokens)[:4],
    ):
        with pytest.raises(ValueError, match="softmax"):
            call()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("row", "make"),
    [
        ([1.0], lambda dtype: nn.Identity()),
        ([0.25, 0.75], lambda dtype: nn.Identity()),
        ([0.25, 0.25, 0.5], lambda dtype: nn.Identity()),
        ([0.0, 1.0, 0.0, 0.0], lambda dtype: nn.Identity()),
        ([0.75, 0.25], lambda dtype: linear([[0, 1], [1, 0]], [0, 0], dtype)),
        ([0.75, 0.25], lambda dtype: linear([[0, 0], [0, 0]], [0, 0], dtype)),
        ([0.75, 0.25], lambda dtype: linear([[0] * 10] * 2, [0.1] * 10, dtype)),
        ([0.75, 0.25], lambda dtype: linear([[0.01, -0.01]] * 2, [0.5, 0.5], dtype)),
        ([-1.0, 1.0], lambda dtype: nn.Sigmoid()),
        ([0.0, 30.0], lambda dtype: nn.LogSoftmax(-1)),
    ],
)
def test_logits_that_look_like_probabilities_are_taken(row, make, dtype):
    table, head = torch.tensor([row] * 10, dtype=dtype), make(dtype)
    found = [use() for use in uses(table, head, torch.tensor([[0]]))]
    expected = -head(table).double().log_softmax(-1)[0, 0].item()
    assert [found[0].item(), found[2].item()] == pytest.approx([expected] * 2, abs=1e-6)


def test_a_probe_leaves_the_head_and_the_random_numbers_alone():
    norm, calls = nn.BatchNorm1d(2), []

    def forward(x):
        calls.append(nn.Sequential.forward(head, x))
        return x

    head = nn.Sequential(norm, nn.Dropout())
    head.forward, x = forward, torch.tensor([[0.25, 0.75]] * 2)
    torch.manual_seed(0)
    LinearCrossEntropy(head, "plain")(x, torch.tensor([0, 1]))
    after = torch.get_rng_state()
    assert len(calls) > 1 and norm.num_batches_tracked == 1 and norm.training
    torch.manual_seed(0)
    F.dropout(x)
    assert torch.equal(torch.get_rng_state(), after)


def test_the_values_are_looked_at_once_a_call(monkeypatch):
    looks, distance = [], softmax_check._distance
    monkeypatch.setattr(softmax_check, "_distance", lambda *x: looks.append(1) or distance(*x))
    tokens = torch.zeros(2, 9, dtype=torch.long)
    for head, expected in (
        (nn.Softmax(-1), 0),
        (nn.Linear(2, 3), 0),
        (linear(torch.ones(2, 3), 0), 1),
    ):
        Decoder(looks_up(torch.ones(1, 2)), head, mode="plain")(tokens, targets=tokens)
        assert len(looks) == expected


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32])
def test_narrow_tokens_give_what_wide_ones_do(dtype):
    classes, path = 40_000, [1, 39_999, 300, 156]
    head = nn.Linear(4, classes, bias=False).requires_grad_(False)
    head.weight.zero_()
    table = torch.zeros(classes, 4)
    table[path] = torch.eye(4)
    head.weight[path] = 20 * torch.eye(4).roll(1, 0)
    decoder, start = Decoder(looks_up(table), head), torch.ones(2, dtype=dtype)
    for beams in (1, 2):
        found = decoder.generate(start, max_steps=260, beams=beams)
        assert found.tokens.tolist() == [(path * 66)[1:261]] * 2
        assert found.lengths.tolist() == [260] * 2
        rows = {"end_token": torch.tensor([39_999, 156]), "pad_token": -1000}
        found = decoder.generate(start, max_steps=9, beams=beams, **rows)
        assert found.tokens.tolist() == [[39_999, -1000, -1000], path[1:]]
    fed = decoder(start[:, None].repeat(1, 3), teacher_forcing=0, returns="predictions")
    assert fed.tolist() == [path[1:]] * 2


@pytest.mark.parametrize("name", ["end_token", "pad_token"])
def test_a_token_that_does_not_fit_is_refused(name):
    decoder = Decoder(looks_up(torch.eye(2)), nn.Identity())
    with pytest.raises(ValueError, match=f"{name}.*Received: {2**32 + 1}"):
        decoder.generate(torch.zeros(1).int(), max_steps=1, **{"end_token": 0, name: 2**32 + 1})


@pytest.mark.parametrize(
    "loss", [None, lambda x, y: F.cross_entropy(x, y.long(), reduction="none")]
)
def test_ignore_index_does_not_wrap_round_in_narrow_targets(loss):
    targets = torch.tensor([[156]], dtype=torch.uint8)  # -100 + 256
    decoder = Decoder(looks_up(torch.zeros(200, 200)), nn.Identity(), loss=loss)
    assert decoder(targets, targets=targets) == pytest.approx(math.log(200))


def test_beams_end_on_an_empty_batch():
    decoder = Decoder(looks_up(torch.eye(2)), nn.Identity())
    assert decoder.generate(torch.zeros(0).long(), max_steps=3, beams=2).lengths.shape == (0,)


def test_blank_rows_hide_no_softmax_and_a_subclass_may_undo_one():
    class Logs(nn.Sequential):
        def forward(self, x):
            return super().forward(x).log()

    x, y = torch.tensor([[0.0, 0.0], [1.0, 2.0]]), torch.tensor([0, 1])
    with pytest.raises(ValueError, match="softmax"):
        LinearCrossEntropy(Calls(lambda x: x.softmax(-1) * (x != 0)))(x, y)
    expected = F.cross_entropy(x.double(), y).item()
    assert LinearCrossEntropy(Logs(nn.Softmax(-1)))(x, y) == pytest.approx(expected)
    whole = torch.compile(
        LinearCrossEntropy(nn.Identity(), "plain"), backend="eager", fullgraph=True
    )
    assert whole(x, y) == pytest.approx(expected)


def test_a_loss_that_divides_by_its_targets_never_meets_the_padding():
    frames = torch.ones(1, 3, 1, requires_grad=True)
    targets, step = torch.tensor([[[0.0], [4.0], [math.nan]]]), Calls(lambda x, *_: (x, None))
    decoder = Decoder(step, nn.Identity(), loss=lambda x, y: (x - y).abs() / y)
    loss = decoder(frames, targets=targets, mask=targets[..., 0] > 0)
    assert loss == 0.75 and torch.autograd.grad(loss, frames)[0].flatten().tolist() == [0, -0.25, 0]
