"""Storage with Keras on either backend, and with TensorFlow itself."""

import tracemalloc

import keras
import numpy as np
import pytest

from slimskip.storage import ShardLoader, load, save, tensors, write_shards
from slimskip.storage.dtypes import DTYPES

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
tensorflow_only = pytest.mark.skipif(not ON_TENSORFLOW, reason="needs TensorFlow")
if ON_TENSORFLOW:
    import tensorflow as tf


@pytest.fixture(params=[".pt", ".safetensors"])
def path(request, tmp_path):
    return tmp_path / f"modèle 1{request.param}"


@pytest.fixture
def folder(tmp_path):
    ids = keras.ops.arange(23, dtype="float32")[:, None]
    write_shards({"id": ids, "y": 2 * ids, "w": np.ones(23, np.float32)}, tmp_path / "set", 5)
    return tmp_path / "set"


def ids_of(batches):
    return [keras.ops.convert_to_numpy(batch["id"]).ravel().tolist() for batch in batches]


def test_variables_round_trip_and_stay_tied(path):
    layer = keras.layers.Dense(3, dtype="bfloat16")
    layer.build((None, 4))
    save({"weights": layer.weights, "tied": layer.kernel}, path)
    loaded = load(path, framework="keras")
    assert loaded["tied"] is loaded["weights"][0]
    assert keras.ops.is_tensor(loaded["tied"])
    assert keras.backend.standardize_dtype(loaded["tied"].dtype) == "bfloat16"
    assert keras.ops.all(keras.ops.equal(loaded["tied"], layer.kernel))


@tensorflow_only
@pytest.mark.parametrize("as_from_a_device", [False, True])
def test_every_dtype_round_trips_through_tensorflow(path, as_from_a_device):
    known = [dtype for name, dtype in DTYPES.items() if not name.endswith(("fnuz", "fnu"))]
    arrays = [np.arange(6).reshape(2, 3).astype(dtype.for_numpy()) for dtype in known]
    arrays += [np.array(1.5), np.zeros((0, 2))]
    obj = [tf.constant(array) for array in arrays]
    if as_from_a_device:
        views = [tensors.View(**{**vars(tensors.view_of(t)), "owner": t}) for t in obj]
        obj = [tensors.on_tensorflow_device(view, key) for key, view in enumerate(views)]
    save(obj, path)
    for found, expected in zip(load(path, framework="tensorflow"), arrays, strict=True):
        assert (found.dtype.name, found.numpy().tolist()) == (
            expected.dtype.name,
            expected.tolist(),
        )


@tensorflow_only
def test_a_tensorflow_tensor_is_saved_from_its_own_buffer(path):
    variable = tf.Variable(tf.ones((4096, 8192), tf.bfloat16))
    tracemalloc.start()
    save([variable, variable.value()], path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**26 / 8  # large enough that what else the process allocates cannot count
    assert path.stat().st_size < 2**26 + 1000  # both were found at one address


@tensorflow_only
def test_symbolic_and_ragged_tensors_are_refused(path):
    with pytest.raises(ValueError, match="RaggedTensor"):
        save(tf.ragged.constant([[1], []]), path)
    with pytest.raises(ValueError, match=r"outside tf\.function"):
        tf.function(lambda x: save(x, path), autograph=False)(tf.ones(1))


def test_held_tensors_are_never_overwritten(folder):
    loader = ShardLoader(folder, 1, shuffle=False, framework="keras")
    held = list(loader)
    list(ShardLoader(folder, 1, framework="keras")), list(loader)
    assert keras.ops.is_tensor(held[0]["id"])
    assert ids_of(held) == [[i] for i in range(23)]


@tensorflow_only
def test_each_pass_over_a_tf_dataset_is_the_next_epoch(folder):
    reference, loader = ShardLoader(folder, 4), ShardLoader(folder, 4)
    epochs = [ids_of(reference), ids_of(reference)]
    dataset = loader.to_tf_dataset().prefetch(2)
    assert len(dataset) == 6
    assert ids_of(list(dataset.repeat(2))) == epochs[0] + epochs[1]
    loader.set_epoch(0, batch=4)
    assert ids_of(loader.to_tf_dataset()) == epochs[0][4:]


class Recorder(keras.Model):
    """Writes the inputs of its training steps into a weight, which works in any execution mode."""

    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1)
        self.seen = self.add_weight((18, 4), "zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            row = keras.ops.concatenate([x[:, 0], keras.ops.full((4,), -1.0)])[None, :4]
            self.seen.assign(keras.ops.concatenate([self.seen[1:], row]))
        return self.dense(x)

    def batches(self):
        return [[i for i in row if i >= 0] for row in self.seen.numpy().tolist()]


@pytest.mark.parametrize(
    ("adapter", "jit_compile", "options"),
    [
        ("to_keras", False, {"epochs": 3, "shuffle": False}),
        ("to_keras", False, {"epochs": 3, "shuffle": True}),
        ("to_keras", False, {"epochs": 6, "steps_per_epoch": 3, "shuffle": False}),
        pytest.param("to_keras", True, {"epochs": 3, "shuffle": False}, marks=tensorflow_only),
        pytest.param(
            "to_tf_dataset", False, {"epochs": 3, "shuffle": False}, marks=tensorflow_only
        ),
    ],
)
def test_fit_sees_the_loaders_epochs(folder, adapter, jit_compile, options):
    reference, loader, model = ShardLoader(folder, 4), ShardLoader(folder, 4), Recorder()
    expected = [batch for _ in range(3) for batch in ids_of(reference)]
    model.compile(keras.optimizers.SGD(1e-3), "mse", jit_compile=jit_compile)
    history = model.fit(getattr(loader, adapter)("id", "y", "w"), verbose=0, **options).history
    in_order = sorted if options["shuffle"] else list
    for start in (0, 6, 12):
        assert in_order(model.batches()[start : start + 6]) == in_order(expected[start : start + 6])
    assert loader.epoch == 3
    assert history["loss"][-1] < history["loss"][0]


def test_predict_takes_several_inputs_in_the_order_written(folder):
    inputs = [keras.Input((1,)), keras.Input((1,))]
    model = keras.Model(inputs, inputs[1] - inputs[0])
    loader = ShardLoader(folder, 4, shuffle=False)
    assert model.predict(loader.to_keras(["id", "y"]), verbose=0).ravel().tolist() == list(
        range(23)
    )


def test_to_keras_refuses_unknown_fields_and_a_start_within_an_epoch(folder):
    loader = ShardLoader(folder, 4)
    with pytest.raises(ValueError, match="Received: 'label'"):
        loader.to_keras("id", "label")
    loader.set_epoch(0, batch=2)
    with pytest.raises(ValueError, match="beginning of an epoch"):
        loader.to_keras("id", "y")


def test_a_tf_dataset_of_tuples_is_sharded_batched_or_not(tmp_path):
    tf = pytest.importorskip("tensorflow")
    pair = np.arange(14).reshape(7, 2), np.arange(7)
    samples = tf.data.Dataset.from_tensor_slices(pair)
    for data in (samples, samples.batch(3)):
        write_shards(data, tmp_path, 4, names=("x", "y"), overwrite=True)
        (found,) = ShardLoader(tmp_path, 7, shuffle=False)
        np.testing.assert_equal(found, {"x": pair[0], "y": pair[1]})
