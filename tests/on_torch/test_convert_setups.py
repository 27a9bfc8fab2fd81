"""Converted models in real training set-ups."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from slimskip.conversion import convert
from tests.support.on_torch.convert_tools import (
    FAMILIES,
    assert_same_step,
    images,
    monai_net,
    pair,
    paths,
    small_vovnets,
    step,
    timm_net,
    torchvision_net,
)

pytestmark = small_vovnets
SOME = ["torchvision", "timm", "monai instance", "vovnet"]


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("family", SOME)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_stays_lean_and_has_its_own_weights(family, duplicate):
    build, shape, _ = FAMILIES[family]
    plain, lean = pair(build)
    twin = duplicate(lean)
    assert paths(twin) == paths(lean)
    assert not set(twin.parameters()) & set(lean.parameters())
    assert_same_step(plain, twin, images(shape))


def test_pickles_name_a_function_that_must_stay():
    assert b"slimskip.layers.torch.converted\nrebuild" in pickle.dumps(pair()[1], protocol=2)


@pytest.mark.parametrize("family", SOME)
def test_autocast_is_as_close_to_float64_as_the_plain_model(family):
    build, shape, _ = FAMILIES[family]
    exact = step(pair(build)[0].eval(), images(shape))
    errors = []
    for model in pair(build, dtype=torch.float32):

        def call(x, model=model):
            with torch.autocast("cpu", torch.bfloat16):
                return model(x)

        outputs, _, gradients, _ = step(model.eval(), images(shape).float(), call)
        assert outputs[0].dtype == torch.bfloat16
        gaps = [(gradients[name] - each).flatten() for name, each in exact[2].items()]
        errors.append(torch.cat(gaps).norm())
        assert all(
            each.isfinite().all()
            for each in step(model.train(), images(shape).float(), call)[2].values()
        )
    assert errors[1] < 3 * errors[0]


@pytest.mark.parametrize("family", SOME)
def test_two_forwards_and_a_retained_graph(family):
    build, shape, _ = FAMILIES[family]
    results = []
    for model in pair(build):
        torch.manual_seed(0)
        loss = (model(images(shape)) * model(images(shape).flip(0))).sum()
        loss.backward(retain_graph=True)
        again = torch.autograd.grad(loss, list(model.parameters()))
        results.append((again, [each.grad for each in model.parameters()], list(model.buffers())))
    torch.testing.assert_close(*results)


def test_an_outer_checkpoint():
    plain, lean = (model.eval() for model in pair())
    assert_same_step(plain, lean, call=lambda x: checkpoint(lean, x, use_reentrant=False))


@pytest.mark.parametrize("find_unused", [False, True])
def test_distributed_data_parallel_sees_every_gradient(process_group, find_unused):
    plain, lean = pair()
    wrapped = nn.parallel.DistributedDataParallel(lean, find_unused_parameters=find_unused)
    for _ in range(2):  # it complains in the second step of gradients that it missed in the first
        assert_same_step(plain, lean, call=wrapped)
    with pytest.raises(TypeError, match="Convert the model first"):
        convert(wrapped)


def test_fully_shard(process_group):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    plain, lean = pair()
    for module in (lean.features.denseblock1, lean.features.denseblock2.denselayer1, lean):
        fully_shard(module, mesh=init_device_mesh("cpu", (1,)))
    gradients = {name: each.full_tensor() for name, each in step(lean, images())[2].items()}
    torch.testing.assert_close(gradients, step(plain, images())[2])
    with pytest.raises(TypeError, match="Convert the model first"):
        convert(lean)


def test_synchronised_batch_norm_is_really_called():
    lean = nn.SyncBatchNorm.convert_sync_batchnorm(pair()[1])
    assert set(paths(lean).values()) == {"replay", "planned"}


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (torchvision_net, "features.conv0"),
        (torchvision_net, "features.denseblock1"),
        (torchvision_net, "features.denseblock1.denselayer1"),
        (torchvision_net, "features.transition1.conv"),
        (timm_net, "features.denseblock2.denselayer1.norm2.act"),
        (monai_net, "features.denseblock1.denselayer1"),
        (monai_net, "features.denseblock1.denselayer2.layers.conv1"),
        (FAMILIES["vovnet"][0], "stages.0.blocks.0.conv_mid"),
    ],
)
def test_grad_cam_sees_the_same_activation_and_gradient_once(build, name):
    records = []
    for model in pair(build):
        seen = []

        def watch(module, inputs, output, seen=seen):
            seen.append(output.detach().clone())
            output.register_hook(lambda gradient: seen.append(gradient.clone()))

        before = paths(model)
        with model.get_submodule(name).register_forward_hook(watch):
            records.append((seen, step(model, images((2, 3, 64, 64)))))
        assert paths(model) == before
    assert len(records[1][0]) == 2
    torch.testing.assert_close(*records)


def test_hooks_for_all_modules_see_every_layer():
    counts = []
    for model in pair():
        seen = []
        with nn.modules.module.register_module_forward_hook(lambda *_, seen=seen: seen.append(1)):
            step(model, images())
        counts.append(len(seen))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("before", [True, False])
def test_pruned_and_parametrised_weights(before):
    def alter(model):
        prune.l1_unstructured(model.features.denseblock1.denselayer2.conv1, "weight", 0.5)
        parametrizations.weight_norm(model.features.transition1.conv)
        parametrizations.weight_norm(model.features.conv0)
        return model

    plain, _ = pair()
    original = copy.deepcopy(plain)
    lean = convert(alter(original)) if before else alter(convert(original))
    assert list(paths(lean).values()) == ["replay", "planned", "planned", "fused"]
    assert_same_step(alter(plain), lean)
    assert original(images()).shape == (3, 3)


@pytest.mark.parametrize("family", ["torchvision", "timm", "monai 2-D"])
def test_compile_makes_one_graph(family):
    torch.compiler.reset()
    plain, lean = pair(FAMILIES[family][0])
    assert_same_step(plain, lean, call=torch.compile(lean, fullgraph=True, backend="aot_eager"))


def test_compile_steps_round_a_planned_block():
    torch.compiler.reset()
    plain, lean = pair(FAMILIES["monai instance"][0])
    assert_same_step(plain, lean, call=torch.compile(lean, backend="eager"))


@pytest.mark.filterwarnings("ignore:Under `torch.fx`, `VovNet`")
@pytest.mark.parametrize("family", ["torchvision", "vovnet"])
def test_export_and_tracing_get_plain_ops(family):
    build, shape, _ = FAMILIES[family]
    plain, lean = (model.eval() for model in pair(build))
    x = images(shape)
    program = torch.export.export(lean, (x,))
    assert "slimskip" not in " ".join(str(node.target) for node in program.graph.nodes)
    torch.testing.assert_close(program.module()(x), plain(x))
    torch.testing.assert_close(torch.fx.symbolic_trace(lean)(x), plain(x))


def test_what_needs_plain_mode_says_so():
    plain, lean = (model.eval() for model in pair())
    x = images().requires_grad_()
    with pytest.raises(RuntimeError, match='mode="plain"'):
        torch.autograd.grad(lean(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match='mode="plain"'):
        torch.func.grad(lambda x: lean(x).sum())(x)
    ordinary = convert(lean, mode="plain")
    torch.testing.assert_close(
        *(torch.func.grad(lambda x, model=model: model(x).sum())(x) for model in (ordinary, plain))
    )
