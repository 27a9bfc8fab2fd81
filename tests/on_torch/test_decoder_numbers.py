import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from slimskip.backends.algorithms.loss import cross_entropy
from slimskip.layers.checks import MODES
from slimskip.layers.torch.decoder import Decoder
from tests.reference import decoder as reference
from tests.support.comparing import assert_same
from tests.support.on_torch.decoder_tools import Case


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(cross_entropy, "chunk_rows", lambda *_, on_cpu: 4)


def assert_matches_reference(case, result, function):
    factor = np.random.default_rng(1).normal(size=result.shape) * 1024
    np.testing.assert_allclose(result.detach(), function(case.arrays), atol=1e-11)
    found = torch.autograd.grad((result * torch.tensor(factor)).sum(), [*case.sources.values()])
    wanted = reference.gradients(lambda arrays: (function(arrays) * factor).sum(), case.arrays)
    for name, gradient in zip(case.sources, found, strict=True):
        np.testing.assert_allclose(gradient, wanted[name], rtol=1e-9, atol=1e-8, err_msg=name)


@settings(max_examples=50)
@given(
    mode=st.sampled_from(MODES),
    seed=st.integers(0, 999),
    batch=st.integers(1, 3),
    steps=st.integers(1, 9),
    segment_steps=st.none() | st.integers(1, 10),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    label_smoothing=st.sampled_from([0.0, 0.1, 1.0]),
    weighted=st.booleans(),
    mixed=st.booleans(),
)
def test_loss_matches_the_reference(
    mode, seed, batch, steps, segment_steps, reduction, label_smoothing, weighted, mixed
):
    case = Case(mode, seed=seed, batch=batch, steps=steps, segment_steps=segment_steps)
    rng = np.random.default_rng(seed)
    case.targets[torch.tensor(rng.random((batch, steps)) < 0.2)] = -100
    case.targets[1:2] = -100
    weights = rng.random((batch, steps)) if weighted else None
    forced = rng.random((batch, steps)) < 0.5 if mixed else None
    options = {"reduction": reduction, "label_smoothing": label_smoothing}
    loss = case.loss(
        weights=torch.tensor(weights) if weighted else None,
        teacher_forcing=torch.tensor(forced) if mixed else 1.0,
        **options,
    )

    def expected(arrays):
        logits, _ = reference.decode(arrays, case.tokens.numpy(), forced)
        return reference.cross_entropy(logits, case.targets.numpy(), weights, **options)

    assert_matches_reference(case, loss, expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("forcing", [0.0, 1.0])
@pytest.mark.parametrize("name", ["logits", "log_probs"])
def test_outputs_match_the_reference(mode, forcing, name):
    case = Case(mode, batch=2, steps=5)
    forced = np.full((2, 5), bool(forcing))
    scores, predictions, extras, state = case(
        returns=(name, "predictions", "extras", "state"), teacher_forcing=forcing
    )

    def expected(arrays):
        logits, attention = reference.decode(arrays, case.tokens.numpy(), forced)
        scores = logits if name == "logits" else reference.log_softmax(logits)
        return np.concatenate([scores, attention], -1)

    assert torch.equal(predictions, scores.argmax(-1))
    assert torch.equal(predictions, case(returns="predictions", teacher_forcing=forcing))
    assert state["count"] == 5
    assert scores.is_contiguous()
    assert_matches_reference(case, torch.cat([scores, extras["at"]], -1), expected)


@pytest.mark.parametrize("mode", MODES)
def test_dropout_and_batch_norm_in_the_step_match_the_plain_loop(mode):
    results = []
    for run in (Case.plain_loss, Case.loss):
        inner = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.4))
        case = Case(mode, steps=11, inner=inner)
        case.targets[1] = -100
        torch.manual_seed(0)
        loss = run(case)
        results.append((loss, case.gradients(loss * 300), list(inner.buffers()), torch.rand(1)))
    assert_same(*results, 1e-11)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("head", ["tied", "no bias", "frozen", "deep"])
def test_heads_match_the_plain_loop(mode, head):
    case = Case(mode)
    linear = case.decoder.head
    if head == "tied":
        linear.weight = case.decoder.step.embedding.weight
    elif head == "no bias":
        linear.bias = None
    elif head == "frozen":
        linear.weight.requires_grad_(False)
    else:
        case.decoder.head = nn.Sequential(nn.Dropout(0.3), nn.Tanh(), linear)
    results = []
    for run in (case.plain_loss, case.loss):
        torch.manual_seed(0)
        loss = run()
        results.append((loss, case.gradients(loss)))
    assert_same(*results, 1e-11)


