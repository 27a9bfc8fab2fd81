"""Files at the size of the bytes in use, and shard sets larger than memory. Needs no framework."""

import sys

from slimskip.storage.checkpoints import load as load
from slimskip.storage.checkpoints import save as save
from slimskip.storage.shards.loader import ShardLoader as ShardLoader
from slimskip.storage.shards.writer import write_shards as write_shards

# A loader that version 0.1 pickled names its classes under these paths.
for _name in ("loader", "index", "order", "batches", "shared_state"):
    sys.modules[f"{__name__}.{_name}"] = sys.modules[f"{__name__}.shards.{_name}"]
