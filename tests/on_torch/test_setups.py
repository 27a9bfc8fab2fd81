"""Every layer under the set-ups of real training scripts, against its own plain mode."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import slimskip
from slimskip.layers.torch import DenseBlock, Transition
from tests.support.comparing import assert_same
from tests.support.on_torch.dense_tools import in_mode, randomise, relative_error, step
from tests.support.on_torch.every_layer import NAMES, build, features, inner_layer

every_layer = pytest.mark.parametrize("name", NAMES, indirect=True)
# test_planning.py checks that these are given.
pytestmark = pytest.mark.filterwarnings(
    "ignore:Recomputing saves less", "ignore:Under `checkpoint`.*follows no plan"
)


def gradients(model):
    return [each.grad for each in model.parameters()]


def accumulation(model):
    losses = [model(features(seed)).square().sum() for seed in range(3)]
    for loss in losses:
        loss.backward()
    return gradients(model), model.state_dict()


def retain_graph(model):
    output = model(features())
    output.square().sum().backward(retain_graph=True)
    output.sin().sum().backward()
    return gradients(model), model.state_dict()


def autograd_grad(model):
    found = torch.autograd.grad(model(features()).square().sum(), list(model.parameters()))
    assert all(each is None for each in gradients(model))
    return found


def outer_checkpoint(model):
    # The outer checkpoint itself updates running statistics again, as far as it gets.
    with set_checkpoint_early_stop(False):
        return step(model, features(), lambda x: checkpoint(model, x, use_reentrant=False))


def reentrant_checkpoint(model):
    return step(model, features(), lambda x: checkpoint(model, x, use_reentrant=True))


def save_on_cpu(model):
    with torch.autograd.graph.save_on_cpu():
        return step(model, features())


def copying_hooks(model):
    """On a GPU `save_on_cpu` copies, and need not give back the layout that it got."""
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: x.detach().clone().contiguous(), lambda x: x
    ):
        return step(model, features().contiguous(memory_format=torch.channels_last))


def inference_mode_first(model):
    with torch.inference_mode():
        outputs = [model.train(training)(features()) for training in (False, True)]
    return outputs, step(model, features())


def deep_copy(model):
    model(features())
    return step(copy.deepcopy(model), features())


def pickling(model):
    model(features())
    return step(pickle.loads(pickle.dumps(model)), features())


def functional_call(model):
    weights = {
        name: (each * 2).detach().requires_grad_() for name, each in model.named_parameters()
    }
    torch.func.functional_call(model, weights, features()).square().sum().backward()
    return [each.grad for each in weights.values()]


def grad_cam(model):
    seen = []

    def hook(module, inputs, output):
        seen.append(output.detach().clone())
        output.register_hook(lambda gradient: seen.append(gradient.clone()))

    inner_layer(model).register_forward_hook(hook)
    result = step(model, features())
    assert seen
    return result, seen


def pruned(model):
    prune.l1_unstructured(inner_layer(model), "weight", 0.5)
    return step(model, features())


def parametrised(model):
    parametrizations.spectral_norm(inner_layer(model))
    return step(model, features())


SET_UPS = [accumulation, retain_graph, autograd_grad, outer_checkpoint, reentrant_checkpoint]
SET_UPS += [save_on_cpu, copying_hooks, inference_mode_first, deep_copy, pickling, functional_call]
SET_UPS += [grad_cam, pruned, parametrised]


@every_layer
@pytest.mark.parametrize("set_up", SET_UPS)
def test_same_numbers_as_plain_mode(name, set_up):
    expected = set_up(build(name, "plain"))
    for mode in ("lean", "fast"):
        assert_same(set_up(build(name, mode)), expected)


@every_layer
def test_two_threads_share_one_model(name):
    def work(model, seed):
        loss = model(features(seed)).square().sum()
        return torch.autograd.grad(loss, list(model.parameters()))

    model, plain = build(name).eval(), build(name, "plain").eval()
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(work, [model] * 8, range(8)))
    assert_same(found, [work(plain, seed) for seed in range(8)])


@every_layer
def test_autocast_with_a_gradient_scaler(name):
    def train(mode, enabled=True, scale=256.0):
        model = build(name, mode, dtype=torch.float32)
        before = nn.utils.parameters_to_vector(model.parameters()).detach()
        scaler = torch.amp.GradScaler("cpu", init_scale=scale, enabled=enabled)
        with torch.autocast("cpu", torch.float16, enabled=enabled):
            loss = model(features(dtype=torch.float32)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(torch.optim.SGD(model.parameters(), 1.0))
        return nn.utils.parameters_to_vector(model.parameters()).detach() - before

    exact = train("plain", enabled=False).double()
    assert relative_error(train("lean"), exact) < 2 * relative_error(train("plain"), exact) + 5e-3
    # An overflow must reach the scaler, so that it skips the step.
    assert not train("lean", scale=1e30).any()


@every_layer
def test_torch_compile(name):
    torch.compiler.reset()
    model = build(name)
    dense = isinstance(model, DenseBlock | Transition) or name == "converted"
    compiled = torch.compile(model, backend="aot_eager", fullgraph=dense)
    assert_same(step(model, features(), compiled), step(build(name, "plain"), features()))


@pytest.mark.parametrize("name", ["SkipGraph", "Decoder", "converted"], indirect=True)
def test_backward_inside_a_compiled_function(name):
    def train(model, backward):
        torch.manual_seed(0)
        backward(model(features()).square().sum())
        return gradients(model)

    torch.compiler.reset()
    compiled = torch.compile(lambda loss: loss.backward(), backend="aot_eager")
    assert_same(train(build(name), compiled), train(build(name, "plain"), torch.Tensor.backward))


@pytest.mark.parametrize(
    ("mode", "layout"), [("lean", torch.channels_last), ("fast", torch.contiguous_format)]
)
def test_compiled_dense_layers_with_other_options_and_sizes(mode, layout):
    torch.compiler.reset()
    block = DenseBlock(4, 2, 3, mode=mode, keep_input=False, momentum=None, activation="leaky_relu")
    model = randomise(nn.Sequential(block, Transition(6, 2, norm=None, bias=True)).double())
    block.denselayer1.norm1.eval()
    block.denselayer2.conv1.requires_grad_(False)
    plain, compiled = (
        in_mode(model, "plain"),
        torch.compile(model, backend="aot_eager", fullgraph=True),
    )
    for batch, size in ((3, 6), (2, 5)):
        x = torch.randn(batch, 4, size, size, dtype=torch.float64).contiguous(memory_format=layout)
        assert_same(step(model, x, compiled), step(plain, x))


@pytest.mark.slow
def test_inductor_keeps_the_numbers_and_the_saving():
    torch.compiler.reset()
    torch.manual_seed(0)
    model = randomise(nn.Sequential(DenseBlock(8, 6, 8), Transition(56, 8)).double())
    plain, compiled = in_mode(model, "plain"), torch.compile(model, fullgraph=True)
    x = torch.randn(32, 8, 32, 32, dtype=torch.float64).contiguous(
        memory_format=torch.channels_last
    )
    assert_same(step(model, x, compiled), step(plain, x), 1e-8)
    peaks = [slimskip.profile(lambda m=m: step(model, x, m)).peak_bytes for m in (compiled, model)]
    assert peaks[0] < 1.2 * peaks[1]


@every_layer
def test_export_gets_plain_ops(name):
    model, x = build(name, dtype=torch.float32).eval(), features(dtype=torch.float32)
    program = torch.export.export(model, (x,))
    assert "slimskip" not in " ".join(str(node.target) for node in program.graph.nodes)
    other = features(1, torch.float32)
    assert_same(program.module()(other), model(other), 1e-5)


@every_layer
def test_onnx_runs_in_onnxruntime(name):
    model = build(name, dtype=torch.float32).eval()
    exported = torch.onnx.export(
        model, (features(dtype=torch.float32),), dynamo=True, verbose=False
    )
    stored = exported.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(stored, providers=["CPUExecutionProvider"])
    other = features(1, torch.float32)
    (output,) = session.run(None, {session.get_inputs()[0].name: other.numpy()})
    assert_same(torch.from_numpy(output), model(other), 1e-4)