def test_a_scheduled_mix_is_the_same_in_every_mode_and_lies_between_the_ends():
    results = []
    for mode in MODES:
        case = Case(mode, steps=13, inner=nn.Dropout(0.2))
        torch.manual_seed(0)
        loss = case.loss(teacher_forcing=0.5)
        results.append((loss, case.gradients(loss)))
    assert_same(results[0], results[2], 1e-11)
    assert_same(results[1], results[2], 1e-11)
    case = Case(batch=400, steps=2)
    forced, free, mixed = (case(teacher_forcing=chance)[:, 1] for chance in (1, 0, 0.25))
    differs = (forced - free).abs().amax(1) > 1e-9
    share = ((mixed - forced).abs().amax(1) < 1e-9)[differs].double().mean()
    assert 0.15 < share < 0.35


@pytest.mark.parametrize("mode", MODES)
def test_nothing_but_padding_gives_a_loss_and_gradients_of_zero(mode):
    case = Case(mode)
    case.targets[:] = -100
    loss = case.loss()
    assert loss == 0
    assert not any(gradient.any() for gradient in case.gradients(loss))


@pytest.mark.parametrize("mode", MODES)
def test_mask_and_ignore_index_are_padding_too(mode):
    case = Case(mode)
    kept = case.targets != 2
    wanted = case(targets=case.targets.where(kept, -100))
    assert_same(case.loss(ignore_index=2), wanted, 1e-11)
    assert_same(case(targets=case.targets.where(kept, 99).int(), mask=kept), wanted, 1e-11)


@pytest.mark.parametrize("mode", MODES)
def test_a_banned_token_and_huge_logits_stay_finite(mode):
    case = Case(mode)
    with torch.no_grad():
        case.decoder.head.weight *= 1e4
        case.decoder.head.bias[0] = -torch.inf
    case.targets[case.targets == 0] = -100
    loss, wanted = case.loss(), case.plain_loss()
    assert_same((loss, case.gradients(loss)), (wanted, case.gradients(wanted)), 1e-9)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_token_weights_get_a_gradient(reduction):
    weights = torch.rand(3, 7, dtype=torch.float64, requires_grad=True)
    lean, plain = (Case(m).loss(weights=weights, reduction=reduction) for m in ("lean", "plain"))
    assert_same(*(torch.autograd.grad(loss.sum(), weights) for loss in (lean, plain)), 1e-11)


def test_a_replay_feeds_back_the_tokens_of_the_first_run():
    case = Case()
    wanted = case.gradients(case.loss(teacher_forcing=0))
    loss = case.loss(teacher_forcing=0)
    case.decoder.head.bias.data[3] += 100  # as a near tie would, this changes the predictions
    assert_same(case.gradients(loss), wanted, 1e-11)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", range(4))
def test_greedy_generation_matches_the_reference(mode, seed):
    case = Case(mode, seed=seed, batch=4)
    start = case.tokens[:, 0]
    free = case.decoder.generate(start, *case.nests(), max_steps=9)
    assert free.tokens.shape == (4, 9)
    end = free.tokens[range(4), [0, 2, 5, 3]]
    found = case.decoder.generate(
        start, *case.nests(), max_steps=9, end_token=end, pad_token=-1, extras=True
    )
    wanted = reference.greedy(case.arrays, start.numpy(), 9, end.numpy(), -1)
    for part, expected in zip(found[:3], wanted, strict=True):
        np.testing.assert_allclose(part, expected, atol=1e-11)
    assert found.extras["at"].shape == (4, found.lengths.max(), reference.POSITIONS)
    assert not found.scores.requires_grad


def test_generation_stops_calling_the_step_once_every_row_has_ended():
    case, calls = Case(), []
    case.decoder.head.bias.data[2] = 100
    case.decoder.step.register_forward_hook(lambda *_: calls.append(1))
    found = case.decoder.generate(case.tokens[:, 0], *case.nests(), max_steps=50, end_token=2)
    assert found.tokens.tolist() == [[2]] * 3
    assert len(calls) == 1


