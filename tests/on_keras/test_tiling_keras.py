"""Tiling of Keras models, on whichever backend is set."""

import random

import keras
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from keras import layers, ops

from slimskip.layers.keras import DenseBlock, Transition
from slimskip.layers.keras.skip_concat import SkipConcat
from slimskip.layers.keras.skip_graph import Edge, Node, SkipGraph
from slimskip.layers.keras.skip_sum import SkipSum
from slimskip.profiling import profile
from slimskip.tiling import tiled
from tests.support.comparing import assert_same
from tests.support.on_keras import precision

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
DEVICE = "CPU:0" if ON_TENSORFLOW else "cpu"
CHANNELS = 4


@pytest.fixture(autouse=True)
def float64():
    with precision.float64_by_default():
        yield


def image(*shape, dtype="float64"):
    return np.random.default_rng(0).normal(size=shape).astype(dtype)


def functional(build, *shape, **options):
    x = keras.Input(shape or (None, None, CHANNELS), **options)
    return keras.Model(x, build(x), name="net")


def assert_tiles_match(model, x, tile_size, tolerance=1e-10, **options):
    """Returns the number of tiles."""
    parts = []

    def count(part):
        parts.append(part.shape)
        return part

    result = tiled(model, x, tile_size=tile_size, per_tile=count, **options)
    expected = ops.convert_to_numpy(model(x))
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance)
    return len(parts)


def crop_like(pair):
    return pair[0][tuple(map(slice, pair[1].shape))]


def random_layers(rng, x, is_global, depth=0, same_size=False):
    rank = x.ndim - 2

    def make(name, *args, **kwargs):
        return getattr(layers, name.format(f"{rank}D"))(*args, **kwargs)

    def each(*options):
        return tuple(rng.choice(options) for _ in range(rank))

    def sides():
        pairs = tuple((rng.randint(0, 2), rng.randint(0, 2)) for _ in range(rank))
        return pairs[0] if rank == 1 else pairs

    def inner(y):
        return random_layers(rng, y, is_global, depth + 1, same_size=True)

    def u_net():
        y = inner(make("Conv{}", CHANNELS, 3, 2, "same")(x))
        up = rng.choice([make("UpSampling{}", 2), make("Conv{}Transpose", CHANNELS, 2, 2)])
        y = layers.Lambda(crop_like, x.shape[1:])([up(y), x])
        return make("Conv{}", CHANNELS, 1)(layers.Concatenate()([x, y]))

    padding = rng.choice(["same", "valid"])
    norm = layers.BatchNormalization(moving_mean_initializer="random_normal")
    kinds = [
        lambda: make("Conv{}", CHANNELS, each(1, 2, 3, 4), 1, "same", dilation_rate=each(1, 2))(x),
        lambda: layers.Activation(rng.choice(["relu", "gelu", "silu", "softmax"]))(norm(x)),
        lambda: layers.Dense(CHANNELS)(layers.Dropout(0.5)(layers.LayerNormalization()(x))),
    ]
    if rank < 3:
        kinds.append(lambda: make("SeparableConv{}", CHANNELS, 3, padding="same")(x))
    if is_global:
        whole = make(rng.choice(["GlobalAveragePooling{}", "GlobalMaxPooling{}"]), keepdims=True)
        kinds += [
            lambda: layers.GroupNormalization(rng.choice([-1, 1, 2]))(x),
            lambda: x * make("Conv{}", CHANNELS, 1, activation="sigmoid")(whole(x)),
        ] * 2
    if depth < 2:
        kinds += [lambda: layers.Add()([inner(x), inner(x)]), u_net]
    if not same_size:
        kinds += [
            lambda: make("Conv{}", CHANNELS, each(1, 2, 3, 5), each(1, 2, 3), padding)(x),
            lambda: make("Conv{}Transpose", CHANNELS, each(2, 3, 4), each(1, 2), padding)(x),
            lambda: make("UpSampling{}", rng.choice([2, 3]))(x),
            lambda: make("Cropping{}", sides())(make("ZeroPadding{}", sides())(x)),
        ]
        if rank < 3:  # TensorFlow has no 3-D pools in float64
            pool = rng.choice(["MaxPooling{}", "AveragePooling{}"])
            kinds.append(lambda: make(pool, each(2, 3), each(1, 2), padding)(x))
        if rank == 1:
            kinds.append(lambda: layers.Conv1D(CHANNELS, 3, padding="causal", dilation_rate=2)(x))
    return rng.choice(kinds)()


