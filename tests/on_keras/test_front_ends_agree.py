"""The two front ends have the same names, and refuse the same mistakes in the same words."""

import inspect
import re
from types import SimpleNamespace

import keras
import pytest

if keras.backend.backend() != "torch":
    pytest.skip("needs both front ends in one process", allow_module_level=True)

import torch

from slimskip.layers import keras as for_keras
from slimskip.layers import torch as for_torch

# What each framework calls by its own name, does in its own way, or has no use for.
KERAS_NAMES = {"cls": "self", "use_bias": "bias", "epsilon": "eps", "dilation_rate": "dilation"}
TORCH_ONLY = {"in_channels", "spatial_dims", "device", "dtype", "generator", "reset_parameters"}
KERAS_ONLY = {"seed", "training", "add_loss", "data_format", "kernel_initializer"}
KERAS_ONLY |= {"kernel_regularizer"}
OWN_DEFAULTS = {"eps", "momentum", "axis"}


def classes_of(front_end):
    return {
        name: value
        for name, value in vars(front_end).items()
        if inspect.isclass(value) and name != "ChunkedModel"
    }


def ours(cls):
    return [base for base in reversed(cls.__mro__) if base.__module__.startswith("slimskip")]


def arguments(cls, method, left_out):
    found = {}
    takes_options_of_base = cls.__name__ in ("DenseBlock", "Transition")
    for base in ours(cls) if takes_options_of_base else [cls]:
        for each in inspect.signature(getattr(base, method)).parameters.values():
            name = KERAS_NAMES.get(each.name, each.name)
            if name not in left_out and each.kind != each.VAR_KEYWORD:
                found[name] = each.kind, None if name in OWN_DEFAULTS else each.default
    return found


def members(cls, framework_base, left_out):
    names = {name for base in ours(cls) for name in vars(base) if not name.startswith("_")}
    return names - set(dir(framework_base)) - left_out


def test_the_classes_and_their_files_have_the_same_names():
    first, second = (
        {name: cls.__module__.rpartition(".")[2] for name, cls in classes_of(each).items()}
        for each in (for_torch, for_keras)
    )
    assert len(first) >= 9 and first == second


@pytest.mark.parametrize("name", classes_of(for_torch))
def test_arguments_defaults_and_methods_agree(name):
    first, second = getattr(for_torch, name), getattr(for_keras, name)
    pairs = [("__new__" if "__new__" in vars(first) else "__init__", "__init__")]
    pairs += [("forward", "call"), ("generate", "generate")] if name == "Decoder" else []
    pairs += [("forward", "call")] if name == "LinearCrossEntropy" else []
    for in_torch, in_keras in pairs:
        assert arguments(first, in_torch, TORCH_ONLY) == arguments(second, in_keras, KERAS_ONLY)
    assert members(first, torch.nn.Module, TORCH_ONLY) == members(second, keras.Layer, KERAS_ONLY)


class TorchStep(torch.nn.Module):
    def forward(self, token, state, context):
        return state, state


class KerasStep(keras.Layer):
    def call(self, token, state, context):
        return state, state


TORCH = SimpleNamespace(
    **classes_of(for_torch),
    layer=lambda width=3: torch.nn.Linear(3, width),
    step=TorchStep,
    dense=lambda *sizes, **options: for_torch.DenseBlock(3, *sizes, **options),
    run=lambda graph, *inputs, **options: graph(*inputs, **options),
)
KERAS = SimpleNamespace(
    **classes_of(for_keras),
    layer=lambda width=3: keras.layers.Dense(width),
    step=KerasStep,
    dense=for_keras.DenseBlock,
    run=lambda graph, *inputs, **options: graph(list(inputs), **options),
)
X, TOKENS = torch.zeros(2, 3), torch.zeros(2, 4, dtype=torch.int64)


