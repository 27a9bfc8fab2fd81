"""Files at the size of the bytes in use, and shard sets larger than memory. Needs no framework."""

from slimskip.storage.checkpoints import load as load
from slimskip.storage.checkpoints import save as save
from slimskip.storage.loader import ShardLoader as ShardLoader
from slimskip.storage.shard_writer import write_shards as write_shards
