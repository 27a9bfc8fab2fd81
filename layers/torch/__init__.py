"""The layers as `torch.nn` modules."""

import slimskip.backends.torch  # noqa: F401  (names the extra if torch is missing)
from slimskip.layers.torch.dense import DenseBlock as DenseBlock
from slimskip.layers.torch.dense import Transition as Transition
