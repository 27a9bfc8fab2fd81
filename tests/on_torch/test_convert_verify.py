import copy
import itertools
import random
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from diffusers.models.autoencoders.vae import DecoderOutput
from torch import nn
from torch.ao import quantization
from torchvision.models import DenseNet
from transformers.modeling_outputs import BaseModelOutput

from slimskip.conversion import convert, verify
from slimskip.conversion.verifying import torch_precision
from tests.support.on_torch.convert_tools import (
    FAMILIES,
    images,
    pair,
    randomised,
    small_vovnets,
    torchvision_net,
)


def check(plain, lean, batch=None, **options):
    batch = images(dtype=torch.float32) if batch is None else batch
    return verify(plain, lean, batch, rounds=1, **options)


@small_vovnets
@pytest.mark.parametrize("family", ["torchvision", "monai instance", "vovnet depthwise, eSE"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_converted_model_passes(family, dtype, capsys):
    build, shape, _ = FAMILIES[family]
    result = check(*pair(build, dtype=dtype), images(shape, dtype))
    assert result and result.ok
    assert result.gradients.count > 10
    assert result.gradients.largest < (1e-2 if dtype == torch.float32 else 1e-10)
    assert min(result.plain.peak_bytes, result.lean.peak_bytes, result.lean.seconds) > 0
    assert capsys.readouterr().out == f"{result}\n"
    assert str(result).endswith("OK: equal up to rounding.")


def test_the_noise_of_a_deep_float32_network_is_allowed_for():
    torch.manual_seed(0)
    model = randomised(DenseNet(8, (6, 12, 12), 16, num_classes=3))
    assert check(model, convert(model), images((2, 3, 64, 64), torch.float32))


def test_the_rounding_of_a_sum_that_no_weight_enters_is_allowed_for():
    class SeparateBias(nn.Conv2d):
        def forward(self, x):
            return self._conv_forward(x, self.weight, None) + self.bias[:, None, None]

    plain, other = nn.Conv2d(3, 4, 3), SeparateBias(3, 4, 3)
    other.load_state_dict(plain.state_dict())
    assert check(plain, other, images((4, 3, 128, 128), torch.float32))


def test_autocast_is_allowed_for():
    with torch.autocast("cpu", torch.bfloat16):
        assert check(*pair(dtype=torch.float32))


class Rounded(nn.Module):
    """Its result keeps the ten bits that TF32 has."""

    def __init__(self, layer, rounds):
        super().__init__()
        self.layer, self.rounds = layer, rounds

    def forward(self, x):
        y = self.layer(x)
        y = y[0] if isinstance(y, tuple) else y
        return y + (y.half().float() - y).detach() * self.rounds


def passes_a_tf32_error(layer):
    torch.manual_seed(0)
    return bool(check(Rounded(layer, False), Rounded(layer, True), torch.randn(4, 16, 16)))


@pytest.fixture
def card(monkeypatch):
    """The flags are judged as for a model on a card. Its first item is the card's generation."""
    capability, stock = [8, 0], torch_precision.TorchPrecision.__init__
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(
        torch_precision.TorchPrecision, "__init__", lambda x, _: stock(x, {torch.device("cuda")})
    )
    return capability


LAYERS = {
    "conv": partial(nn.Conv1d, 16, 16, 3),
    "rnn": partial(nn.GRU, 16, 16),
    "matmul": partial(nn.Linear, 16, 16),
}


@pytest.mark.parametrize("allowed", [None, *LAYERS])
@pytest.mark.parametrize("kind", LAYERS)
def test_tf32_is_allowed_for_only_by_the_flags_of_ops_that_run(kind, allowed, card, monkeypatch):
    for name in LAYERS:
        owner = torch.backends.cuda if name == "matmul" else torch.backends.cudnn
        flag = SimpleNamespace(fp32_precision="tf32" if name == allowed else "ieee")
        monkeypatch.setattr(owner, name, flag)
    assert passes_a_tf32_error(LAYERS[kind]()) == (allowed in (kind, "matmul"))


def test_what_else_turns_tf32_off(card, monkeypatch):
    layer = LAYERS["conv"]()
    assert passes_a_tf32_error(layer) and not passes_a_tf32_error(LAYERS["matmul"]())
    for enabled, allow_tf32 in ((True, False), (False, True)):
        with torch.backends.cudnn.flags(enabled=enabled, allow_tf32=allow_tf32):
            assert not passes_a_tf32_error(layer)
    with monkeypatch.context() as patch:
        patch.setenv("NVIDIA_TF32_OVERRIDE", "0")
        assert not passes_a_tf32_error(layer)
    card[0] = 7
    assert not passes_a_tf32_error(layer)


@pytest.mark.parametrize("obeys", [False, True])
def test_a_cpu_s_flag_counts_only_if_the_cpu_obeys_it(obeys, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "matmul", SimpleNamespace(fp32_precision="tf32"))
    if obeys:
        monkeypatch.setattr(
            torch, "matmul", lambda a, b: (a.half().float() if a.itemsize == 4 else a) @ b
        )
    assert passes_a_tf32_error(LAYERS["matmul"]()) == obeys


def test_the_second_look_leaves_flags_following_their_parent():
    """In a process of its own, since a flag that has been set cannot be unset."""
    script = """if True:
        import torch
        from slimskip.conversion.verifying.torch_precision import TorchPrecision

        torch.cuda.get_device_capability = lambda _: (8, 0)
        torch.backends.fp32_precision = "tf32"
        flags = torch.backends.cuda.matmul, torch.backends.cudnn.conv
        with TorchPrecision({torch.device("cuda")}).in_full():
            print(*(each.fp32_precision for each in flags))
        print(*(each.fp32_precision for each in flags))
        torch.backends.fp32_precision = "ieee"
        print(flags[0].fp32_precision)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["ieee", "ieee", "tf32", "tf32", "ieee"], done.stderr


def test_it_catches_the_double_update_of_memory_efficient():
    plain = torchvision_net()
    stock = torchvision_net(memory_efficient=True)
    stock.load_state_dict(plain.state_dict())
    result = check(plain, stock)
    assert not result
    assert result.outputs.ok and result.gradients.ok and not result.statistics.ok
    assert ".norm1." in result.statistics.worst
    assert str(result).endswith("FAILED: the weights and buffers differ.")
    assert check(plain, stock, training=False)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-2), (torch.float64, 1e-9)])
def test_it_catches_one_slightly_wrong_gradient(dtype, error):
    plain, lean = pair(dtype=dtype)
    lean.features.transition1.conv.weight.register_hook(lambda gradient: gradient * (1 + error))
    result = check(plain, lean, images(dtype=dtype))
    assert result.outputs.ok and not result.gradients.ok
    assert result.gradients.worst == "features.transition1.conv.weight"


def test_it_catches_a_missing_gradient_other_weights_and_nan():
    plain, lean = pair(dtype=torch.float32)
    lean.features.norm5.bias.requires_grad_(False)
    assert check(plain, lean).gradients.worst == "features.norm5.bias"
    lean.classifier.bias.data += 0.01
    result = check(plain, lean)
    assert not result.outputs.ok
    assert "differ before the step, first in classifier.bias" in str(result)
    result = check(plain, plain, torch.full((2, 3, 16, 16), torch.nan))
    assert not result and "NaN" in str(result)


class Faulty(nn.Linear):
    """In the calls that `when` picks, `fault` gets the layer and its result."""

    def __init__(self, when=lambda call: False, fault=None):
        torch.manual_seed(0)
        super().__init__(16, 16)
        self.when, self.fault, self.calls = when, fault, itertools.count()
        self.register_buffer("total", torch.zeros(16))

    def forward(self, x):
        self.weight.data.clamp_(-0.2, 0.2)
        self.total = self.total + x.detach().mean(0)
        y = super().forward(x)
        if self.when(next(self.calls)):
            self.fault(self, y)
        return y


FAULTS = {
    "gradients": lambda _, y: y.register_hook(lambda gradient: 1.01 * gradient),
    "a buffer": lambda layer, _: layer.total.mul_(2),
    "a weight that the step changes": lambda layer, _: layer.weight.data.clamp_(-0.199, 0.199),
    "another weight": lambda layer, _: layer.bias.data.mul_(1 + 1e-6),
    "a new weight": lambda layer, _: setattr(layer, "bias", nn.Parameter(layer.bias + 1)),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("when", [lambda call: call == 0, lambda call: call > 1], ids=["1", "3"])
def test_it_judges_the_first_step_a_later_one_and_what_they_leave(when, fault):
    x = torch.randn(8, 16)
    assert check(Faulty(), Faulty(), x).statistics.count == 2
    result = check(Faulty(), Faulty(when, FAULTS[fault]), x)
    assert not (result.gradients if fault == "gradients" else result.statistics).ok


class Then(nn.Module):
    def __init__(self, net, function):
        super().__init__()
        self.net, self.function = net, function

    def forward(self, x):
        return self.function(self.net, x)


def deep_chain():
    torch.manual_seed(0)
    stages = ([nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()] for _ in range(10))
    return nn.Sequential(*itertools.chain(*stages)), torch.randn(4, 4, 8, 8)


def in_half_only(change):
    def function(net, x):
        y = net(x)
        return change(y) if y.dtype == torch.bfloat16 else y

    return function


@pytest.mark.parametrize("change", [torch.detach, lambda y: 2 * y - y.detach()])
def test_wrong_gradients_do_not_hide_in_the_noise_of_bfloat16(change):
    net, x = deep_chain()
    with torch.autocast("cpu", torch.bfloat16):
        always = check(Then(net, nn.Module.__call__), Then(net, lambda n, x: change(n(x))), x)
        assert not always and not always.inconclusive
        result = check(Then(net, nn.Module.__call__), Then(net, in_half_only(change)), x)
    assert not result and result.outputs.ok


def test_a_difference_that_no_precision_can_judge_is_inconclusive():
    def bound_to_bfloat16(net, x):
        return net(x.bfloat16())

    net, x = deep_chain()
    plain, lean = (Then(copy.deepcopy(net).bfloat16(), bound_to_bfloat16) for _ in range(2))
    assert check(plain, lean, x)
    lean.net[0].weight.register_hook(lambda gradient: gradient / 2)
    result = check(plain, lean, x)
    assert not result and result.inconclusive and result.gradients.undecided == ("net.0.weight",)
    assert "INCONCLUSIVE" in str(result) and "higher precision" in str(result)


def test_the_inputs_gradients_are_compared_and_so_is_a_step_that_needs_none():
    net, x = deep_chain()
    plain = Then(net, nn.Module.__call__)
    assert check(plain, Then(net, lambda n, x: n(x.detach())), x).gradients.worst == "input"
    reentrant = Then(net, lambda n, x: n(x) if x.requires_grad else n(x).detach())
    assert not check(plain, reentrant, x)
    through_numpy = Then(net, lambda n, x: n(torch.tensor(x.numpy())))
    result = check(through_numpy, through_numpy, x)
    assert result and "inputs' gradients are left out" in str(result)


@pytest.mark.parametrize("threshold", [1, -2])
@pytest.mark.parametrize("fill", [-1e9, -torch.inf])
def test_a_mask_hides_no_difference(threshold, fill):
    net, x = deep_chain()
    plain, same, wrong = (
        Then(net, lambda n, x, shift=shift: (n(x) + shift) + torch.where(x > threshold, fill, 0))
        for shift in (0, 0, 0.05)
    )
    assert check(plain, same, x) and not check(plain, wrong, x).outputs.ok


ROWS, COLUMNS = torch.arange(16)[:, None], torch.arange(8)
HUGE = {
    "2 columns": COLUMNS < 2,
    "7 columns": COLUMNS < 7,
    "15 rows": ROWS < 15,
    "rows and columns": (ROWS < 8) | (COLUMNS < 4),
    "scattered": (ROWS + COLUMNS) % 3 > 0,
}


@pytest.mark.parametrize("pattern", HUGE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_many_huge_outputs_hide_no_difference_in_the_others(pattern, dtype):
    torch.manual_seed(0)
    net, x, huge = nn.Linear(6, 8).to(dtype), torch.randn(16, 6).to(dtype), HUGE[pattern]
    scale = torch.where(huge, 1e9, 1).to(dtype)
    plain = Then(net, lambda n, x: n(x) * scale)
    assert check(plain, Then(net, lambda n, x: (x @ n.weight.T + n.bias) * scale), x)
    assert check(plain, Then(net, lambda n, x: n(x) * scale + 5 * ~huge), x).outputs.excess > 1


@pytest.mark.parametrize("name", ["0.weight", "0.bias", "1.running_mean", "1.running_var"])
@pytest.mark.parametrize("huge", [2, 7])
def test_huge_channels_hide_no_wrong_gradient_or_statistic_of_another(name, huge):
    torch.manual_seed(0)
    net, x = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8)), torch.randn(16, 6)
    scale, halving = torch.where(huge > COLUMNS, 1e9, 1), torch.where(COLUMNS == 7, 0.5, 1)

    def forward(net, x, spoiled=None):
        net[1](y := net[0](x) * scale)
        if spoiled is not None:
            spoiled.data.mul_(halving)
        return y

    other = copy.deepcopy(net)
    tensor = other.state_dict(keep_vars=True)[name]
    assert check(Then(net, forward), Then(other, forward), x)
    if tensor.requires_grad:
        tensor.register_hook(lambda gradient: (gradient.t() * halving).t())
    lean = Then(other, partial(forward, spoiled=None if tensor.requires_grad else tensor))
    result = check(Then(net, forward), lean, x)
    found = result.gradients if tensor.requires_grad else result.statistics
    assert found.excess > 1 and found.worst == f"net.{name}"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_sparse_heavy_tailed_and_vanishing_gradients_pass(dtype):
    """Rare tokens, unused ones, and the keys' bias, whose gradient is nothing but rounding."""

    def forward(net, tokens, fused):
        x = net[0](tokens)
        return net[2](net[1](x, x, x, need_weights=not fused)[0].relu()).softmax(-1)

    torch.manual_seed(0)
    net = nn.Sequential(nn.Embedding(300, 16), nn.MultiheadAttention(16, 2), nn.Linear(16, 50))
    tokens = torch.as_tensor(np.random.default_rng(0).zipf(1.5, (24, 8)) % 300)
    assert check(*(Then(net.to(dtype), partial(forward, fused=x)) for x in (False, True)), tokens)


def test_a_running_mean_that_is_nothing_but_rounding_passes_unless_it_is_wrong():
    def forward(net, x, layout=torch.contiguous_format, shift=0):
        return net[1:](net[0](x.contiguous(memory_format=layout)) + shift)

    torch.manual_seed(0)
    net = nn.Sequential(nn.BatchNorm2d(8), nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8))
    plain, x = Then(net, forward), torch.randn(4, 8, 16, 16) + 1
    assert check(plain, Then(net, partial(forward, layout=torch.channels_last)), x).statistics.ok
    assert check(plain, Then(net, partial(forward, shift=1e-3)), x).statistics.excess > 1


MUTATIONS = {
    "halved": lambda gradient, earlier: gradient / 2,
    "zeroed": lambda gradient, earlier: gradient * 0,
    "swapped": lambda gradient, earlier: (
        gradient.flatten().roll(len(earlier) // 2).view_as(earlier)
    ),
    "stale": lambda gradient, earlier: earlier,
}


@pytest.mark.parametrize("mutation", MUTATIONS)
@pytest.mark.parametrize("setting", ["float32", "bfloat16", "float16", "autocast"])
def test_a_mutated_gradient_is_caught_in_any_tensor(setting, mutation):
    dtype = torch.float32 if setting == "autocast" else getattr(torch, setting)
    plain, lean = pair(dtype=dtype)
    x = images(dtype=dtype)
    weights = dict(lean.named_parameters())
    chosen = random.Random(setting + mutation).sample(sorted(weights), 3)
    with torch.autocast("cpu", torch.bfloat16, enabled=setting == "autocast"):
        assert check(plain, lean, x)
        for name in chosen:
            other = copy.deepcopy(plain)
            result = other(x.flip(-1))
            (earlier,) = torch.autograd.grad(result, other.get_parameter(name), result.detach())
            with weights[name].register_hook(partial(MUTATIONS[mutation], earlier=earlier)):
                found = check(plain, lean, x).gradients
            assert not found.ok and name in (found.worst, *found.undecided)


@pytest.mark.filterwarnings("ignore:.*(deprecated|quantiz)")
@pytest.mark.parametrize(
    "build",
    [
        lambda: Then(nn.Conv2d(3, 2, 1), lambda net, x: DecoderOutput(sample=net(x))),
        lambda: Then(nn.Conv2d(3, 2, 1), lambda net, x: BaseModelOutput(net(x), (x + 1,))),
        lambda: torch.jit.script(nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2))),
        lambda: nn.Sequential(
            nn.Conv2d(3, 2, 1),
            quantization.FakeQuantize(
                quantization.MovingAveragePerChannelMinMaxObserver,
                ch_axis=1,
                qscheme=torch.per_channel_affine,
            ),
        ),
    ],
    ids=["diffusers", "transformers", "scripted", "fake quantisation"],
)
def test_other_libraries_models_are_judged_and_left_as_they_were(build):
    plain = build()
    other, before = build(), copy.deepcopy(plain.state_dict())
    other.load_state_dict(before)
    assert check(plain, other)
    next(other.parameters()).data.mul_(1.5)
    assert not check(plain, other)
    torch.testing.assert_close(plain.state_dict(), before, rtol=0, atol=0)