def random_case(seed, is_global=False):
    rng = random.Random(seed)
    keras.utils.set_random_seed(seed)
    while True:
        rank = rng.choice([1, 2, 2, 3])
        sizes = [rng.randint(5, [150, 47, 15][rank - 1]) for _ in range(rank)]
        x = y = keras.Input((*sizes, CHANNELS))
        try:
            for _ in range(rng.randint(1, 5 - rank)):
                y = random_layers(rng, y, is_global)
        except ValueError:  # the image is too small for this network
            continue
        if min(y.shape[1:]) > 0 and np.prod(y.shape[1:]) < 100_000:
            tile_size = [rng.randint(max(1, n // 4), n // 2 + 1) for n in sizes]
            return keras.Model(x, y), image(2, *sizes, CHANNELS), tile_size


@settings(max_examples=25, phases=[Phase.generate])  # a smaller seed is no simpler
@given(st.integers(0, 2**31))
def test_random_networks(seed):
    assert_tiles_match(*random_case(seed))


@settings(max_examples=20, phases=[Phase.generate])
@given(st.integers(0, 2**31))
def test_random_networks_with_norms_and_global_pools(seed):
    assert_tiles_match(*random_case(seed, is_global=True), tolerance=1e-9)


def test_batch_norm_in_training_mode_moves_its_statistics_once():
    model = functional(lambda x: layers.BatchNormalization()(layers.Conv2D(3, 3)(x)))
    x, before = image(2, 21, 23, CHANNELS), model.get_weights()
    expected, after = ops.convert_to_numpy(model(x, training=True)), model.get_weights()
    model.set_weights(before)
    found = tiled(lambda x: model(x, training=True), x, tile_size=8, axes=(1, 2), device=DEVICE)
    assert_same([found, model.get_weights()], [expected, after])


def test_several_inputs_and_a_dense_layer_on_the_pooled_image():
    first, second, label = (keras.Input(x) for x in [(None, None, 2), (None, None, 1), (3,)])
    y = layers.Conv2D(4, 3, padding="same")(layers.Concatenate()([first, second]))
    gate = layers.Dense(4)(layers.Concatenate()([layers.GlobalAveragePooling2D()(y), label]))
    model = keras.Model([first, second, label], y * layers.Reshape((1, 1, 4))(gate))
    x = [image(2, 21, 23, 2), image(2, 21, 23, 1), image(2, 3)]
    assert_same(tiled(model, x, tile_size=8), ops.convert_to_numpy(model(x)))


def test_cuts_that_do_not_fit_go_to_files(tmp_path):
    stack = []
    for _ in range(2):
        stack += [layers.Conv2D(16, 3, padding="same"), layers.GroupNormalization(4)]
    model, x = keras.Sequential([*stack, layers.Conv2D(1, 1)]), image(1, 501, 503, 1)
    budget, results = 16 * 2**20, []  # a cut takes 31 MiB
    step = profile(lambda: results.append(tiled(model, x, max_bytes=budget, scratch=tmp_path)))
    assert step.peak_bytes <= budget and not list(tmp_path.iterdir())
    assert_same(results[0], ops.convert_to_numpy(model(x)))


def test_resnet_trunk():
    whole = keras.applications.ResNet50(include_top=False, weights=None)
    trunk = keras.Model(whole.input, whole.get_layer("conv3_block2_out").output)
    assert assert_tiles_match(trunk, image(1, 211, 33, 3), 64) > 2


def shuffle_by_hand(x):
    n, h, w, _ = ops.shape(x)
    blocks = ops.transpose(ops.reshape(x, (n, h, w, 2, 2, 1)), (0, 1, 3, 2, 4, 5))
    return ops.reshape(blocks, (n, 2 * h, 2 * w, 1))


def lambda_layer(function):
    return layers.Lambda(function, output_shape=(None, None, None))


class Residual(keras.Model):
    def __init__(self):
        super().__init__()
        self.first = layers.Conv2D(CHANNELS, 3, padding="same", dilation_rate=3)
        self.second = layers.DepthwiseConv2D(5, padding="same")

    def call(self, x):
        return x + 0.2 * self.second(ops.leaky_relu(self.first(x)))


MODELS = {
    "bilinear": lambda: layers.UpSampling2D(2, interpolation="bilinear"),
    "bicubic": lambda: layers.UpSampling2D(2, interpolation="bicubic"),
    "shuffle_by_hand": lambda: lambda_layer(shuffle_by_hand),
    "depth_to_space": lambda: lambda_layer(lambda x: ops.depth_to_space(x, 2)),
    "reflected": lambda: lambda_layer(
        lambda x: ops.pad(x, [(0, 0), (3, 0), (1, 2), (0, 0)], "reflect")
    ),
    "strided_slice": lambda: lambda_layer(lambda x: x[..., 1::2, 2:-1, :3]),
    "zero_channels": lambda: lambda_layer(lambda x: ops.concatenate([x, ops.zeros(x.shape)], -1)),
    "subclassed": Residual,
    "weights_by_position": lambda: layers.PReLU("random_normal"),
    "fixed_resize": lambda: layers.Resizing(82, 94),
    "divides_by_size": lambda: lambda_layer(lambda x: x / ops.cast(ops.shape(x)[1], x.dtype)),
    "unbuilt_sequential": lambda: keras.Sequential(
        [layers.Rescaling(0.5), layers.Conv2D(4, 3), layers.PReLU(shared_axes=[1, 2])]
    ),
    "nested_and_fixed_in_size": lambda: functional(
        functional(layers.Conv2D(2, 3), 41, 47, CHANNELS), 41, 47, CHANNELS
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_model(name):
    assert assert_tiles_match(MODELS[name](), image(1, 41, 47, CHANNELS), 12) > 3


def test_grouped_convolution_and_pools_in_three_dimensions():
    stack = [
        layers.Conv3D(4, 3, padding="same", groups=2, dtype="float32"),
        layers.MaxPooling3D(2, padding="same", dtype="float32"),
        layers.AveragePooling3D(3, 1, "same", dtype="float32"),
    ]
    x = image(1, 23, 9, 21, CHANNELS, dtype="float32")
    assert assert_tiles_match(keras.Sequential(stack), x, 6, tolerance=1e-5) > 3


def test_channels_first():
    model = functional(layers.Conv2D(2, 3, 2, "same", data_format="channels_first"), 3, None, None)
    assert assert_tiles_match(model, image(1, 3, 21, 22), 8) == 9


def test_a_model_of_fixed_size_keeps_its_check():
    model = functional(layers.Conv2D(2, 3), 20, 20, CHANNELS)
    tiled(model, image(1, 20, 20, CHANNELS), tile_size=8)
    with pytest.raises(ValueError, match="incompatible"):
        model(image(1, 9, 9, CHANNELS))


def test_a_tensor_gives_tensors_in_the_model_s_structure():
    model = functional(lambda x: {"z": layers.Conv2D(2, 3)(x), "a": layers.MaxPooling2D()(x)})
    x = ops.convert_to_tensor(image(1, 21, 22, CHANNELS))
    result, expected = tiled(model, x, tile_size=8), model(x)
    assert result.keys() == expected.keys()
    for key, tensor in result.items():
        assert ops.is_tensor(tensor)
        np.testing.assert_allclose(*map(ops.convert_to_numpy, (tensor, expected[key])), atol=1e-12)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_half_precision(policy):
    model = functional(layers.Conv2D(2, 3, dtype=policy), dtype="float32")
    x = ops.convert_to_tensor(image(1, 21, 22, CHANNELS, dtype="float32"))
    result, expected = tiled(model, x, tile_size=8), model(x)
    assert result.dtype == expected.dtype
    assert ops.all(ops.abs(result - expected) < 0.05)


def test_memory_maps_with_argmax(tmp_path):
    model = functional(layers.Conv2D(5, 3, padding="same"))
    np.save(tmp_path / "x.npy", image(1, 30, 31, CHANNELS))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    tiled(model, x, tile_size=8, per_tile=lambda y: ops.argmax(y, -1), out=tmp_path / "y.npy")
    expected = ops.convert_to_numpy(model(np.array(x))).argmax(-1)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected)


INEXACT = {
    "training_dropout": lambda x: layers.Dropout(0.5, name="culprit")(x, training=True),
    "attention": lambda x: layers.MultiHeadAttention(1, 2, name="culprit")(x, x),
    "flatten": lambda x: layers.Dense(2)(layers.Flatten(name="culprit")(x)),
    "roll": lambda x: layers.Lambda(lambda y: ops.roll(y, 1, 1), name="culprit")(x),
}


@pytest.mark.parametrize("name", INEXACT)
def test_refusal_names_the_layer(name):
    model = functional(lambda x: INEXACT[name](layers.Conv2D(4, 3, padding="same")(x)), 24, 24, 4)
    before = model.get_weights()
    with pytest.raises(ValueError, match=r"halo=.*layer 'net/culprit"):
        tiled(model, image(1, 24, 24, CHANNELS), tile_size=8)
    for old, new in zip(before, model.get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)


def test_explicit_halo_runs_anyway_and_warns():
    def build(x):
        x = layers.GroupNormalization(1, name="culprit")(layers.Conv2D(4, 3, 2, "same")(x))
        return layers.UpSampling2D()(x)

    model, x = functional(build), image(1, 121, 123, CHANNELS)
    with pytest.warns(UserWarning, match="unverified.*culprit"):
        result = tiled(model, x, tile_size=48, halo=4)
    assert 0 < np.abs(result - ops.convert_to_numpy(model(x))).max() < 0.3


def test_max_bytes_is_kept_or_refused_with_the_least():
    stack = [layers.Conv2D(16, 3, padding="same", dtype="float32") for _ in range(2)]
    model, x = keras.Sequential(stack), image(1, 300, 301, 3, dtype="float32")
    out = np.empty((1, 300, 301, 16), "float32")
    budget = 6 * 2**20
    assert profile(lambda: model(x)).peak_bytes > 1.5 * budget
    peak = profile(lambda: tiled(model, x, max_bytes=budget, out=out)).peak_bytes
    assert budget / 10 < peak <= budget
    np.testing.assert_allclose(out, ops.convert_to_numpy(model(x)), atol=1e-5)
    with pytest.raises(ValueError, match=r"at least \d+"):
        tiled(model, x, max_bytes=1000)


@pytest.mark.skipif(not ON_TENSORFLOW, reason="needs TensorFlow")
def test_a_function_of_raw_tensorflow_ops():
    import tensorflow as tf

    kernel = tf.constant(image(3, 3, CHANNELS, 8))

    @tf.function
    def model(x):
        y = tf.nn.depth_to_space(tf.nn.conv2d(x, kernel, 1, [[0, 0], [2, 0], [1, 1], [0, 0]]), 2)
        return tf.image.resize(y, tf.shape(y)[1:3] * 2, "nearest")

    x = tf.constant(image(1, 21, 22, CHANNELS))
    np.testing.assert_allclose(tiled(model, x, tile_size=8), model(x), atol=1e-12)


@pytest.mark.skipif(not ON_TENSORFLOW, reason="needs TensorFlow")
def test_a_function_of_any_size_that_is_called_twice():
    import tensorflow as tf

    kernel = tf.Variable(image(3, 3, CHANNELS, CHANNELS))
    signature = [tf.TensorSpec((None, None, None, CHANNELS), "float64")]
    convolve = tf.function(lambda x: tf.nn.conv2d(x, kernel, 1, "SAME"), input_signature=signature)

    def model(x):
        return convolve(tf.nn.avg_pool2d(x, 7, 1, "SAME")) + convolve(x)

    x = tf.constant(image(1, 31, 32, CHANNELS))
    np.testing.assert_allclose(tiled(model, x, tile_size=8), model(x), atol=1e-12)


@pytest.mark.skipif(not ON_TENSORFLOW, reason="needs TensorFlow")
@pytest.mark.parametrize("culprit", ["Where", "TruncatedNormal"])
def test_a_count_of_pixels_and_a_draw_for_each_channel_are_refused(culprit):
    import tensorflow as tf

    def model(x):
        if culprit == "Where":
            return x / tf.cast(tf.shape(tf.where(x > 0))[0], x.dtype)
        return x * tf.random.truncated_normal([CHANNELS], dtype=x.dtype)

    with pytest.raises(ValueError, match=f"`{culprit}`"):
        tiled(model, tf.constant(image(1, 21, 22, CHANNELS)), tile_size=8)


def own_layers():
    def conv(size=3):
        return layers.Conv2D(CHANNELS, size, padding="same")

    nodes = {
        "a": Node(conv(), [Edge("x")]),
        "b": Node(conv(5), [Edge("x", conv(1), gated=True), Edge("a", gated=True)]),
        "out": Node(conv(), [Edge("a"), Edge("b")], merge="concat"),
    }
    return {
        "dense": lambda x: Transition(3)(DenseBlock(2, 2, dropout=0.5)(x)),
        "concat": lambda x: SkipConcat([conv(), conv(5)])(x),
        "sum": lambda x: SkipSum([conv(), None])([x, x]),
        "graph": lambda x: SkipGraph(inputs=["x"], outputs=["out"], nodes=nodes)(x),
    }


@pytest.mark.parametrize("name", ["dense", "concat", "sum", "graph"])
def test_this_library_s_layers(name):
    model = functional(own_layers()[name])
    assert assert_tiles_match(model, image(1, 29, 31, CHANNELS), 8) > 3
    assert model.layers[-1].mode == "lean"


def test_pad_equals_padding_the_image_and_cropping_the_result():
    image = keras.Input((None, None, 2))
    low = layers.Conv2D(2, 3, padding="same")(layers.AveragePooling2D(4)(image))
    model = keras.Model(image, image + layers.UpSampling2D(4)(low))
    x = np.random.default_rng(0).random((1, 45, 50, 2)).astype(image.dtype)
    with pytest.raises(ValueError, match="pad=4"):
        tiled(model, x, tile_size=8)
    expected = model.predict_on_batch(np.pad(x, [(0, 0), (0, 3), (0, 2), (0, 0)], "reflect"))
    np.testing.assert_allclose(
        tiled(model, x, tile_size=8, pad=4), expected[:, :45, :50], atol=1e-5
    )


def test_a_function_of_an_array_finds_its_framework_when_both_are_imported():
    pytest.importorskip("tensorflow")
    torch = pytest.importorskip("torch")
    x = np.random.default_rng(0).random((1, 3, 20, 20), "float32")
    in_torch = torch.nn.Conv2d(3, 2, 3).requires_grad_(False)
    found = tiled(lambda tile: in_torch(tile / 2), x, tile_size=8)
    np.testing.assert_allclose(found, in_torch(torch.tensor(x) / 2), atol=1e-6)
    in_keras, x = layers.Conv2D(2, 3), x.transpose(0, 2, 3, 1)
    expected = ops.convert_to_numpy(in_keras(x / 2))
    found = tiled(lambda tile: in_keras(tile / 2), x, tile_size=8, axes=(1, 2), device=DEVICE)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_max_bytes_counts_the_copies_of_large_weights():
    stack = [layers.Conv2D(512, 1), layers.Conv2D(512, 3, padding="same"), layers.Conv2D(1, 1)]
    model = keras.Sequential([keras.Input((None, None, 3)), *stack])
    x = np.ones((1, 24, 48, 3), model.inputs[0].dtype)
    with pytest.raises(ValueError, match="at least") as refusal:
        tiled(model, x, max_bytes=1)
    budget = int(1.1 * int(str(refusal.value).split()[5]))
    assert profile(lambda: tiled(model, x, max_bytes=budget)).peak_bytes <= budget
