import keras
import numpy as np
import pytest
from keras import layers, ops

from slimskip.layers.keras.decoder import Decoder
from tests.reference import decoder as reference
from tests.support.on_keras import precision

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
ENGINES = ("eager", "graph", "xla") if ON_TENSORFLOW else ("eager",)
only_tensorflow = pytest.mark.skipif(not ON_TENSORFLOW, reason="needs TensorFlow's graphs")

if ON_TENSORFLOW:
    import tensorflow as tf
else:
    import torch


@pytest.fixture(autouse=True)
def real_float64():
    with precision.unrounded():
        yield


def compiled(function, engine, **options):
    if engine == "eager":
        return function
    return tf.function(function, jit_compile=engine == "xla", **options)


def value_and_gradients(function, inputs, variables=(), factor=1.0):
    """`function(*inputs)`, and the gradients of its sum for the float inputs and the variables."""
    real = [x for x in inputs if "float" in keras.backend.standardize_dtype(x.dtype)]
    sources = real + [variable.value for variable in variables]
    if ON_TENSORFLOW:
        with tf.GradientTape() as tape:
            tape.watch(real)
            result = function(*inputs)
            total = tf.reduce_sum(result * factor)
        return result, [tf.convert_to_tensor(d) for d in tape.gradient(total, sources)]
    for tensor in real:
        tensor.requires_grad_()
    result = function(*inputs)
    return result, list(torch.autograd.grad((result * torch.as_tensor(factor)).sum(), sources))


class Step(keras.Layer):
    """The reference's step, with room for one more layer."""

    def __init__(self, inner=None):
        super().__init__(dtype="float64")
        shape = (reference.CLASSES, reference.WIDTH)
        self.embedding = layers.ReversibleEmbedding(*shape, dtype="float64")
        self.embedding.build()
        self.recurrence = self.add_weight((reference.WIDTH, reference.WIDTH))
        self.inner = inner

    def build(self, token_shape):
        if self.inner:
            self.inner.build((None, reference.WIDTH))

    def call(self, token, state, context):
        memory, hidden = context["memory"], state["hidden"][0]
        attention = ops.softmax(ops.matmul(memory, hidden[..., None])[..., 0])
        mixed = self.embedding(token) + ops.matmul(hidden, self.recurrence)
        mixed = self.inner(mixed) if self.inner else mixed
        hidden = ops.tanh(mixed + ops.matmul(attention[:, None], memory)[:, 0])
        return hidden, {"hidden": (hidden, None), "count": state["count"] + 1}, {"at": attention}


class Case:
    NAMES = ("state", "memory", "embedding", "recurrence", "head", "bias")

    def __init__(self, mode="lean", *, seed=0, batch=3, steps=7, inner=None, head=None, **options):
        self.arrays, self.tokens, self.targets = reference.problem(seed, batch, steps)
        step = Step(inner)
        step.build(None)
        step.embedding.embeddings.assign(self.arrays["embedding"])
        step.recurrence.assign(self.arrays["recurrence"])
        self.variables = [step.embedding.embeddings, step.recurrence]
        if head == "tied":
            head = step.embedding
        else:
            head = head or layers.Dense(reference.CLASSES, dtype="float64")
            head.build((None, reference.WIDTH))
            head.set_weights([self.arrays["head"].T, self.arrays["bias"]])
            self.variables += head.weights
        self.decoder = Decoder(step, head, mode=mode, seed=1, dtype="float64", **options)

    def inputs(self):
        arrays = (self.tokens, self.targets, self.arrays["state"], self.arrays["memory"])
        return [ops.convert_to_tensor(array, array.dtype.name) for array in arrays]

    def nests(self, state, memory):
        return {"hidden": (state, None), "count": ops.zeros((), "int32")}, {"memory": memory}

    def decode(self, tokens, targets, state, memory, **options):
        options = {"training": True, **options}
        return self.decoder(tokens, *self.nests(state, memory), targets=targets, **options)

    def plain_loss(self, tokens, targets, state, memory):
        (state, context), head, total = self.nests(state, memory), self.decoder.head, 0.0
        tied = {"reverse": True} if isinstance(head, layers.ReversibleEmbedding) else {}
        for step in range(self.tokens.shape[1]):
            features, state, _ = self.decoder.step(tokens[:, step], state, context, training=True)
            hits = (self.targets[:, step, None] == np.arange(reference.CLASSES)).astype("float64")
            log_probs = ops.log_softmax(head(features, **tied))
            total -= ops.sum(log_probs * ops.convert_to_tensor(hits, "float64"))
        return total / float((self.targets >= 0).sum())

    def run(self, function, engine, factor=1.0, any_shape=False):
        """The value and the gradients, in the order of `NAMES`."""
        inputs, options = self.inputs(), {}
        if any_shape and engine != "eager":
            shapes = [(None, None), (None, None), (None, 3), (None, None, 3)]
            options["input_signature"] = list(map(tf.TensorSpec, shapes, (x.dtype for x in inputs)))
        return compiled(
            lambda *inputs: value_and_gradients(function, inputs, self.variables, factor),
            engine,
            **options,
        )(*inputs)
