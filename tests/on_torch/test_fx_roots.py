"""`torch.fx` on a layer that is the whole model."""

import pytest
import torch
from torch import fx, nn

from slimskip.layers.torch import DenseBlock, Edge, Node, SkipGraph, SkipSum

X, Y = torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("gate", ["sigmoid", "softmax", None])
def test_a_sum_takes_all_its_kinds_of_arguments(gate):
    layer = SkipSum([nn.Linear(4, 4), None], gate=gate)
    traced = fx.symbolic_trace(layer)
    for arguments in [(X,), ([X, Y],), (X, [0.5, 2.0]), ([X, Y], torch.tensor([3.0, 4.0]))]:
        torch.testing.assert_close(traced(*arguments), layer(*arguments))


def test_a_graph_takes_its_inputs_but_no_gates():
    first = Node(nn.Tanh(), [Edge("x", nn.Linear(4, 4), gated=True), Edge("y")])
    layer = SkipGraph(["x", "y"], ["b"], {"a": first, "b": Node(None, [Edge("a"), Edge("x")])})
    traced = fx.symbolic_trace(layer)
    torch.testing.assert_close(traced(X, Y), layer(X, Y))
    with pytest.raises(TypeError, match="gates"):
        traced(X, Y, gates={("x", "b"): 0.25})


def test_a_dense_block_is_traced_as_plain_ops():
    block, x = DenseBlock(3, 2, 2).eval(), torch.randn(2, 3, 5, 5)
    torch.testing.assert_close(fx.symbolic_trace(block)(x), block(x))
