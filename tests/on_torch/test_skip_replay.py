"""Replay gives what one ordinary run gives, whatever the layer's state and surroundings."""

import copy
import gc
import pickle
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from slimskip import SlimskipWarning
from slimskip.backends.torch.replay.regions import recompute
from slimskip.layers.torch.skip_concat import SkipConcat
from slimskip.layers.torch.skip_sum import SkipSum
from tests.support.comparing import assert_same
from tests.support.on_torch.skip_models import (
    Function,
    assert_like_plain,
    image,
    loss_of,
    make_adapter,
    observe,
    shaken,
    small_graph,
)


def assert_replays(make, before_backward=lambda module: None):
    def run(replayed):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        module = shaken(make())

        def call(x):
            for _ in range(2):
                x = recompute(module, [module], x) if replayed else module(x)
            before_backward(module)
            return x

        seen = observe(module, call, image().requires_grad_())
        return seen, random.random(), np.random.rand(), module(image().requires_grad_())

    assert_same(run(True), run(False))


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.torch_generator = torch.Generator().manual_seed(3)
        self.numpy_generator = np.random.default_rng(3)

    def forward(self, x):
        noise = torch.rand(x.shape, generator=self.torch_generator) + torch.rand(x.shape)
        return (
            x * noise * (random.random() + np.random.rand() + self.numpy_generator.random())
        ).sin()


class Counting(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.calls = 0
        self.register_buffer("average", torch.ones(size))
        self.register_buffer("replaced", torch.ones(()))

    def forward(self, x):
        self.calls += 1
        self.average.data.mul_(0.5).add_(x.detach().mean())
        self.replaced = self.replaced + 1
        return (x * self.calls * self.average.mean() * self.replaced).sin()


def conv_norm_dropout():
    return nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU(True), nn.Dropout())


def pruned():
    conv = nn.Conv2d(3, 3, 1).double()
    return nn.Sequential(prune.l1_unstructured(conv, "weight", 0.5), nn.Tanh())


@pytest.mark.parametrize(
    "make",
    [
        Noisy,
        conv_norm_dropout,
        pruned,
        lambda: Counting(1),
        lambda: Counting(100_000),
        lambda: nn.utils.spectral_norm(nn.Conv2d(3, 3, 1)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Conv2d(3, 3, 1)),
    ],
)
def test_state_is_as_in_the_first_run_and_advances_once(make):
    assert_replays(make)


def test_eval_before_backward_changes_nothing():
    assert_replays(conv_norm_dropout, nn.Module.eval)


def test_activations_are_dropped_and_python_runs_once():
    made, calls = [], []
    module = nn.Sequential(
        Function(lambda x: (y := x * 2, made.append(weakref.ref(y.untyped_storage())))[0]),
        nn.Linear(4, 4).double(),
        Function(lambda x: calls.append(1) or x),
    )
    result = recompute(module, [module], image().requires_grad_())
    assert made[0]() is None
    result.sum().backward()
    assert (len(made), len(calls)) == (1, 1)


def test_observing_hooks_fire_once_and_changing_hooks_count():
    def run(mode):
        graph, seen = small_graph(mode), []
        graph.blocks.b[0].register_forward_hook(lambda *hook: seen.append(hook[2].square().mean()))
        graph.adapters.b.a[0].register_forward_pre_hook(lambda _, inputs: inputs[0].sin())
        graph.adapters.out.a[0].register_forward_hook(lambda *hook: (hook[2].tanh_(), None)[1])
        graph.blocks.a.norm.register_full_backward_hook(lambda *hook: seen.append(hook[2][0]))
        result = observe(graph, lambda x: graph(x) + seen[0], image().requires_grad_())
        return result, seen

    expected = run("plain")
    assert len(expected[1]) == 2
    assert_same(run("lean"), expected)
    assert_same(run("fast"), expected)


def test_global_hooks_fire_once():
    counts = []
    for mode in ("plain", "lean"):
        seen = []
        with nn.modules.module.register_module_forward_hook(lambda *_, log=seen: log.append(1)):
            small_graph(mode)(image()).sum().backward()
        counts.append(len(seen))
    assert counts[0] == counts[1] > 10


def test_closed_over_tensors_get_their_gradient():
    scale, x = image(1).requires_grad_(), image()
    SkipSum([Function(lambda x: (x * scale).sin())], gate=None)(x).sum().backward()
    assert_same(scale.grad, ((x * scale).cos() * x).sum()[None])


def test_a_layer_may_take_gradients_in_its_forward():
    def slope(x):
        return torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0].square()

    assert_replays(lambda: Function(slope))


def test_a_lazy_module_is_initialised_once():
    layer = SkipSum([nn.Sequential(nn.LazyLinear(4), nn.Dropout())])
    x = image().float()
    layer(x).sum().backward()
    layer.zero_grad()
    assert_like_plain(layer, x, tolerance=1e-6)


def test_a_layer_that_changes_its_parameter_changes_it_once():
    layer = shaken(SkipSum([nn.Embedding(3, 4, max_norm=0.5)]))
    assert_like_plain(layer, torch.tensor([0, 2]))


