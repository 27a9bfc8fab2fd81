"""What a tape may be asked, and what code may do, while its ops are under a plan."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slimskip.backends.algorithms.planning import graph, planner, search
from slimskip.conversion import convert, report, verify
from slimskip.layers.keras import Recompute
from tests.support.on_keras.dense_tools import ENGINES, ON_TENSORFLOW, assert_all_close
from tests.support.on_keras.families import batch_for, from_the_same_start, trained, u_net

if not ON_TENSORFLOW:
    pytest.skip("needs the TensorFlow backend", allow_module_level=True)

import tensorflow as tf

from slimskip.backends.tensorflow import devices, values
from slimskip.backends.tensorflow.tensors import LIKELY_BATCH

X = np.random.default_rng(0).standard_normal((3, 4, 4))


class Program(keras.Layer):
    def __init__(self, function):
        super().__init__(dtype="float64")
        self.function, self.built = function, True
        self.kernel = self.add_weight((4, 4), keras.initializers.RandomNormal(0, 0.5, seed=0))

    def call(self, x):
        return self.function(x, tf.convert_to_tensor(self.kernel))


def deep(x, w):
    for _ in range(3):
        x = tf.sin(tf.tanh(x @ w) * x + 1) * 2
    return x


def gradients(layer, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x)
    return [y, *tape.gradient(y, [x, *layer.weights], unconnected_gradients="zero")]


def assert_like_plain(function, use, engine, *, recomputes=True, signature=None, tolerance=1e-12):
    results, layers = [], [Recompute(Program(function)), Program(function)]
    for layer in layers:

        def run(x, layer=layer):
            return [tf.convert_to_tensor(each) for each in use(layer, x)]

        if engine != "eager":
            run = tf.function(run, signature, autograph=False, jit_compile=engine == "xla")
        tf.random.set_seed(0)
        results.append([each.numpy() for _ in range(2) for each in run(tf.constant(X))])
    assert_all_close(*results, tolerance)
    assert not recomputes or report(layers[0]).plan.recomputed > 0
    return report(layers[0]).plan


@pytest.mark.parametrize("engine", ENGINES[:2])
def test_backward_repeats_no_more_than_was_planned(engine, monkeypatch):
    """A norm's mean has its backward pass before the ops that read it have theirs."""
    planned, repeated, leases, run = [], [], search._leases, values.Replay.run

    def note_plan(schedule, ops):
        planned.append(sum(event.repeats is not None for event in schedule.events))
        return leases(schedule, ops)

    def note_replay(replay, offer):
        results = (each() for call in replay.calls for each in call.results)
        repeated.extend(value.size for value in results if value and value.index >= 0)
        return run(replay, offer)

    monkeypatch.setattr(search, "_leases", note_plan)
    monkeypatch.setattr(values.Replay, "run", note_replay)
    model = convert(u_net())
    model.compile("sgd", "mse", run_eagerly=engine == "eager", jit_compile=False)
    batch = [np.ones((4, *shape[1:])) for shape in (model.input_shape, model.output_shape)]
    model.train_on_batch(*batch)
    if engine == "eager":  # its first step has no plan yet
        repeated.clear()
        model.train_on_batch(*batch)
    assert 10 < len(repeated) <= planned[-1]


def over_frames(x):
    first, last = (
        keras.layers.TimeDistributed(keras.layers.Conv2D(n, 3, padding="same")) for n in (4, 2)
    )
    return last(keras.layers.LayerNormalization()(first(x)))


def summed(make):
    """One gradient then reaches several kernels and biases."""
    return lambda x: sum(make(bias)(keras.ops.tanh(x[:, 0] * 2)) for bias in (True, False, True))


SHARING_A_GRADIENT = {
    "frames": over_frames,
    "convolutions": summed(lambda bias: keras.layers.Conv2D(2, 1, use_bias=bias)),
    "products": lambda x: summed(lambda bias: keras.layers.Dense(2, use_bias=bias))(x[:, :, 0, 0]),
    "channels first": summed(lambda _: keras.layers.Conv2D(2, 1, data_format="channels_first")),
}


@pytest.mark.filterwarnings("ignore:Recomputing saves less")
@pytest.mark.parametrize("kind", SHARING_A_GRADIENT)
def test_what_onednn_would_merge_makes_no_cycle(kind):
    """It merges a bias's gradient with a kernel's, and only in float32 and narrower types."""
    keras.utils.set_random_seed(0)
    x = keras.Input((3, 6, 6, 2))
    model = keras.Model(x, SHARING_A_GRADIENT[kind](keras.layers.Dense(2, "tanh")(x)))
    batch = batch_for(model)
    found, expected = from_the_same_start(
        model,
        lambda: trained(convert(model), batch, "graph"),
        lambda: trained(model, batch, "eager"),
    )
    assert_all_close(found, expected, 1e-4)


