"""Training with plain code's numbers in a fraction of the memory, for torch and Keras.

The layers are in `slimskip.layers.torch` and `slimskip.layers.keras`. Importing this package
loads no framework.
"""

from slimskip.backends.algorithms.planning.fit import BudgetError as BudgetError
from slimskip.backends.frameworks import SlimskipWarning as SlimskipWarning
from slimskip.conversion import convert as convert
from slimskip.conversion import recompute as recompute
from slimskip.conversion import verify as verify
from slimskip.profiling import profile as profile
from slimskip.storage import ShardLoader as ShardLoader
from slimskip.storage import load as load
from slimskip.storage import save as save
from slimskip.storage import write_shards as write_shards
from slimskip.tiling import tiled as tiled

__version__ = "0.1.0"