def state_of(model):
    flags = [module.training for module in model.modules()]
    tensors = model.state_dict(keep_vars=True).values()
    gradients = [None if each.grad is None else each.grad.clone() for each in model.parameters()]
    generators = (torch.get_rng_state(), hash(random.getstate()), np.random.get_state()[1].tolist())
    identities = [(id(each), id(each.grad), each._version) for each in model.parameters()]
    return flags, identities, [each.detach().clone() for each in tensors], gradients, generators


@pytest.mark.parametrize("fails", [False, True])
def test_both_models_are_left_as_they_were_found(fails):
    model = torchvision_net(drop_rate=0.2)
    model(images(dtype=torch.float32)).sum().backward()
    model.classifier.zero_grad()
    lean = convert(model).eval()
    model.features.norm0.eval()
    before = state_of(model), state_of(lean)

    def loss(output):
        random.random(), np.random.rand()
        return output.sum() / (1 / (not fails))

    if fails:
        with pytest.raises(ZeroDivisionError):
            check(model, lean, loss=loss)
    else:
        check(model, lean, loss=loss)
    torch.testing.assert_close((state_of(model), state_of(lean)), before, rtol=0, atol=0)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 2, sparse=True)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, tokens, x):
        self.calls = self.calls + 1
        return {"sum": self.embedding(tokens) + x.relu_(), "tokens": tokens}