def with_own_gradient(a):
    @tf.custom_gradient
    def squash(a):
        y = tf.tanh(a)
        return y, lambda upstream: 3 * upstream * y * a

    return squash(a)


STEPS = [
    lambda a, b, w: a @ w,
    lambda a, b, w: a * b,
    lambda a, b, w: a - b,
    lambda a, b, w: tf.nn.relu(a) + a,
    lambda a, b, w: tf.nn.silu(a),
    lambda a, b, w: tf.nn.softmax(a),
    lambda a, b, w: tf.maximum(a, b * 0.5),
    lambda a, b, w: tf.where(a > 0, a, tf.sin(b)),
    lambda a, b, w: tf.concat([a, b], 1)[:, 1:-3],
    lambda a, b, w: tf.concat(tf.split(a, 2, 2)[::-1], 2),
    lambda a, b, w: tf.stack(tf.unstack(a, axis=1)[:2] * 2, 2),
    lambda a, b, w: tf.reshape(tf.transpose(a, [0, 2, 1]), tf.shape(a)),
    lambda a, b, w: tf.gather(a, [1, 1, 0, 3], axis=1),
    lambda a, b, w: tf.gather(w, tf.argmax(a, -1)),
    lambda a, b, w: a - tf.reduce_mean(b, (0, 1)) + tf.reduce_max(b, 1, keepdims=True),
    lambda a, b, w: tf.math.top_k(a, 4).values,
    lambda a, b, w: tf.einsum("bij,bkj->bik", a, b) / 4,
    lambda a, b, w: tf.stop_gradient(a) * b,
    lambda a, b, w: tf.cast(tf.cast(a, "float32"), "float64"),
    lambda a, b, w: a * tf.random.uniform(tf.shape(a), dtype="float64", seed=1),
    lambda a, b, w: with_own_gradient(a),
    lambda a, b, w: tf.cond(tf.reduce_sum(a) > 0, lambda: a * b, lambda: tf.sin(a)),
    lambda a, b, w: tf.function(lambda a: tf.sin(a) * a, autograph=False)(a),
    lambda a, b, w: tf.while_loop(lambda a: True, lambda a: [tf.sin(a)], [a], maximum_iterations=2)[
        0
    ],
]


@pytest.mark.parametrize("engine", ENGINES[:2])
@settings(max_examples=25)
@given(st.lists(st.tuples(*[st.integers(0, 1000)] * 3), min_size=4, max_size=14))
@pytest.mark.slow
def test_random_programs(engine, choices):
    def program(x, w):
        values = [tf.tanh(x @ w)]
        for step, a, b in choices:
            a, b = values[-1 - a % min(2, len(values))], values[b % len(values)]
            values.append(tf.ensure_shape(STEPS[step % len(STEPS)](a, b, w), x.shape))
        return tf.sin(values[-1]) + values[len(values) // 2]

    signature = [tf.TensorSpec((None, 4, 4), "float64")] if len(choices) % 2 else None
    assert_like_plain(program, gradients, engine, recomputes=False, signature=signature)


def penalty(layer, x):
    with tf.GradientTape() as outer:
        outer.watch(x)
        y, slope, _ = gradients(layer, x)
        loss = tf.reduce_sum(slope**2) + tf.reduce_sum(y)
    return outer.gradient(loss, [x, *layer.weights])


def twice(layer, x):
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = layer(layer(x))
        z = y * y
    return [tape.gradient(y, x), *tape.gradient(z, layer.weights), tape.gradient(z, x)]


def after_an_update(layer, x):
    with tf.GradientTape() as tape:
        y = layer(x)
    layer.weights[0].assign(layer.weights[0] * 0.5)
    return tape.gradient(y, layer.weights)


def jacobian(layer, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x)[:, 0]
    return [tape.batch_jacobian(y, x)]


def from_outside(layer, x):
    return gradients(Traced(layer), x)


class Traced:
    def __init__(self, layer):
        self.weights, self.function = layer.weights, tf.function(layer, autograph=False)

    def __call__(self, x):
        return self.function(x)


def in_a_loop(layer, x):
    class Looping(Traced):
        def __call__(self, x):
            return tf.while_loop(lambda x: True, lambda x: [layer(x)], [x], maximum_iterations=2)[0]

    return gradients(Looping(layer), x)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "use", [penalty, twice, after_an_update, jacobian, from_outside, in_a_loop]
)
def test_other_ways_to_differentiate(use, engine):
    assert_like_plain(deep, use, engine)


