"""Show a file's bytes in use against its bytes stored, or check a shard set.

For a shard set, every shard is read and compared with the index, and the exit status is 1 if any
is missing or damaged.
"""

import argparse
import sys
from pathlib import Path

from slimskip.storage.reports import describe_file, describe_set
from slimskip.storage.shards.index import INDEX_NAME, read_index
from slimskip.storage.shards.reader import check_shard


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="a .pt, .safetensors, .npy or .npz file, or a set")
    parser.add_argument("--quick", action="store_true", help="check only the sizes of shards")
    parser.add_argument("--quiet", action="store_true", help="show no progress bar")


def run(arguments: argparse.Namespace) -> int:
    from tqdm import tqdm

    path: Path = arguments.path
    if not path.is_dir() and path.name != INDEX_NAME:
        print(describe_file(path))
        return 0
    index = read_index(path)
    print(describe_set(index))
    faults = 0
    hidden = arguments.quiet or None  # None shows the bar in a terminal only
    for shard in tqdm(index.shards, desc="Checking", unit=" shards", disable=hidden, leave=False):
        try:
            if arguments.quick:
                index.check_size(shard)
            else:
                check_shard(index, shard)
        except (ValueError, OSError) as error:
            faults += 1
            tqdm.write(str(error), file=sys.stderr)
    if faults:
        print(f"Missing or damaged: {faults:,} of {len(index.shards):,} shards.")
    else:
        print(f"All {'sizes' if arguments.quick else 'sizes, headers and checksums'} match.")
    return 1 if faults else 0
