"""Synchronised batch norm gives the statistics of both ranks, which here share one GPU."""

import datetime
import os

import pytest
import torch
from torch import distributed, nn

from tests.support.comparing import assert_same
from tests.support.on_torch.every_layer import build, features

NAMES = ["DenseBlock", "Transition", "SkipConcat", "SkipSum", "SkipGraph"]
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def run(model, x):
    x = x.cuda().requires_grad_()
    output = model.cuda()(x)
    output.square().sum().backward()
    return output.detach(), x.grad, list(model.buffers())


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    timeout = datetime.timedelta(minutes=2)
    distributed.init_process_group("gloo", (folder / "store").as_uri(), timeout, 2, rank)
    models = [nn.SyncBatchNorm.convert_sync_batchnorm(build(name, dropout=0.0)) for name in NAMES]
    torch.save([run(model, features(rank)) for model in models], folder / f"{rank}.pt")
    distributed.destroy_process_group()


def test_two_ranks_match_one_plain_model_on_the_whole_batch(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), 2)
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    for name, first, second in zip(NAMES, *ranks, strict=True):
        whole = run(build(name, "plain", dropout=0.0), torch.cat([features(0), features(1)]))
        joined = [torch.cat(halves) for halves in zip(first[:2], second[:2], strict=True)]
        assert_same((*joined, first[2]), whole, 1e-7)
