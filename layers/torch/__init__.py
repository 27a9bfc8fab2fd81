"""The layers as `torch.nn` modules."""

import slimskip.backends.torch  # noqa: F401  (names the extra if torch is missing)
from slimskip.layers.torch.decoder import Decoder as Decoder
from slimskip.layers.torch.dense import DenseBlock as DenseBlock
from slimskip.layers.torch.dense import Transition as Transition
from slimskip.layers.torch.linear_cross_entropy import LinearCrossEntropy as LinearCrossEntropy
from slimskip.layers.torch.recompute import Recompute as Recompute
from slimskip.layers.torch.skip_concat import SkipConcat as SkipConcat
from slimskip.layers.torch.skip_graph import Edge as Edge
from slimskip.layers.torch.skip_graph import Node as Node
from slimskip.layers.torch.skip_graph import SkipGraph as SkipGraph
from slimskip.layers.torch.skip_sum import SkipSum as SkipSum
from slimskip.layers.torch.step_buffer import StepBuffer as StepBuffer
