"""Beam search and float frames, on every engine."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from slimskip.layers.keras import Decoder
from tests.reference import beams as reference
from tests.support.on_keras.decoder_tools import (
    ENGINES,
    ON_TENSORFLOW,
    compiled,
    real_float64,  # noqa: F401
    value_and_gradients,
)
from tests.support.on_keras.dense_tools import assert_all_close, to_numpy


def tensor(array):
    return ops.convert_to_tensor(array, array.dtype.name)


@keras.saving.register_keras_serializable("tests")
class Recurrence(keras.Layer):
    def __init__(self, reader, **options):
        super().__init__(**{**options, "dtype": "float64"})
        self.reader = (
            keras.saving.deserialize_keras_object(reader) if type(reader) is dict else reader
        )

    def call(self, token, state, context):
        hidden = ops.tanh(state + self.reader(token) + context)
        return hidden, hidden, hidden

    def get_config(self):
        return super().get_config() | {"reader": keras.saving.serialize_keras_object(self.reader)}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("width", "best", "penalty"), [(2, None, 0.0), (3, 2, 1.0), (81, 31, 0.5)])
def test_beams_find_what_the_reference_finds(engine, width, best, penalty):
    arrays = reference.problem(width)
    embedding = layers.Embedding(reference.CLASSES, reference.WIDTH, dtype="float64")
    head = layers.Dense(reference.CLASSES, use_bias=False, dtype="float64")
    for layer, name in ((embedding, "embedding"), (head, "head")):
        layer.build((None, reference.WIDTH))
        layer.set_weights([arrays[name]])
    decoder = Decoder(Recurrence(embedding), head, dtype="float64")
    options = {"beams": width, "best": best, "length_penalty": penalty, "extras": True}

    def search(*given):
        return decoder.generate(*given, max_steps=4, end_token=reference.END, **options)

    given, settings = (
        list(map(tensor, (np.zeros(2, "int32"), arrays["state"], arrays["context"]))),
        {},
    )
    if ON_TENSORFLOW and best == 2:
        import tensorflow as tf

        settings["input_signature"] = [tf.TensorSpec((None, *x.shape[1:]), x.dtype) for x in given]
    found = map(to_numpy, compiled(search, engine, **settings)(*given))
    found = [each if best else each[:, None] for each in found]
    reference.assert_found(found, arrays, 4, penalty, None if width == 81 else width, reference.END)


def frame_case(**options):
    keras.utils.set_random_seed(0)
    step, head = Recurrence(layers.Dense(3, dtype="float64")), layers.Dense(2, dtype="float64")
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape) for shape in [(4, 6, 2), (4, 6, 2), (4, 3), (4, 3)]]
    decoder = Decoder(step, head, loss="mse", dtype="float64", **options)
    decoder(*map(tensor, (arrays[0], *arrays[2:])))
    return decoder, arrays


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("chance", "segment_steps"), [(1, None), (0.5, 2)])
def test_frames_give_the_loops_loss_and_gradients(engine, chance, segment_steps):
    decoder, arrays = frame_case(segment_steps=segment_steps)
    forced = np.random.default_rng(1).random((4, 6)) < chance

    def lean(frames, targets, *nests):
        forcing = 1.0 if chance == 1 else tensor(forced)
        return decoder(frames, *nests, targets=targets, teacher_forcing=forcing, training=True)

    def plain(frames, targets, state, context):
        outputs = [frames[:, 0]]
        for at in range(6):
            frame = ops.where(forced[:, at, None], frames[:, at], outputs[-1])
            state = decoder.step(frame, state, context)[0]
            outputs.append(decoder.head(state))
        return ops.mean(ops.square(ops.stack(outputs[1:], 1) - targets))

    def run(function, engine):
        step = compiled(lambda *x: value_and_gradients(function, x, decoder.weights), engine)
        return list(map(to_numpy, keras.tree.flatten(step(*map(tensor, arrays)))))

    assert_all_close(run(lean, engine), run(plain, "eager"), 1e-10)
    frames, _, *nests = map(tensor, arrays)
    found = compiled(lambda: decoder.generate(frames[:, 0], *nests, max_steps=6).tokens, engine)()
    assert_all_close(
        [to_numpy(found)], [to_numpy(decoder(frames, *nests, teacher_forcing=0))], 1e-10
    )


@pytest.mark.filterwarnings("ignore:`build\\(\\)` was called")
def test_a_model_of_frames_saves_its_loss(tmp_path):
    decoder, arrays = frame_case()
    given = [keras.Input(x.shape[1:], dtype="float64") for x in arrays]
    model = keras.Model(given, decoder(given[0], *given[2:], targets=given[1], reduction="none"))
    model.save(tmp_path / "frames.keras")
    loaded = keras.saving.load_model(tmp_path / "frames.keras")
    assert_all_close([to_numpy(loaded(arrays))], [to_numpy(model(arrays))], 1e-12)
