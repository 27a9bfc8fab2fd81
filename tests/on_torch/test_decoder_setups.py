import copy
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from benchmarks.harness import Case as Measured
from benchmarks.harness import peak_mib
from slimskip import SlimskipWarning
from slimskip.layers.torch import Decoder
from tests.support.comparing import assert_same
from tests.support.on_torch.decoder_tools import Case


def plain_gradients(case):
    return case.gradients(case.plain_loss())


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_retained_graph_gives_the_same_gradients_twice(reduction):
    case = Case()
    loss = case.loss(reduction=reduction).mean()
    assert_same(case.gradients(loss, retain_graph=True), plain_gradients(case), 1e-11)
    assert_same(case.gradients(loss), plain_gradients(case), 1e-11)


def test_accumulation_leaves_a_retained_graph_intact():
    case = Case()
    loss = case.loss()
    for _ in range(3):
        loss.backward(retain_graph=True)
    found = [weight.grad / 3 for weight in case.decoder.parameters()]
    assert_same(found, plain_gradients(case)[:4], 1e-11)


def test_outer_checkpoint_and_save_on_cpu():
    case = Case()
    assert_same(
        case.gradients(checkpoint(case.loss, use_reentrant=False)), plain_gradients(case), 1e-11
    )
    with torch.autograd.graph.save_on_cpu():
        loss = case.loss()
    assert_same(case.gradients(loss), plain_gradients(case), 1e-11)


def test_inference_mode_then_training():
    case = Case()
    with torch.inference_mode():
        assert_same(case.loss(), case.plain_loss(), 1e-11)
        assert_same(case(returns="log_probs"), case.plain_loop().log_softmax(-1), 1e-11)
    assert_same(case.gradients(case.loss()), plain_gradients(case), 1e-11)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_the_same_mode_and_numbers(duplicate):
    case = Case("fast")
    wanted = case.gradients(case.loss())
    case.decoder = duplicate(case.decoder)
    assert case.decoder.mode == "fast"
    assert_same(case.gradients(case.loss()), wanted, 1e-11)


def test_two_threads_share_a_decoder():
    case = Case(steps=30)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: case.gradients(case.loss()), range(4)))
    assert_same(results, [plain_gradients(case)] * 4, 1e-11)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("returns", ["loss", "logits", "log_probs"])
@pytest.mark.parametrize("forcing", [0.0, 1.0])
def test_autocast_with_a_scaled_loss(dtype, returns, forcing):
    results = []
    for mode in ("lean", "plain"):
        case = Case(mode).as_float32()
        with torch.autocast("cpu", dtype):
            result = case.loss(returns=returns, teacher_forcing=forcing)
        results.append((result, [d / 256 for d in case.gradients(result.mean() * 256)]))
    assert_same(*results, 0.05 if dtype == torch.bfloat16 else 0.005)


def test_the_loss_scale_keeps_small_float16_gradients_from_underflowing():
    case = Case().as_float32()
    tiny = torch.full((3, 7), 1e-9)
    with torch.autocast("cpu", torch.float16):
        loss = case.loss(weights=tiny, reduction="sum")
    assert_same(case.gradients(loss * 1e9 / 21), plain_gradients(case), 0.01)


@pytest.mark.parametrize(
    "alter",
    [
        lambda head: head.register_forward_hook(lambda _, __, logits: logits.tanh()),
        lambda head: head.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2),
        lambda head: prune.l1_unstructured(head, "weight", 0.5),
        parametrizations.weight_norm,
    ],
)
def test_an_altered_head_is_honoured(alter):
    case = Case()
    alter(case.decoder.head)
    assert_same(case.gradients(case.loss()), plain_gradients(case), 1e-11)


def test_functional_call_uses_the_given_weights():
    case = Case()
    weights = {
        name: (2 * w).detach().requires_grad_() for name, w in case.decoder.named_parameters()
    }
    results = []
    for case.decoder.mode in ("lean", "plain"):
        arguments = (case.tokens, *case.nests()), {"targets": case.targets}
        loss = torch.func.functional_call(case.decoder, weights, *arguments)
        results.append(torch.autograd.grad(loss, list(weights.values())))
    assert_same(*results, 1e-11)