@pytest.mark.parametrize("changed", ["input", "weight", "activation"])
def test_changes_in_place_raise_instead_of_giving_another_gradient(changed):
    conv, x = nn.Conv2d(3, 3, 1).double(), image()
    last = Function(lambda x: x.exp().mul_(2).sin() if changed == "activation" else x.sin())
    result = SkipSum([nn.Sequential(conv, last)])(x)
    {"input": x, "weight": conv.weight, "activation": image()}[changed].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_layer_with_hidden_state_gets_the_gradient_of_its_one_run():
    widths, x = iter([2, 3]), image().requires_grad_()
    SkipSum([Function(lambda x: (x[:, : next(widths)] * 2).sin())], gate=None)(x).sum().backward()
    assert_same(x.grad, torch.autograd.grad((x[:, :2] * 2).sin().sum(), x)[0])


def test_another_thread_may_draw_from_the_generator():
    def interrupted(x):
        intruder = threading.Thread(target=torch.rand, args=(99,))
        intruder.start(), intruder.join()
        return nn.functional.dropout(x)

    x = torch.ones(200, requires_grad=True)
    result = SkipSum([Function(interrupted)], gate=None)(x)
    result.sum().backward()
    assert torch.equal(x.grad, result)


def small_sum(mode):
    torch.manual_seed(0)
    branches = [None, make_adapter("fold", (3, 3), 1), make_adapter("dropout", (3, 3), 1)]
    return shaken(SkipSum(branches, mode=mode))


def small_concat(mode):
    torch.manual_seed(0)
    layers = [make_adapter("dropout", (width, 2), 1) for width in (3, 5, 7)]
    return shaken(SkipConcat(layers, mode=mode))


def twice_with_retained_graph(layer, x):
    result = layer(x)
    loss_of(result).backward(retain_graph=True)
    return result


def with_gradient_penalty(layer, x):
    result = layer(x)
    (slope,) = torch.autograd.grad(loss_of(result.sin()), x, create_graph=True)
    return result, slope.square()


def with_other_weights(layer, x):
    weights = {name: weight * 2 for name, weight in layer.named_parameters()}
    return torch.func.functional_call(layer, weights, (x,))


def saving_on_cpu(layer, x):
    with torch.autograd.graph.save_on_cpu():
        return layer(x)


def after_inference_mode(layer, x):
    with torch.inference_mode():
        layer(x.clone())
    return layer(x)


def inside_another(layer, x):
    return SkipSum([layer], gate=None, mode=layer.mode)(x)


SET_UPS = [
    twice_with_retained_graph,
    with_gradient_penalty,
    lambda layer, x: layer.to(memory_format=torch.channels_last)(x),
    with_other_weights,
    saving_on_cpu,
    after_inference_mode,
    inside_another,
    lambda layer, x: checkpoint(layer, x, use_reentrant=False, early_stop=False),
    lambda layer, x: checkpoint(layer, x, use_reentrant=True),
]
LAYERS = pytest.mark.parametrize("make", [small_graph, small_sum, small_concat])


@LAYERS
@pytest.mark.parametrize("mode", ["lean", "fast"])
@pytest.mark.parametrize("call", SET_UPS)
def test_set_ups(make, mode, call):
    assert_like_plain(make(mode), image().requires_grad_(), call, tolerance=1e-8)


@LAYERS
def test_autocast(make):
    def call(layer, x):
        with torch.autocast("cpu"):
            return layer(x)

    x = image().float().requires_grad_()
    found, expected = (
        observe(layer, lambda x, layer=layer: call(layer, x), x)
        for layer in (make("lean").float(), make("plain").float())
    )
    for key in ("outputs", "input gradients"):
        assert found[key][0].dtype == expected[key][0].dtype
        assert (found[key][0] - expected[key][0]).norm() < 0.1 * expected[key][0].norm()


@LAYERS
def test_pickling_after_a_step(make):
    layer = make("lean")
    layer(image()).sum().backward()
    layer.zero_grad()
    assert_like_plain(pickle.loads(pickle.dumps(layer)), image())


@LAYERS
def test_nothing_waits_for_the_garbage_collector(make):
    layer = make("lean")
    gc.disable()
    try:
        for backward in (True, False):
            x = image()
            storage, result = weakref.ref(x.untyped_storage()), layer(x)
            if backward:
                result.sum().backward()
            del x, result
            assert storage() is None
    finally:
        gc.enable()


def test_two_threads_each_get_their_own_masks():
    layer = SkipSum([nn.Dropout(), nn.Dropout()], gate=None)

    def steps(_):
        for _ in range(30):
            x = torch.ones(2000, requires_grad=True)
            result = layer(x)
            result.sum().backward()
            assert torch.equal(x.grad, result)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(steps, range(2)))


@LAYERS
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracers_get_plain_ops(make):
    layer, x = make("lean").eval(), image()
    model, expected = nn.Sequential(layer), layer(x)
    assert_same(torch.fx.symbolic_trace(copy.deepcopy(model))(x), expected)
    assert_same(torch.jit.trace(model, x)(x), expected)
    assert_same(torch.export.export(model, (x,)).module()(x), expected)


@LAYERS
def test_compile(make):
    torch.compiler.reset()
    assert_like_plain(
        make("lean"),
        image().requires_grad_(),
        lambda layer, x: (
            layer(x) if layer.mode == "plain" else torch.compile(layer, backend="eager")(x)
        ),
    )


def test_function_transforms_fall_back_with_a_warning():
    layer, x = small_sum("lean").eval(), image().requires_grad_()
    with pytest.warns(SlimskipWarning, match="torch.func"):
        found = torch.func.grad(lambda x: layer(x).sum())(x)
    assert_same(found, torch.autograd.grad(layer(x).sum(), x)[0])
