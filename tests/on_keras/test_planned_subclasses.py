"""Models whose own class matters, and the layer `Recompute`."""

import copy
import pickle
from functools import partial

import keras
import numpy as np
import pytest
from keras import layers, ops

import slimskip
from slimskip.conversion import convert, report
from slimskip.layers.keras import Recompute
from tests.support.on_keras import precision
from tests.support.on_keras.convert_tools import (
    assert_same_step,
    head,
    image,
    model_of,
    pairwise,
    parts,
    randomised,
)
from tests.support.on_keras.dense_tools import ENGINES, ON_TENSORFLOW, assert_all_close, to_numpy
from tests.support.on_keras.families import (
    batch_for,
    block,
    from_the_same_start,
    generator,
    trained,
    u_net,
)

pytestmark = pytest.mark.filterwarnings("ignore:Recomputing saves less")
RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.standard_normal((4, 8, 8, 3))


@pytest.fixture
def float64():
    with precision.float64_by_default():
        yield


@keras.saving.register_keras_serializable(package="subclasses")
class Upscaler(keras.Model):
    def __init__(self, depth=4, **kwargs):
        super().__init__(**kwargs)
        self.mode = "the user's own"
        self.blocks = [
            keras.Sequential([layers.Conv2D(8, 3, padding="same", activation="relu"), last])
            for last in (layers.Conv2D(3, 3, padding="same") for _ in range(depth))
        ]

    def call(self, x, training=False):
        for each in self.blocks:
            x = x + 0.1 * each(x)
        return x

    def get_config(self):
        return {**super().get_config(), "depth": len(self.blocks)}

    def predict_step(self, data):
        return ops.clip(self(data[0] if isinstance(data, tuple) else data), 0, 1)