@pytest.mark.filterwarnings("ignore:Recomputing saves less")
@pytest.mark.parametrize("engine", ENGINES[:2])
def test_forward_mode_over_backward(engine):
    def hessian_times(layer, x):
        with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
            y, slope, _ = gradients(layer, x)
        return accumulator.jvp([y, slope])

    assert_like_plain(deep, hessian_times, engine, recomputes=False)


@pytest.mark.parametrize("engine", ENGINES[:2])
def test_a_tape_inside_the_layer(engine):
    def force(x, w):
        with tf.GradientTape() as tape:
            tape.watch(x)
            energy = deep(x, w)
        return deep(tape.gradient(energy, x), w)

    assert_like_plain(force, gradients, engine)


@pytest.mark.parametrize("engine", ENGINES[:2])
def test_a_tensor_that_the_layer_hands_out_has_its_gradient(engine):
    seen = []

    def showing(x, w):
        seen.append(deep(x, w))
        return deep(seen[-1], w)

    def of_inner(layer, x):
        with tf.GradientTape() as tape:
            y = layer(x)
        return [tape.gradient(y, seen[-1])]

    assert_like_plain(showing, of_inner, engine)


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [
        ((2, 2), (2, 2), "VALID"),
        ((3, 2), (3, 2), "VALID"),
        ((3, 3), (2, 1), "SAME"),
        ((2, 1, 2), (2, 1, 2), "VALID"),
    ],
)
def test_a_max_pool_breaks_ties_as_xla_does(window, strides, padding):
    def pooled(x, w):
        steps = deep(x, w)
        steps += tf.stop_gradient(tf.round(steps) - steps)
        shape = (3, 4, 4, 1) if len(window) == 2 else (3, 4, 2, 2, 1)
        values = tf.cast(tf.reshape(tf.round(tf.sin(x)) * steps, shape), "float32")
        return tf.nn.max_pool(values, window, strides, padding)

    assert_like_plain(pooled, gradients, "xla")


COPIED = "it is copied between two devices"


@pytest.fixture
def graphs(monkeypatch):
    """What the planner is given."""
    seen, make_plan = [], planner.make_plan

    def note(graph, *rest, **options):
        seen.append(graph)
        return make_plan(graph, *rest, **options)

    monkeypatch.setattr(planner, "make_plan", note)
    return seen


@pytest.fixture
def as_on_gpu(monkeypatch):
    monkeypatch.setattr(devices, "is_gpu", lambda device: True)


@pytest.mark.parametrize("engine", ENGINES[:2])
def test_the_ops_of_one_device_share_it_however_they_name_it(engine, graphs):
    def spelled(x, w):
        x = x * tf.cast(tf.tile(tf.range(4)[None], [4, 1]) + 1, x.dtype) / 4
        for name in ("cpu", "/job:localhost/replica:0/task:0/device:CPU:0", "GPU:7"):
            with tf.device(name):
                x = tf.gather(deep(x, w), tf.argsort(w)[0], axis=1)
        return deep(x, w)

    assert COPIED not in dict(assert_like_plain(spelled, gradients, engine).kept)
    assert {op.device for op in graphs[0].ops} == {"CPU:0"}


@pytest.mark.parametrize("copy", [tf.identity, lambda x: x], ids=["explicit", "implicit"])
def test_no_replay_crosses_devices_and_each_has_its_own_prices(copy, graphs, monkeypatch):
    """The graph is traced as if there were a GPU, and TensorFlow then runs it all on the CPU."""
    present = [tf.config.LogicalDevice(f"/device:{kind}:0", kind) for kind in ("CPU", "GPU")]
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda *_: present)
    monkeypatch.setattr(devices, "default_device", lambda: "GPU:0")

    def split(x, w):
        with tf.device("CPU:0"):
            x = deep(x, w)
        with tf.device("GPU:0"):
            x = copy(x)
        return deep(x, w)

    assert dict(assert_like_plain(split, gradients, "graph").kept)[COPIED] == X.nbytes
    ops = graphs[0].ops
    maker = {value: op for op in ops for value in op.makes}
    pairs = [(maker[value], op) for op in ops for value in op.reads if value in maker]
    crossing = [(a, b) for a, b in pairs if a.device != b.device]
    assert crossing and not any(a.replayable and b.replayable for a, b in crossing)
    # The cheapest ops move two tensors.
    least = {x: min(op.cost for op in ops if op.device == x) for x in ("CPU:0", "GPU:0")}
    assert least["CPU:0"] == graph.prices(on_cpu=True).of(2 * X.nbytes)
    assert least["GPU:0"] == graph.prices(on_cpu=False).of(2 * X.nbytes)


