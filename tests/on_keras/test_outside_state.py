"""Seeded random layers with state outside them, for three steps, against loops written by hand."""

import functools
import random

import keras
import numpy as np
import pytest
from keras import layers

from slimskip.layers.keras import Decoder, Edge, Node, SkipConcat, SkipGraph, SkipSum
from tests.support.comparing import assert_same
from tests.support.on_keras.skip_tools import ON_TORCH, float64  # noqa: F401

if ON_TORCH:
    pytest.skip("needs the TensorFlow backend", allow_module_level=True)

import tensorflow as tf

pytestmark = pytest.mark.usefixtures("float64")
ROWS, STEPS, WIDTH = 3, 5, 4


class World:
    """All that the layers reach besides their inputs. No layer tracks any of it."""

    def __init__(self, seed):
        self.numpy, self.python = np.random.default_rng(seed), random.Random(seed)
        self.generator = tf.random.Generator.from_seed(seed, "philox")
        self.array = np.ones((WIDTH, WIDTH)) / 3
        self.variable = tf.Variable(np.eye(WIDTH) + 0.1)
        self.counter = tf.Variable(0.0, dtype="float64", trainable=False)
        self.calls, self.scale, self.taps, self.tensor = 0, 1.0, [], None

    def change(self, weights):
        self.scale += 0.25
        self.array *= 0.9
        self.numpy.random(), self.python.random()
        self.counter.assign_add(0.5)
        for variable in (self.variable, *weights):
            variable.assign_sub(variable * 0.125)


def counts(world, x):
    world.calls += 1
    return x * (1 + world.calls % 3)


def taps(world, x):
    y = tf.sin(x)
    if tf.executing_eagerly() or y.graph is world.tensor.graph:  # none can leave a graph's loop
        world.taps.append(y)
    return y * x


def counts_in_a_variable(world, x):
    world.counter.assign_add(1.0)
    return x * tf.cos(world.counter)


def has_its_own_gradient(world, x):
    @tf.custom_gradient
    def squash(x):
        y = tf.tanh(x)
        return y, lambda upstream: upstream * y * x * world.scale

    return squash(x)


def loops_over_a_variable(world, x):
    def body(at, x):
        return at + 1, tf.tanh(x @ world.variable)

    return tf.while_loop(lambda at, _: at < 2, body, (0, x), maximum_iterations=2)[1]


