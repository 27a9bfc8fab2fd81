"""Every layer on two local gloo ranks. One pair of processes runs all cases."""

import datetime
import functools
import os
import sys

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import slimskip
from tests.support.comparing import assert_same
from tests.support.on_torch.dense_tools import as_if_large
from tests.support.on_torch.every_layer import MODELS, build, features, inner_layer
from tests.support.on_torch.rows_tools import LanguageModel, always_cut, tensors_made, tokens


def fsdp(model, nested):
    mesh = init_device_mesh("cpu", (2,))
    if nested:
        for part in (inner_layer(model), *getattr(model, "units", ())[1::2]):
            fully_shard(part, mesh=mesh)
    return fully_shard(model, mesh=mesh)


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "ddp, find unused": functools.partial(DistributedDataParallel, find_unused_parameters=True),
    "fsdp2": functools.partial(fsdp, nested=False),
    "fsdp2, nested": functools.partial(fsdp, nested=True),
}


def train(model, rank):
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(2):
        optimiser.zero_grad()
        model(features(2 * step + rank)).square().mean().backward()
        optimiser.step()
    return [getattr(each, "full_tensor", each.clone)() for each in model.state_dict().values()]


def train_language_model(wrapper, is_inside, mode, rank):
    """Gives the weights, the last logits, and how many tensors were made before those were read."""

    def finish(_, logits):
        return functional.cross_entropy(logits.flatten(0, 1), tokens(9).flatten()), logits

    torch.manual_seed(0)
    model = slimskip.convert(LanguageModel(finish if is_inside else None).double(), mode)
    del model.scale
    if wrapper == "fsdp2, nested":
        fully_shard(model.head, mesh=init_device_mesh("cpu", (2,)))
    model = WRAPPERS[wrapper.removesuffix(", nested")](model)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    with always_cut(), tensors_made() as widths:
        for step in range(3):
            optimiser.zero_grad()
            result = model(tokens(2 * step + rank))
            loss, logits = result if is_inside else finish(None, result)
            loss.backward()
            optimiser.step()
    weights = [getattr(each, "full_tensor", each.clone)() for each in model.parameters()]
    return weights, logits.detach(), len(widths)


@as_if_large()
def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    timeout = datetime.timedelta(minutes=10)
    distributed.init_process_group("gloo", (folder / "store").as_uri(), timeout, 2, rank)
    results = {
        (name, wrapper, mode): train(wrap(build(name, mode)), rank)
        for name in MODELS
        for wrapper, wrap in WRAPPERS.items()
        for mode in ("lean", "plain")
    }
    results |= {
        ("rows", wrapper, is_inside, mode): train_language_model(wrapper, is_inside, mode, rank)
        for wrapper in WRAPPERS
        for is_inside in (True, False)
        for mode in ("lean", "plain")
    }
    torch.save(results, folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_rank, (folder,), 2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_same_weights_and_buffers_as_plain_mode(ranks, name, wrapper):
    for results in ranks:
        assert_same(results[name, wrapper, "lean"], results[name, wrapper, "plain"])
    assert_same(ranks[0][name, wrapper, "lean"][0], ranks[1][name, wrapper, "lean"][0])


@pytest.mark.slow
@pytest.mark.parametrize("is_inside", [True, False])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_logits_are_not_made_on_any_rank(ranks, wrapper, is_inside):
    for results in ranks:
        assert_same(*(results["rows", wrapper, is_inside, mode] for mode in ("lean", "plain")))


@pytest.mark.parametrize("name", ["DenseBlock", "Transition", "SkipConcat", "SkipSum", "SkipGraph"])
def test_synchronised_norms_are_called_and_not_fused(name, monkeypatch):
    """Its own forward is what gathers global statistics; that needs a GPU, and is tested there."""
    model = nn.SyncBatchNorm.convert_sync_batchnorm(build(name))
    called = set()
    monkeypatch.setattr(nn.SyncBatchNorm, "forward", lambda norm, x: called.add(norm) or x)
    model(features())
    assert called == {each for each in model.modules() if isinstance(each, nn.SyncBatchNorm)}
