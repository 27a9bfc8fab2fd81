import copy

import keras
import numpy as np
import pytest
from keras import layers, ops

from benchmarks.harness import Case as Measured
from benchmarks.harness import peak_mib
from slimskip.layers.keras.decoder import Decoder
from tests.support.comparing import assert_same
from tests.support.on_keras.decoder_tools import (
    ENGINES,
    ON_TENSORFLOW,
    only_tensorflow,
)

if ON_TENSORFLOW:
    import tensorflow as tf

RNG = np.random.default_rng(0)
DATA = [RNG.integers(9, size=shape) for shape in ((8, 4), (8, 5), (8, 5))]
DATA[0][:, 0], DATA[0][::2, 2:] = 1, 0


@keras.saving.register_keras_serializable(package="tests")
class MaskedStep(keras.Layer):
    """Its attention reads the mask that Keras hangs on the context, and it starts from no state."""

    def __init__(self, dropout=0.2, **kwargs):
        super().__init__(**kwargs)
        self.dropout = dropout
        self.embedding = layers.ReversibleEmbedding(9, 6)
        self.cell = layers.GRUCell(6, dropout=dropout, seed=3)
        self.attention = layers.Attention()

    def build(self, token_shape):
        self.embedding.build()
        self.cell.build((None, 6))

    def call(self, token, state, context, training=None):
        embedded = self.embedding(token)
        state, _ = self.cell(embedded, [embedded if state is None else state], training=training)
        read = self.attention([state[:, None], context])[:, 0]
        return state + read, state + read

    def get_config(self):
        return {**super().get_config(), "dropout": self.dropout}


def make_model(mode, tied=True, dropout=0.2):
    keras.utils.set_random_seed(0)
    source, tokens, targets = (keras.Input((None,)) for _ in range(3))
    step = MaskedStep(dropout)
    decoder = Decoder(step, step.embedding if tied else layers.Dense(9), mode=mode)
    context = layers.Embedding(9, 6, mask_zero=True, embeddings_initializer="he_normal")(source)
    loss = decoder(tokens, None, context, targets=targets, ignore_index=0, add_loss=True)
    return keras.Model([source, tokens, targets], loss)


def trained(mode, engine, **options):
    model = make_model(mode, **options)
    eager = engine == "eager"
    model.compile(keras.optimizers.SGD(0.5), run_eagerly=eager, jit_compile=engine == "xla")
    history = model.fit(DATA, batch_size=4, epochs=2, shuffle=False, verbose=0)
    return np.array(history.history["loss"]), model.get_weights()


def test_fit_gives_the_plain_losses_and_weights():
    lean = trained("lean", ENGINES[-1])
    assert_same(lean, trained("plain", ENGINES[-1]), 1e-5)
    assert lean[0][1] < lean[0][0]


def test_the_context_keeps_its_mask():
    model = make_model("lean")
    assert_same(
        model([DATA[0][::2, :2], *(x[::2] for x in DATA[1:])]), model([x[::2] for x in DATA]), 1e-6
    )


def test_fit_under_mixed_precision():
    wanted = trained("lean", "eager", tied=False, dropout=0.0)
    keras.config.set_dtype_policy("mixed_float16")
    try:
        found = trained("lean", ENGINES[ON_TENSORFLOW], tied=False, dropout=0.0)
    finally:
        keras.config.set_dtype_policy("float32")
    assert_same(found, wanted, 5e-3)


@pytest.mark.parametrize("tied", [True, False])
def test_saving_and_copying_keep_the_mode_the_tie_and_the_numbers(tmp_path, tied):
    model = make_model("fast", tied)
    model.save(tmp_path / "model.keras")
    for other in (keras.saving.load_model(tmp_path / "model.keras"), copy.deepcopy(model)):
        decoder = other.layers[-1]
        assert decoder.mode == "fast"
        assert (decoder.head is decoder.step.embedding) == tied
        assert_same(other(DATA), model(DATA))


def test_symbolic_results_have_the_shapes_and_dtypes_of_real_ones():
    class WithExtras(keras.Layer):
        def call(self, token, state, context):
            return state, state * 2, {"token": token}

    decoder = Decoder(WithExtras(), layers.Dense(9))
    names = ("loss", "logits", "log_probs", "predictions", "extras", "state")
    symbolic, real = (
        keras.tree.flatten(decoder(tokens, state, targets=tokens, returns=names, reduction="none"))
        for tokens, state in (
            (keras.Input((5,), 8), keras.Input((3,), 8)),
            (ops.ones((8, 5)), ops.ones((8, 3))),
        )
    )
    standard = keras.backend.standardize_dtype
    assert [(x.shape, x.dtype) for x in symbolic] == [
        (tuple(x.shape), standard(x.dtype)) for x in real
    ]


def test_it_is_built_by_a_layer_that_keras_only_traces():
    class Holder(keras.Layer):
        def __init__(self):
            super().__init__()
            self.decoder = Decoder(MaskedStep(), layers.Dense(9))

        def call(self, tokens, context):
            return self.decoder(tokens, None, context)

    holder = Holder()
    assert holder(keras.Input((3,)), keras.Input((4, 6))).shape == (None, 3, 9)
    assert tuple(holder(ops.ones((2, 3)), ops.ones((2, 4, 6))).shape) == (2, 3, 9)


def test_a_head_with_lora_is_called():
    model = make_model("lean", tied=False)
    decoder = model.layers[-1]
    before = ops.convert_to_numpy(model(DATA))
    decoder.head.enable_lora(2)
    decoder.head.lora_kernel_b.assign(RNG.normal(size=(2, 9)))
    lean = model(DATA)
    decoder.mode = "plain"
    assert_same(lean, model(DATA), 1e-6)
    assert abs(ops.convert_to_numpy(lean) - before) > 1e-3


@only_tensorflow
def test_export_gets_plain_ops(tmp_path):
    model = make_model("lean")
    inputs = [x.astype("float32") for x in DATA]
    model.export(tmp_path / "exported", verbose=False)
    assert b"IdentityN" not in (tmp_path / "exported/saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(tmp_path / "exported")
    assert_same(loaded.serve(inputs), model(inputs), 1e-6)


@only_tensorflow
def test_under_xla_the_loss_holds_neither_the_logits_nor_the_activations():
    sizes = {"batch": 16, "steps": 300, "classes": 4000, "width": 32, "positions": 100}
    case = Measured("benchmarks.decoder_keras:loss", {"method": "lean", "xla": True, **sizes})
    logits_mib = 16 * 300 * 4000 * 4 / 2**20  # the steps' activations alone are 0.8 of this
    assert peak_mib(case) < 0.4 * logits_mib