class Adversaries(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator = generator()
        self.critic = model_of(lambda x: head(block(pairwise(block(x, 4)), 4)), (8, 8, 3))
        self.seed, self.built = keras.random.SeedGenerator(0), True

    def compile(self, rate, **options):
        super().compile(**options)
        self.optimisers = [keras.optimizers.SGD(rate) for _ in range(2)]
        self.gap = keras.metrics.Mean(name="gap")

    def score(self, real):
        noise = keras.random.normal((ops.shape(real)[0], 5), seed=self.seed)
        fake = self.critic(self.generator(noise, training=True), training=True)
        return ops.mean(ops.softplus(fake) + ops.softplus(-self.critic(real, training=True)))

    def train_step(self, data):
        real = ops.convert_to_tensor(data[0] if isinstance(data, tuple) else data)
        players = (self.critic, self.generator)
        for sign, player, optimiser in zip((1, -1), players, self.optimisers, strict=True):
            weights = player.trainable_weights
            loss, gradients = with_gradients(lambda: self.score(real), weights)
            optimiser.apply([sign * each for each in gradients], weights)
        self.gap.update_state(loss)
        return {"gap": self.gap.result()}


def with_gradients(function, weights):
    if ON_TENSORFLOW:
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = function()
        return loss, tape.gradient(loss, weights)
    import torch

    loss = function()
    return loss.detach(), torch.autograd.grad(loss, [each.value for each in weights])


@pytest.mark.parametrize("engine", ENGINES[:2])
def test_a_subclassed_model_trains_alike_and_keeps_its_behaviour(engine, float64):
    model = Upscaler()
    lean = convert(model)  # before it is built
    lean(IMAGES)
    assert isinstance(lean, Upscaler) and type(lean).__name__ == "Upscaler"
    assert lean.mode == model.mode and parts(lean) == ["model planned"]
    batch = (IMAGES, IMAGES[::-1].copy())
    found, expected = from_the_same_start(
        model, lambda: trained(lean, batch, engine), lambda: trained(model, batch, engine)
    )
    assert_all_close(found, expected, 1e-9)
    assert report(lean).plan.recomputed > 0 and lean.optimizer is not model.optimizer
    assert lean.predict(IMAGES, verbose=0).max() == 1


@pytest.mark.parametrize("engine", ENGINES[:2])
def test_a_model_with_its_own_train_step_trains_alike(engine, float64):
    def run(model):
        model.compile(0.1, run_eagerly=engine == "eager", jit_compile=False)
        losses = model.fit(IMAGES, batch_size=4, epochs=2, shuffle=False, verbose=0).history["gap"]
        return [np.array(losses), *model.get_weights()]

    model = Adversaries()
    lean = convert(model)
    assert parts(lean) == ["dense block fused"]
    found, expected = from_the_same_start(model, lambda: run(lean), lambda: run(model))
    assert_all_close(found, expected, 1e-8)
    assert report(lean).plan.recomputed > 0
    assert [len(each.metrics) for each in (model, lean)] == [2, 2] and lean.gap is not model.gap


def test_a_method_in_a_loop_of_ones_own_saves_memory():
    class Coder(keras.Model):
        def __init__(self):
            super().__init__()
            self.body = u_net(8, 64)

        def error(self, x):
            return ops.mean(ops.square(self.body(x, training=True)))

    def peak(model):
        def step():
            with_gradients(lambda: model.error(x), model.trainable_weights)

        return slimskip.profile(step, warmup=1).peak_bytes

    model = Coder()
    x = ops.convert_to_tensor(batch_for(model.body, 16)[0])
    assert peak(model) > 1.5 * peak(convert(model))


def test_a_graph_with_its_own_step_or_weights_keeps_them():
    class Counting(keras.Model):
        def train_step(self, data):
            return {**super().train_step(data), "own": 1.0}

    inputs = image()
    model = Counting(inputs, head(pairwise(inputs)))
    model.compile("sgd", "mse", jit_compile=False)
    lean = convert(model)
    assert parts(lean) == ["dense block fused"] and lean.optimizer is model.optimizer
    assert lean.train_on_batch(*batch_for(model), return_dict=True)["own"] == 1
    assert report(lean).plan and model.train_function is None

    extended = model_of(pairwise)
    extended.extra = extended.add_weight((2,))
    assert len(convert(extended).weights) == len(extended.weights)


def test_a_class_that_bypasses_keras_when_it_sets_attributes_trains_alike(float64):
    class Task(keras.Model):
        """As KerasHub's are on torch."""

        def __setattr__(self, name, value):
            is_made = hasattr(self, "is_made")
            (super().__setattr__ if is_made else partial(object.__setattr__, self))(name, value)

        def fit(self, *given, **options):
            return super().fit(*given, **options)

    inputs = image()
    model = Task(inputs, head(pairwise(inputs)))
    model.is_made, batch = True, batch_for(model)
    lean = convert(model)
    found, expected = from_the_same_start(
        model, lambda: trained(lean, batch), lambda: trained(model, batch)
    )
    assert_all_close(found, expected, 1e-8)
    assert isinstance(lean, Task) and report(lean).plan and lean.layers == model.layers


def test_a_step_that_no_plan_can_reach_warns():
    class Bare(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(1)

        def train_step(self, data):
            return {"mean": ops.mean(self.dense(data))}

    with pytest.warns(slimskip.SlimskipWarning, match="no memory is saved"):
        convert(Bare()).train_step(IMAGES)


def test_a_sequential_model_without_an_input_converts():
    model = keras.Sequential([layers.Conv2D(4, 3), layers.ReLU(), layers.Conv2D(3, 1)])
    lean = convert(model)
    trained(lean, (IMAGES, IMAGES[:, 2:, 2:]), steps=1)
    assert report(lean).plan
    assert_all_close([to_numpy(lean(IMAGES))], [to_numpy(model(IMAGES))], 1e-6)


def test_the_files_of_a_subclass_load_both_ways_and_its_copies_stay_lean(tmp_path):
    model = Upscaler(depth=2)
    expected, lean = to_numpy(model(IMAGES)), convert(model, mode="fast")
    for source, wrap in ((lean, lambda model: model), (model, convert)):
        source.save_weights(tmp_path / "model.weights.h5")
        fresh = wrap(Upscaler(depth=2))
        fresh(IMAGES)
        fresh.load_weights(tmp_path / "model.weights.h5")
        assert_all_close(fresh.get_weights(), model.get_weights(), 0)
    lean.save(tmp_path / "lean.keras")
    loaded = keras.saving.load_model(tmp_path / "lean.keras")
    assert type(loaded) is Upscaler
    copies = [copy.deepcopy(lean), pickle.loads(pickle.dumps(lean))]
    assert [type(each) for each in copies] == [type(lean)] * 2
    assert_all_close([to_numpy(each(IMAGES)) for each in (loaded, *copies)], [expected] * 3, 1e-6)
    assert parts(convert(lean, mode="plain")) == ["model plain"]


def test_bitwise_survives_a_pickle_and_a_layers_config():
    model = Upscaler(depth=1)
    model(IMAGES)
    loaded = pickle.loads(pickle.dumps(convert(model, bitwise=True)))
    assert "bitwise=True" in report(loaded).findings[0].reason
    block = Recompute(model_of(pairwise), bitwise=True)
    assert parts(Recompute.from_config(block.get_config())) == ["dense block planned"]
    block.bitwise = False
    assert "bitwise" not in block.get_config() and parts(block) == ["dense block fused"]


def test_what_could_not_be_shared_is_refused():
    class Late(keras.Model):
        def build(self, shape):
            self.inner = layers.Dense(2)

    with pytest.raises(ValueError, match=r"Build the model.*Received: "):
        convert(Late())
    with pytest.raises(TypeError, match=r"Recompute.*Received: the layer"):
        convert(layers.ReLU())
    with pytest.raises(TypeError, match="must be a `Layer`"):
        Recompute(ops.relu)


def with_blocks(wrap):
    def body(x):
        for seed in range(2):
            inner = [layers.Conv2D(3, 3, padding="same"), layers.BatchNormalization(momentum=0.5)]
            inner += [layers.Dropout(0.3, seed=seed), layers.Activation("tanh")]
            x = wrap(keras.Sequential([*inner, layers.Conv2D(3, 1)]))(x)
        x = layers.Masking()(layers.ReLU(threshold=0.5)(layers.Reshape((-1, 3))(x[:, :2, :3])))
        attention = wrap(layers.MultiHeadAttention(1, 2))
        x, scores = attention(x, value=x, return_attention_scores=True, use_causal_mask=True)
        return [layers.Dense(2)(wrap(layers.GlobalAveragePooling1D())(x)), scores]

    return randomised(model_of(body))


@pytest.mark.parametrize("engine", ENGINES[:2])
def test_recompute_takes_any_arguments_and_masks_and_gives_the_same_step(engine, float64):
    plain, lean = with_blocks(lambda layer: layer), with_blocks(Recompute)
    assert_same_step(plain, lean, engine=engine)
    assert report(lean.layers[1]).plan.recomputed > 0


def test_recompute_saves_and_reloads(tmp_path):
    model = with_blocks(lambda layer: Recompute(layer, max_bytes="1GiB"))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.layers[1].max_bytes == 2**30
    x = np.random.default_rng(0).standard_normal((2, *model.input_shape[1:]))
    assert_all_close(*([to_numpy(y) for y in each(x)] for each in (loaded, model)), 1e-6)


def test_recompute_on_each_block_saves_memory():
    def peak(wrap):
        def body(x):
            for _ in range(8):
                x = wrap(model_of(lambda x: block(block(x, 8), 8), x.shape[1:]))(x)
            return head(x)

        model = model_of(body, (64, 64, 8))
        batch = batch_for(model, 48)  # the kernels' scratch does not shrink with it
        trained(model, batch, steps=2)
        return slimskip.profile(lambda: model.train_on_batch(*batch)).peak_bytes

    assert peak(lambda layer: layer) > 2 * peak(Recompute)