def differentiates(world, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        energy = tf.sin(x @ world.variable)
    return tape.gradient(energy, x)


HABITS = [
    lambda world, x: x * world.numpy.uniform(0.5, 1.5),
    lambda world, x: x * world.python.uniform(0.5, 1.5),
    lambda world, x: x * world.generator.uniform(tf.shape(x), dtype=x.dtype),
    lambda world, x: x * world.scale,
    lambda world, x: x @ world.array,
    lambda world, x: x @ world.variable,
    lambda world, x: x * tf.gather(world.variable, 1),
    lambda world, x: x * world.tensor,
    lambda world, x: tf.nn.silu(x * 2),
    lambda world, x: tf.cond(x[0, 0] > 0, lambda: x @ world.variable, lambda: tf.sin(x)),
    counts,
    taps,
    counts_in_a_variable,
    has_its_own_gradient,
    loops_over_a_variable,
    differentiates,
]


class Block(keras.Layer):
    def __init__(self, world, habits, seed):
        super().__init__()
        self.habits = lambda x: functools.reduce(lambda x, habit: habit(world, x), habits, x)
        start = keras.initializers.RandomNormal(0, 0.5, seed=seed)
        self.dense = layers.Dense(WIDTH, "tanh", kernel_initializer=start)
        self.dropout, self.norm = layers.Dropout(0.2, seed=seed), layers.BatchNormalization()

    def build(self, shape):
        self.dense.build(shape), self.norm.build((None, WIDTH))

    def compute_output_shape(self, shape):
        return shape[0], WIDTH

    def call(self, x):
        x = self.habits(self.dense(x))
        return tf.sin(self.norm(self.dropout(x, training=True), training=True))


class Step(keras.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def build(self, shape):
        self.inner.build(shape)

    def call(self, frame, state, context):
        state = self.inner(frame + state) * context
        return state, state


def skip_sum(a, b, c):
    layer = SkipSum([a, None, SkipSum([b, c], gate=None)], gate=None)
    return layer, lambda x: layer(x[:, 0]), lambda x: a(y := x[:, 0]) + y + (b(y) + c(y))


def skip_concat(a, b, c):
    def by_hand(x):
        x = x[:, 0]
        for block in (a, b, c):
            x = tf.concat([x, block(x)], 1)
        return x

    layer = SkipConcat([a, b, c])
    return layer, lambda x: layer(x[:, 0]), by_hand


def skip_graph(a, b, c):
    def by_hand(x):
        first = a(x[:, 0])
        return c(x[:, 0] + b(first))

    nodes = {"p": Node(a, [Edge("x")]), "q": Node(c, [Edge("x"), Edge("p", b)])}
    layer = SkipGraph(["x"], ["q"], nodes, order="declared")
    return layer, lambda x: layer(x[:, 0]), by_hand


def decoder(a, b, _):
    def by_hand(x):
        def body(at, state, outputs):
            state, _ = step(x[:, at], state, x[:, 1])
            return at + 1, state, outputs.write(at, state)

        loop = body(0, x[:, 0], tf.TensorArray(x.dtype, STEPS))
        outputs = tf.while_loop(lambda at, *_: at < STEPS, body, loop, maximum_iterations=STEPS)[2]
        return tf.transpose(outputs.stack(), [1, 0, 2])

    step = Step(SkipSum([a, b], gate=None))
    step.build((None, WIDTH))
    layer = Decoder(step, layers.Identity(), segment_steps=2, seed=0)
    layer.head.build((None, WIDTH))
    return layer, lambda x: layer(x, x[:, 0], x[:, 1]), by_hand


def three_steps(make, habits, seed, engine, is_lean):
    world = World(seed)
    layer, lean, by_hand = make(*(Block(world, each, seed + at) for at, each in enumerate(habits)))
    layer.build((None, WIDTH))
    weights = [weight.value for weight in layer.trainable_weights]

    def step(x):
        world.change(weights)
        world.taps.clear()
        with tf.GradientTape() as tape:
            tape.watch(x)
            world.tensor = tf.cos(x[0, 2])
            y = (lean if is_lean else by_hand)(x)
            loss = tf.reduce_sum(tf.sin(y)) + sum(tf.reduce_sum(tap**2) for tap in world.taps)
        world.change(weights)
        sources = [x, world.variable, *weights, *world.taps]
        found = tape.gradient(loss, sources, unconnected_gradients="zero")
        world.change(weights)
        return [y, *map(tf.convert_to_tensor, found)]

    if engine != "eager":
        step = tf.function(step, autograph=False, jit_compile=engine == "xla")
    batches = np.random.default_rng(seed).normal(size=(3, ROWS, STEPS, WIDTH))
    seen = [each.numpy() for x in batches for each in step(tf.constant(x))]
    left = [world.counter, world.generator.state, *layer.variables]
    draws = [world.calls, world.numpy.random(), world.python.random()]
    return [*seen, *(each.numpy() for each in left), np.array(draws)]


@pytest.mark.parametrize("make", [skip_sum, skip_concat, skip_graph, decoder])
@pytest.mark.parametrize(("engine", "seed"), [("eager", 0), ("eager", 1), ("graph", 3), ("xla", 4)])
def test_outside_state_gives_the_numbers_of_plain_code(make, engine, seed):
    """The habits are dealt out to the blocks in a random order, so each run has all of them."""
    habits = random.Random(seed).sample(HABITS, len(HABITS))
    habits = [habits[:8], habits[8:], habits[4:10]]
    expected = three_steps(make, habits, seed, engine, is_lean=False)
    assert_same(three_steps(make, habits, seed, engine, is_lean=True), expected, 1e-8)
