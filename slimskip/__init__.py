"""Skip connections and decoder loops with the same numbers in a fraction of the memory.

The layers are in `slimskip.layers.torch` and `slimskip.layers.keras`. Importing this package
loads no framework.
"""

from slimskip.backends.frameworks import SlimskipWarning as SlimskipWarning

__version__ = "0.1.0"
from slimskip.profiling import profile as profile
