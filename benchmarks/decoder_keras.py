"""The Keras cases of `benchmarks.decoder`: a GRU with additive attention, on TensorFlow."""

import keras
import tensorflow as tf
from keras import layers, ops

from benchmarks.harness import Step
from slimskip.layers.keras.decoder import Decoder


class AttentionStep(keras.Layer):
    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.embedding = layers.Embedding(classes, width)
        self.query = layers.Dense(width, use_bias=False)
        self.score = layers.Dense(1, use_bias=False)
        self.cell = layers.GRUCell(width)

    def call(self, token, state, context):
        memory, keys = context
        attention = ops.softmax(self.score(ops.tanh(keys + self.query(state)[:, None]))[..., 0])
        read = ops.matmul(attention[:, None], memory)[:, 0]
        state, _ = self.cell(ops.concatenate([self.embedding(token), read], 1), [state])
        return state, state


def _gradient_function(
    method, xla, segment_steps=None, batch=32, steps=400, classes=8000, width=128, positions=100
):
    keras.utils.set_random_seed(0)
    step, head = AttentionStep(classes, width), layers.Dense(classes)
    tokens, targets = tf.unstack(tf.random.uniform((2, batch, steps), 0, classes, tf.int32))
    start = tf.zeros((batch, width))
    context = [tf.random.normal((batch, positions, width)) for _ in range(2)]
    head(step(tokens[:, 0], start, context)[0])

    def loop(tokens, targets, context):
        """The usual graph loop. It is faster with the head after it than inside it."""

        def body(at, state, outputs):
            features, state = step(tokens[:, at], state, context)
            return at + 1, state, outputs.write(at, features)

        carry = (0, start, tf.TensorArray(tf.float32, steps))
        _, _, outputs = tf.while_loop(
            lambda at, *_: at < steps, body, carry, maximum_iterations=steps
        )
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
            tf.transpose(targets), head(outputs.stack())
        )
        return tf.reduce_mean(losses)

    def decode(tokens, targets, context):
        return decoder(tokens, start, context, targets=targets, training=True)

    if method != "loop":
        decoder = Decoder(step, head, mode=method, segment_steps=segment_steps)
    weights = [weight.value for weight in step.trainable_weights + head.trainable_weights]

    @tf.function(jit_compile=xla)
    def gradients(tokens, targets, context):
        with tf.GradientTape() as tape:
            tape.watch(context)
            loss = (loop if method == "loop" else decode)(tokens, targets, context)
        return loss, [tf.convert_to_tensor(d) for d in tape.gradient(loss, weights + context)]

    return gradients, (tokens, targets, context)


def loss(method: str, xla: bool, **options: int) -> Step:
    """`method` is "loop", or a mode of the decoder."""
    gradients, arguments = _gradient_function(method, xla, **options)
    return lambda: gradients(*arguments)[0].numpy()
