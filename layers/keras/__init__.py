"""The layers as Keras 3 layers, for its TensorFlow and torch backends."""

# The first import names the extra if Keras is missing; the second registers the class that saved
# converted models name.
import slimskip.layers.keras.dispatch  # isort: skip
import slimskip.layers.keras.converted  # noqa: F401
from slimskip.layers.keras.chunked_model import ChunkedModel as ChunkedModel
from slimskip.layers.keras.decoder import Decoder as Decoder
from slimskip.layers.keras.dense import DenseBlock as DenseBlock
from slimskip.layers.keras.dense import Transition as Transition
from slimskip.layers.keras.linear_cross_entropy import LinearCrossEntropy as LinearCrossEntropy
from slimskip.layers.keras.recompute import Recompute as Recompute
from slimskip.layers.keras.skip_concat import SkipConcat as SkipConcat
from slimskip.layers.keras.skip_graph import Edge as Edge
from slimskip.layers.keras.skip_graph import Node as Node
from slimskip.layers.keras.skip_graph import SkipGraph as SkipGraph
from slimskip.layers.keras.skip_sum import SkipSum as SkipSum
from slimskip.layers.keras.step_buffer import StepBuffer as StepBuffer
