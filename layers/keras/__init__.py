"""The layers as Keras 3 layers, for its TensorFlow and torch backends."""

import slimskip.layers.keras.dispatch  # noqa: F401  (names the extra if Keras is missing)
from slimskip.layers.keras.dense import DenseBlock as DenseBlock
from slimskip.layers.keras.dense import Transition as Transition