@pytest.mark.parametrize(("temperature", "top_k"), [(1.0, None), (2.0, 3), (1e-30, 99)])
def test_samples_follow_the_distribution(temperature, top_k):
    case, rows = Case(batch=1), 5000
    logits = case()[0, 0].detach()
    case.start, case.memory = case.start.expand(rows, -1), case.memory.expand(rows, -1, -1)
    first, again = (
        case.decoder.generate(
            case.tokens[0, :1].expand(rows),
            *case.nests(),
            max_steps=1,
            sample=True,
            temperature=temperature,
            top_k=top_k,
            generator=torch.Generator().manual_seed(0),
        )
        for _ in range(2)
    )
    tokens = first.tokens[:, 0]
    assert torch.equal(first.tokens, again.tokens)
    assert_same(first.scores, logits.log_softmax(0)[tokens], 1e-11)
    logits[logits.argsort(descending=True)[top_k or 7 :]] = -torch.inf
    assert_same(
        tokens.bincount(minlength=7).double() / rows, (logits / temperature).softmax(0), 0.02
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("target", [7, -1, 2**40])
def test_a_target_outside_the_vocabulary_is_named(mode, target):
    case = Case(mode)
    case.targets[2, 4] = target
    with pytest.raises(ValueError, match=f"from 0 to 6.*Received: a target of {target}$"):
        case.loss()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"returns": "probs"}, "`returns` must be one of"),
        ({"returns": ()}, "`returns` must be one of"),
        ({"returns": "loss"}, "needs `targets`"),
        ({"targets": torch.zeros(3, 6, dtype=torch.long)}, r"shape of `tokens`, \(3, 7\)"),
        ({"targets": torch.zeros(3, 7)}, "must hold integers"),
        ({"targets": [[1]]}, "must be a tensor"),
        ({"weights": torch.ones(3, 7)}, "needs `targets`"),
        ({"teacher_forcing": 1.5}, "from 0 to 1"),
        ({"teacher_forcing": torch.ones(3, 7)}, "a boolean for each token"),
        ({"label_smoothing": -0.1}, "from 0 to 1"),
        ({"reduction": "average"}, "`reduction` must be one of"),
        ({"ignore_index": 0.5}, "must be an integer"),
    ],
)
def test_bad_call_arguments_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Case()(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_steps": 0}, "at least 1"),
        ({"end_token": 7}, "from 0 to 6. Received: 7"),
        ({"end_token": torch.tensor([1, 2])}, "shape of `start`"),
        ({"end_token": 1.5}, "must hold integers"),
        ({"temperature": 0.5}, "need sample=True"),
        ({"sample": True, "temperature": 0}, "above 0"),
        ({"sample": True, "top_k": 0}, "at least 1"),
    ],
)
def test_bad_generation_arguments_are_refused(options, message):
    case = Case()
    with pytest.raises((TypeError, ValueError), match=message):
        case.decoder.generate(case.tokens[:, 0], *case.nests(), **{"max_steps": 3, **options})


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


@pytest.mark.parametrize(
    ("step", "state", "message"),
    [
        (lambda token, state, _: state, torch.ones(2, 3), r"must return \(features, state\)"),
        (lambda token, state, _: (state[None], state), torch.ones(2, 3), r"\[batch, width\]"),
        (lambda token, state, _: (state, state), torch.ones(2, 3), "Received: no extras"),
    ],
)
def test_a_step_that_breaks_the_contract_is_refused(step, state, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        Decoder(Calls(step), nn.Linear(3, 4))(torch.ones(2, 5).long(), state, returns="extras")


def test_a_step_may_change_its_state_in_place_and_keep_any_object():
    class Cache:
        calls = 0

    def step(token, state, scale):
        total, cache = state
        cache.calls += 1
        return (total.add_(token[:, None]).cos() * cache.calls + scale).sin(), state

    def run(mode):
        torch.manual_seed(0)
        scale, state = torch.ones(3, requires_grad=True), (torch.zeros(2, 3), Cache())
        decoder = Decoder(Calls(step), nn.Linear(3, 4), mode=mode)
        decoder(torch.ones(2, 5).long(), state, scale).sum().backward()
        return scale.grad, state[0], state[1].calls

    assert_same(run("lean"), run("plain"), 1e-6)


def test_bad_construction_is_refused():
    case = Case()
    with pytest.raises(TypeError, match="`step` must be a `Module`"):
        Decoder(lambda *_: None, nn.Linear(1, 1))
    with pytest.raises(ValueError, match="`mode` must be one of"):
        case.decoder.mode = "slim"
    with pytest.raises(ValueError, match="at least one step"):
        case.decoder(case.tokens[:, :0], *case.nests())
