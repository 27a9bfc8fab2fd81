"""Everyday Keras models under a plan: their numbers, budgets, warnings and files."""

import keras
import numpy as np
import pytest
from keras import layers

import slimskip
from slimskip.conversion import convert, report
from tests.support.on_keras import convert_tools, precision
from tests.support.on_keras.dense_tools import (
    ENGINES,
    ON_TENSORFLOW,
    assert_all_close,
    tensorflow_only,
    to_numpy,
)
from tests.support.on_keras.families import (
    FAMILIES,
    batch_for,
    from_the_same_start,
    trained,
    u_net,
)

pytestmark = pytest.mark.filterwarnings("ignore:Recomputing saves less")
ON_EVERY_ENGINE = ("U-Net", "transformer", "state")
CASES = [
    (family, engine)
    for family in FAMILIES
    for engine in (ENGINES if family in ON_EVERY_ENGINE else ENGINES[1:2] or ENGINES)
]


@pytest.mark.parametrize(("family", "engine"), CASES)
def test_training_gives_the_same_losses_weights_and_statistics(family, engine):
    with precision.float64_by_default():
        keras.utils.set_random_seed(0)
        model = FAMILIES[family]()
        batch, lean = batch_for(model), convert(model)
        found, expected = from_the_same_start(
            model, lambda: trained(lean, batch, engine), lambda: trained(model, batch, engine)
        )
    assert report(lean).plan.recomputed > 0
    assert_all_close(found, expected, 1e-9 if ON_TENSORFLOW else 0)


def peak_of(model, batch, engine):
    trained(model, batch, engine, steps=2)
    return slimskip.profile(lambda: model.train_on_batch(*batch)).peak_bytes


@pytest.mark.parametrize("engine", ENGINES[:2])
def test_a_u_net_takes_less_memory_and_keeps_to_a_budget(engine):
    model = u_net(8, 64)
    batch = batch_for(model, 64)  # the kernels' scratch does not shrink with it
    plain, lean = (peak_of(each, batch, engine) for each in (model, convert(model)))
    assert plain > 1.6 * lean
    budget = (plain + lean) // 2
    fitted = convert(model, max_bytes=budget)
    assert lean < peak_of(fitted, batch, engine) <= budget
    assert report(fitted).plan.peak_bytes <= budget


@pytest.mark.parametrize("engine", ENGINES[:2])
def test_a_budget_that_cannot_be_met_names_one_that_can(engine, capfd):
    model = u_net()
    batch, before = batch_for(model), model.trainable_weights[0].numpy().copy()
    with pytest.raises(slimskip.BudgetError, match="needs at least") as caught:
        trained(convert(model, max_bytes="1KiB"), batch, engine)
    np.testing.assert_array_equal(model.trainable_weights[0].numpy(), before)
    lean = convert(model, max_bytes=caught.value.least_bytes)
    trained(lean, batch, engine, steps=1)
    assert 0.99 * lean.max_bytes < report(lean).plan.peak_bytes <= lean.max_bytes
    assert "topological" not in capfd.readouterr().err  # as the optimiser calls a cycle


@tensorflow_only
def test_a_budget_follows_the_batch_size_of_fit():
    import tensorflow as tf

    from slimskip.backends.tensorflow.ops import costs

    model = u_net()
    x, y = batch_for(model, 70)
    lean = convert(model, max_bytes=2**21 + int(1.03 * costs.fixed_scratch("Conv2D")))
    lean.compile("sgd", "mse", jit_compile=False)
    lean.fit(x, y, batch_size=4, verbose=0)
    assert not report(lean).plan.assumes
    with pytest.raises(slimskip.BudgetError):
        lean.fit(x, y, batch_size=64, verbose=0)
    dataset = tf.data.Dataset.from_tensor_slices((x, y))
    lean.fit(dataset.batch(4), shuffle=False, verbose=0)
    assert not report(lean).plan.assumes
    with pytest.raises(slimskip.BudgetError):
        lean.fit(dataset.batch(64), shuffle=False, verbose=0)


@pytest.mark.parametrize("engine", ENGINES[:2])
def test_a_frozen_base_costs_no_memory_and_the_plan_follows_when_it_thaws(engine):
    base = u_net(8, 64)
    model = convert_tools.model_of(lambda x: convert_tools.head(base(x)), (64, 64, 3))
    batch, lean = batch_for(model, 16), convert(model)
    base.trainable = False
    copied = 4 * batch[0].size  # TensorFlow copies a batch or adopts it, by its alignment
    assert peak_of(lean, batch, engine) <= 1.02 * peak_of(model, batch, engine) + copied
    frozen = report(lean).plan
    assert frozen.recomputed < 0.01
    base.trainable = True
    trained(lean, batch, engine, steps=1)
    assert report(lean).plan.recomputed > 0.1
    assert report(lean).plan.plain_peak_bytes > 1.5 * frozen.plain_peak_bytes


@pytest.mark.filterwarnings("error:Recomputing saves less")
def test_a_small_saving_warns():
    model = convert(keras.Sequential([keras.Input((512,)), layers.Dense(512), layers.Dense(512)]))
    with pytest.warns(slimskip.SlimskipWarning, match="saves less than 10%"):
        trained(model, batch_for(model), steps=1)


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_a_file_keeps_the_budget(suffix, tmp_path):
    model = u_net()
    convert(model, max_bytes="1GiB").save(tmp_path / f"lean.{suffix}")
    loaded, (x, _) = keras.saving.load_model(tmp_path / f"lean.{suffix}"), batch_for(model)
    assert (type(loaded).__name__, loaded.max_bytes) == ("ConvertedModel", 2**30)
    assert_all_close([to_numpy(loaded(x))], [to_numpy(model(x))], 1e-6)


def test_the_inner_models_are_left_as_they_were_also_after_an_error():
    inner = u_net()
    lean = convert(convert_tools.model_of(inner, (16, 16, 3)), max_bytes=1)
    with pytest.raises(slimskip.BudgetError):
        convert_tools.step(lean, batch_for(lean)[0])
    assert "call" not in vars(inner)
