from slimskip.layers import keras as slim
from tests.support.api_page import differences
from tests.support.on_keras.every_layer import BUILDERS, IMAGES


def test_the_reference_has_every_name_as_the_code_has_it():
    gated = [BUILDERS[name]("lean") for name in ("SkipSum", "SkipGraph")]
    for layer in gated:
        layer.build(IMAGES.shape)
    assert differences(slim, instances=gated) == {}
