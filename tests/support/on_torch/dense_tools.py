"""Running a torch layer and comparing everything that it computes or changes."""

import contextlib
import copy
from unittest import mock

import torch
from torch import nn

from slimskip.backends.torch import chunks
from slimskip.backends.torch.dense import choice, reductions, small_ops, whole_ops
from tests.reference import dense as reference


@contextlib.contextmanager
def as_if_large(chunk_elements=1 << 18, threads=1, wide_vectors=chunks.WIDE_VECTORS):
    """Small inputs take the paths of large ones: strips, halos, sample groups, split sums."""
    with (
        mock.patch.object(small_ops, "SMALL_ELEMENTS", 0),
        mock.patch.object(chunks, "CPU_ELEMENTS_PER_THREAD", chunk_elements),
        mock.patch.object(chunks, "WIDE_VECTORS", wide_vectors),
        mock.patch.object(reductions, "MANY_ROWS", 4),
        mock.patch.object(torch, "get_num_threads", lambda: threads),
    ):
        yield


@contextlib.contextmanager
def as_if_on_an_accelerator(workspace=1 << 25):
    """CPU tensors take the path of a GPU without kernels, in groups beyond that `workspace`."""
    with (
        as_if_large(),
        mock.patch.object(choice, "on_accelerator", return_value=True),
        mock.patch.multiple(whole_ops, WORKSPACE_ELEMENTS=workspace, CHANNEL_MULTIPLE=2),
    ):
        yield


PATHS = {
    "small": contextlib.nullcontext,
    "chunked": as_if_large,
    "whole": as_if_on_an_accelerator,
    "groups": lambda: as_if_on_an_accelerator(100),
}


def randomise(module, seed=0):
    """Fresh norms (γ = 1, β = 0) would hide most mistakes."""
    torch.manual_seed(seed)
    with torch.no_grad():
        for norm in norms_of(module):
            if norm.affine:
                norm.weight.normal_(1, 0.7)
                norm.bias.normal_(0, 0.5)
            if norm.running_mean is not None:
                norm.running_mean.normal_()
                norm.running_var.uniform_(0.5, 2)
    return module


def norms_of(module):
    return [each for each in module.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]


def in_mode(module, mode):
    module = copy.deepcopy(module)
    for each in module.modules():
        if hasattr(each, "mode"):
            each.mode = mode
    return module


def weights_for(output):
    numbers = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return numbers.to(output.device, output.dtype)


def step(module, x, call=None):
    """One seeded forward and backward; returns output, gradients and buffers by name."""
    x = x.detach().requires_grad_()
    torch.manual_seed(2)
    output = (module if call is None else call)(x)
    (output * weights_for(output)).sum().backward()
    gradients = {f"d {name}": each.grad for name, each in module.named_parameters()}
    return {"output": output.detach(), "d input": x.grad, **gradients, **module.state_dict()}


def relative_error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


def to_numpy(features):
    return features.detach().movedim(1, -1).numpy()


def kernel_to_numpy(kernel):
    return kernel.detach().movedim((1, 0), (-2, -1)).numpy()


def reference_stage(norm, activation, convolution):
    slope = getattr(activation, "negative_slope", 0.0)
    stage = reference.Stage(kernel_to_numpy(convolution.weight), convolution.dilation, slope)
    if convolution.bias is not None:
        stage.bias = convolution.bias.detach().numpy()
    if not isinstance(norm, nn.Identity):
        stage.gamma, stage.beta = norm.weight.detach().numpy(), norm.bias.detach().numpy()
        stage.eps = norm.eps
        if not norm.training:
            stage.mean, stage.variance = norm.running_mean.numpy(), norm.running_var.numpy()
    return stage