def graph(s, source="x", **options):
    return s.SkipGraph(["x"], ["a"], {"a": s.Node(s.layer(), [s.Edge(source)])}, **options)


def decoder(s, **options):
    return s.Decoder(s.step(), s.layer(), **options)


MISTAKES = [
    lambda s: s.dense(0, 2),
    lambda s: s.dense(1, 2.0),
    lambda s: s.dense(1, 2, mode="small"),
    lambda s: s.dense(1, 2, dropout=2),
    lambda s: s.dense(1, 2, negative_slope=0.1),
    lambda s: s.SkipSum([]),
    lambda s: s.SkipSum([abs]),
    lambda s: s.SkipSum([None], gate="tanh"),
    lambda s: s.SkipSum([None] * 3)([X, X]),
    lambda s: s.SkipSum([None])({"x": X}),
    lambda s: s.SkipSum([None] * 3)(X, gates=torch.ones(2)),
    lambda s: s.SkipSum([None] * 3)(X, gates=[1.0, 2.0]),
    lambda s: s.SkipSum([None, s.layer(2)])(X),
    lambda s: s.SkipConcat([None]),
    lambda s: s.SkipConcat([s.layer()], keep_input=1),
    lambda s: s.SkipConcat([s.layer()], axis=2)(X),
    lambda s: s.SkipConcat([s.layer()])([X, X]),
    lambda s: graph(s, "y"),
    lambda s: graph(s, order="best"),
    lambda s: s.run(graph(s), X, X),
    lambda s: s.run(graph(s), X, gates={"a->x": 1.0}),
    lambda s: s.run(graph(s), X, gates={"x->a": torch.ones(2)}),
    lambda s: s.StepBuffer(0),
    lambda s: s.StepBuffer(2).write(2, X),
    lambda s: s.StepBuffer(2).write(1, X).stack(),
    lambda s: s.Decoder(abs, s.layer()),
    lambda s: decoder(s, segment_steps=0),
    lambda s: decoder(s)(TOKENS[0], X),
    lambda s: decoder(s)(TOKENS, X, returns="loss"),
    lambda s: decoder(s)(TOKENS, X, targets=TOKENS + 3),
    lambda s: decoder(s)(TOKENS, X, targets=TOKENS, mask=TOKENS[:1]),
    lambda s: decoder(s)(TOKENS, X, teacher_forcing=2),
    lambda s: decoder(s)(TOKENS, X, teacher_forcing="half"),
    lambda s: decoder(s)(TOKENS, X, teacher_forcing=None),
    lambda s: decoder(s)(TOKENS, X, teacher_forcing=TOKENS.int()),
    lambda s: decoder(s).generate(TOKENS, X, max_steps=2),
    lambda s: decoder(s).generate(TOKENS[:, 0], X, max_steps=2, end_token=1.5),
    lambda s: decoder(s).generate(TOKENS[:, 0], X, max_steps=2, top_k=2),
]


def refusal(mistake, front_end):
    with pytest.raises((TypeError, ValueError, IndexError)) as caught:
        mistake(front_end)
    # Keras wraps an error in lines of its own, and colours it.
    text = re.sub(r"\x1b\[\d+m", "", str(caught.value))
    (line,) = (line for line in text.splitlines() if "Received: " in line)
    return caught.type, line.replace("`Layer`", "`Module`")


@pytest.mark.parametrize("mistake", MISTAKES, ids=map(str, range(len(MISTAKES))))
def test_the_same_mistake_gives_the_same_error(mistake):
    assert refusal(mistake, KERAS) == refusal(mistake, TORCH)


def test_a_graph_gives_back_its_nodes():
    for s in (TORCH, KERAS):
        edges = [s.Edge("x", s.layer(), gated=True), s.Edge("a")]
        nodes = {"a": s.Node(s.layer(), [s.Edge("x")]), "b": s.Node(None, edges, "concat")}
        assert s.SkipGraph(["x"], ["b"], nodes).nodes == nodes
