"""A write between the passes gives plain code's gradient, or an error that names the tensor."""

import copy

import pytest
import torch
from torch import nn

from tests.support.comparing import assert_same
from tests.support.on_torch.slab_tools import in_slabs

TABLE = torch.ones(3, 1, 1, dtype=torch.float64)


class Network(nn.Module):
    def __init__(self, finish=lambda y: [y]):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3)
        self.last, self.finish = nn.Conv2d(3, 2, 3), finish
        self.register_buffer("scale", torch.rand(3, 1, 1))
        self.double()

    def forward(self, x):
        return self.finish(self.last(self.norm(self.first(x)).tanh() * self.scale * TABLE))


def image():
    return torch.randn(2, 1, 15, 16, generator=torch.Generator().manual_seed(0)).double()


def gradients(model, call, write):
    """Of three steps."""
    model, found = copy.deepcopy(model), []
    for _ in range(3):
        results = call(model, x := image())
        write(model, x, results)
        loss = sum(each.exp().mean() for each in results)
        found.append(torch.autograd.grad(loss, list(model.parameters())))
    return found, model.state_dict()


def fused_step(model, x, results):
    (weight := model.last.weight).grad = torch.ones_like(model.last.weight)
    torch.optim.SGD([weight], 0.1, fused=True).step()


def rebinding(model, x, results):
    model.last.weight.data = model.last.weight.data * 0.9


def to_the_same_values(model, x, results):
    model.last.weight.data = model.last.weight.data.clone()


def tanh(y):
    return [y.tanh()]


NAMED = {
    "a refilled input": (lambda m, x, y: x.numpy().fill(1), "the model's input 0"),
    "one element": (lambda m, x, y: m.first.weight.data[1, 0, 2, 1].neg_(), "Network.first.weight"),
    "a buffer": (lambda m, x, y: m.scale.data.mul_(0.9), "Network.scale"),
    "a fused optimiser": (fused_step, "Network.last.weight"),
    "new data": (rebinding, "Network.last.weight"),
    "a global": (lambda m, x, y: TABLE.data.neg_(), r"shape \(3, 1, 1\)"),
    "a result that plain code saves": (lambda m, x, y: y[0].data.mul_(2), "result 0"),
}


@pytest.mark.parametrize("name", NAMED)
def test_an_unseen_write_is_named(name):
    write, subject = NAMED[name]
    with pytest.raises(RuntimeError, match=f"a change to .*{subject}"):
        gradients(Network(tanh), in_slabs, write)


HARMLESS = {
    "a result": lambda m, x, y: y[0].div_(0.7),
    "a result through NumPy": lambda m, x, y: y[0].detach().numpy()[0].fill(1),
    "running statistics": lambda m, x, y: torch.no_grad()(m)(2 * x),
    "the same values": to_the_same_values,
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_write_gives_plain_codes_gradient(name):
    found, expected = (gradients(Network(), x, HARMLESS[name]) for x in (in_slabs, Network.forward))
    assert_same(found, expected)


def test_two_steps_may_come_before_one_backward_pass():
    def twice(call):
        return gradients(Network(), call, lambda m, x, y: y.extend(call(m, 2 * x)))

    assert_same(twice(in_slabs), twice(Network.forward))


def test_a_result_may_be_edited_in_place_after_any_op():
    model, write = Network(lambda y: [y + y.tanh()]), HARMLESS["a result"]
    assert_same(gradients(model, in_slabs, write), gradients(model, Network.forward, write))


@pytest.mark.parametrize("finish", [lambda y: [y, y], lambda y: [y[:, :1], y]])
def test_an_edit_that_would_reach_another_result_is_named(finish):
    model, write = Network(finish), HARMLESS["the same values"]
    assert_same(gradients(model, in_slabs, write), gradients(model, Network.forward, write))
    with pytest.raises(RuntimeError, match="result 0, which shares memory"):
        gradients(model, in_slabs, HARMLESS["a result"])


def test_frozen_statistics_that_another_call_moves_are_named():
    with pytest.raises(RuntimeError, match=r"Network\.norm\.running_"):
        gradients(Network().eval(), in_slabs, lambda m, x, y: m.train()(x))


def test_a_retained_graph_is_checked_in_each_pass():
    loss = in_slabs(model := Network(), image())[0].sum()
    loss.backward(retain_graph=True)
    fused_step(model, None, None)
    with pytest.raises(RuntimeError, match=r"Network\.last\.weight"):
        loss.backward()