CHOICES = {
    "mask": lambda sums, w: tf.where(sums > 0, sums, 3 * sums) * tf.cast(sums > 0, w.dtype),
    "index": lambda sums, w: tf.gather(w, tf.argmax(sums, -1)) * sums,
    "step": lambda sums, w: tf.floor(sums) * tf.sin(sums),
    "maximum": lambda sums, w: tf.reduce_max(sums, 1, keepdims=True) * w,
}


@pytest.mark.parametrize("engine", ENGINES[:2])
@pytest.mark.parametrize("name", CHOICES)
def test_a_sum_that_a_gpu_rounds_anew_changes_no_choice(name, engine, as_on_gpu, monkeypatch):
    """The sums are all zero or tied, and each replay of them comes out a little lower."""
    make = values.RecordedOp.__init__

    def unrepeatable(call, run, inputs, *rest):
        def again(tensors):
            return [run(tensors)[0] - 1e-14 * np.arange(X.size, 0, -1).reshape(X.shape)]

        kind = getattr(run.args[0], "type", run.args[0])
        make(call, again if kind == "Cumsum" else run, inputs, *rest)

    def choosing(x, w):
        x = deep(x, w)
        sums = tf.cumsum(x - tf.stop_gradient(x), 1) + (1e-15 if name == "mask" else 0)
        return deep(CHOICES[name](sums, w) + x, w)

    monkeypatch.setattr(values.RecordedOp, "__init__", unrepeatable)
    monkeypatch.setattr(search, "_leases", lambda *_: {})  # so backward replays all it can
    assert_like_plain(choosing, gradients, engine, recomputes=False, tolerance=1e-9)


@pytest.mark.filterwarnings("ignore:Recomputing saves less")
@pytest.mark.parametrize("time_major", [True, False])
@pytest.mark.parametrize(("mode", "gates", "reserve"), [("lstm", 4, 5), ("gru", 3, 6)])
def test_cudnn_s_reserve_and_workspace_are_counted(mode, gates, reserve, time_major, graphs):
    """It is only traced, with a batch of unknown size as in `fit`."""
    steps, width = 50, 24

    def recurrent(x, w):
        x = tf.tanh(x @ w)
        state = tf.zeros([tf.shape(x)[0], 1, width], x.dtype)
        lengths = tf.fill(tf.shape(x)[:1], steps)
        x, state = (tf.transpose(a, [1, 0, 2]) if time_major else a for a in (x, state))
        given = {"input_h": state, "input_c": state, "params": tf.reshape(w, [-1])}
        return tf.raw_ops.CudnnRNNV3(
            input=x, sequence_lengths=lengths, rnn_mode=mode, time_major=time_major, **given
        ).output

    layer = Recompute(Program(recurrent))
    step = tf.function(lambda x: gradients(layer, x), autograph=False)
    step.get_concrete_function(tf.TensorSpec((None, steps, 4), "float64"))
    states = LIKELY_BATCH * steps * width * 8
    (op,) = (op for op in graphs[0].ops if op.scratch == op.backward_scratch == gates * states)
    assert {graphs[0].sizes[x] for x in op.makes if x in op.saves} >= {states, reserve * states}
    assert report(layer).plan.peak_bytes > (1 + reserve + gates) * states


@pytest.mark.parametrize(
    ("is_on", "generation", "passes"), [(True, 8, True), (False, 8, False), (True, 7, False)]
)
def test_verify_allows_for_tf32_only_where_it_is_in_force(is_on, generation, passes, monkeypatch):
    def model(rounds):
        def rounded(y):
            return y + rounds * tf.stop_gradient(tf.cast(tf.cast(y, "float16"), y.dtype) - y)

        start = keras.initializers.RandomNormal(seed=0)
        first = keras.layers.Dense(16, rounded, kernel_initializer=start, dtype="float32")
        return keras.Sequential([keras.Input((4, 4), dtype="float32"), first])

    settings, models = tf.config.experimental, (model(0), model(1))
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda *_: ["a card"])
    monkeypatch.setattr(
        settings, "get_device_details", lambda _: {"compute_capability": (generation, 0)}
    )
    monkeypatch.setattr(settings, "tensor_float_32_execution_enabled", lambda: is_on)
    assert bool(verify(*models, X.astype("float32"), rounds=1)) == passes