def test_torch_func_gets_plain_ops():
    case = Case()

    def loss(memory):
        return case.decoder(case.tokens, case.nests()[0], {"memory": memory}, targets=case.targets)

    expected = plain_gradients(case)[-1]
    with pytest.warns(SlimskipWarning, match="torch.func"):
        assert_same(torch.func.grad(loss)(case.memory), expected, 1e-11)
    with forward_ad.dual_level(), pytest.warns(SlimskipWarning, match="forward-mode"):
        dual = loss(forward_ad.make_dual(case.memory, torch.ones_like(case.memory)))
        assert_same(forward_ad.unpack_dual(dual).tangent, expected.sum(), 1e-11)


class CachingStep(nn.Module):
    """Keeps its keys and its past in the context, as attention decoders often do."""

    def __init__(self):
        super().__init__()
        self.embedding, self.project = nn.Embedding(5, 3), nn.Linear(3, 3)

    def forward(self, token, state, context):
        if "keys" not in context:
            context["keys"] = self.project(context["memory"])
        context["past"].append(self.embedding(token).tanh())
        context["coverage"] = (context["coverage"] + context["keys"] * sum(context["past"])).sin()
        return context["coverage"], state


@pytest.mark.parametrize("mode", ["lean", "fast", "plain"])
def test_what_a_step_puts_into_its_context_reaches_the_later_steps(mode):
    torch.manual_seed(0)
    decoder = Decoder(CachingStep(), nn.Linear(3, 5), mode=mode).double()
    tokens, memory = torch.randint(5, (2, 7)), torch.randn(2, 3, dtype=torch.float64)

    def results(run):
        logits = run({"memory": memory, "past": [], "coverage": torch.zeros_like(memory)})
        return logits, *torch.autograd.grad(logits.square().sum(), list(decoder.parameters()))

    def loop(context):
        steps = [decoder.step(token, None, context)[0] for token in tokens.T]
        return decoder.head(torch.stack(steps, 1))

    assert_same(results(lambda context: decoder(tokens, None, context)), results(loop), 1e-11)


def test_second_derivatives_need_the_plain_mode():
    case = Case()
    with pytest.raises(RuntimeError, match='mode="plain"'):
        case.gradients(case.loss(), create_graph=True)
    case.decoder.mode = "plain"
    penalties = (
        case.gradients(loss, create_graph=True)[-1].square().sum()
        for loss in (case.loss(), case.plain_loss())
    )
    assert_same(*map(case.gradients, penalties), 1e-11)


class Model(nn.Module):
    def __init__(self, decoder):
        super().__init__()
        self.decoder = decoder

    def forward(self, tokens, start, memory, targets):
        state = {"hidden": (start, None), "count": 0}
        returns = ("loss", "log_probs")
        return self.decoder(tokens, state, {"memory": memory}, targets=targets, returns=returns)


def test_compile_keeps_the_recomputation():
    case, made = Case(), []
    case.decoder.step.inner.forward = lambda x: made.append(weakref.ref(x.untyped_storage())) or x
    model = torch.compile(Model(case.decoder), backend="aot_eager")
    loss = model(case.tokens, case.start, case.memory, case.targets)[0]
    assert [storage() for storage in made] == [None] * 7
    found = case.gradients(loss)
    assert_same(found, plain_gradients(case), 1e-11)


def test_export_gets_plain_ops():
    case = Case(steps=3)
    model, inputs = Model(case.decoder), (case.tokens, case.start, case.memory, case.targets)
    assert_same(torch.export.export(model, inputs).module()(*inputs), model(*inputs), 1e-11)


SIZES = {"batch": 16, "steps": 200, "classes": 4000, "width": 32, "positions": 100}
LOGITS_MIB = 16 * 200 * 4000 * 4 / 2**20


def test_the_loss_holds_neither_the_logits_nor_the_activations():
    lean = peak_mib(Measured("benchmarks.decoder_torch:loss", {"method": "lean", **SIZES}))
    assert lean < 0.4 * LOGITS_MIB  # the steps' activations alone are 0.8 of the logits


@pytest.mark.parametrize(
    ("options", "limit"),
    [({"backward": False, "forcing": 0.5}, 1.1), ({"backward": True, "returns": "log_probs"}, 2.4)],
)
def test_returned_scores_exist_once(options, limit):
    case = Measured("benchmarks.decoder_torch:outputs", {"method": "lean", **options, **SIZES})
    assert peak_mib(case) < limit * LOGITS_MIB