def test_batches_of_several_tensors_and_replaced_buffers():
    model, tokens, x = TwoInputs(), torch.tensor([1, 4]), -torch.ones(2, 2)
    for batch in ((tokens, x), {"x": x.numpy(), "tokens": tokens}):
        result = check(model, copy.deepcopy(model), batch)
        assert result and result.outputs.count == 2
    assert model.calls == 0 and x.sum() == -4
    twice = copy.deepcopy(model)
    twice.register_forward_hook(lambda module, *_: setattr(module, "calls", module.calls + 1))
    assert not check(model, twice, (tokens, x)).statistics.ok


def test_a_model_without_weights_is_judged_by_the_gradient_of_its_input():
    other = nn.Tanh()
    other.register_full_backward_hook(lambda _, gradients, __: (2 * gradients[0],))
    assert check(nn.Tanh(), other).gradients.worst == "input"
    assert not check(nn.Tanh(), other)


def test_bad_calls_are_refused():
    model, x = nn.Linear(2, 2), torch.ones(1, 2)
    with pytest.raises(TypeError, match="Received: lean of type function"):
        check(model, lambda x: x, x)
    with pytest.raises(ValueError, match=r"same weights. Received: `weight` of shape \(2, 2\)"):
        check(model, nn.Linear(2, 3), x)
    with pytest.raises(ValueError, match=r"same weights. Received: 2 and 0 tensors"):
        check(model, nn.ReLU(), x)
    with pytest.raises(ValueError, match="same shapes"):
        check(nn.ReLU(), nn.Flatten(0), x)
    with pytest.raises(ValueError, match="whose weights exist"):
        check(model, nn.LazyLinear(2), x)
    with pytest.raises(TypeError, match="`loss` must be"):
        check(model, model, x, loss="mse")
    with pytest.raises(ValueError, match="`rounds` must be"):
        verify(model, model, x, rounds=0)


@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (lambda y: y.sum().item(), TypeError, "must return a tensor"),
        (lambda y: y.sum().detach(), ValueError, "differentiable"),
    ],
)
def test_a_loss_without_gradients_is_refused(loss, error, message):
    model = nn.Conv2d(3, 2, 1)
    with pytest.raises(error, match=f"{message}.*Received: "):
        check(model, model, loss=loss)
