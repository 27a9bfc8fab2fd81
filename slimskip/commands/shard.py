"""Cut .pt, .npy, .npz or .safetensors files into a shard set, without loading them.

The tensors in a file are its fields, and their first axis counts samples. Files with the same
fields are joined in the order given. Name a file's only tensor as in x=inputs.npy. After an
interruption, run the same command again.
"""

import argparse
from pathlib import Path

from slimskip.storage import write_shards
from slimskip.storage.reports import describe_set
from slimskip.storage.shards.index import read_index
from slimskip.storage.shards.sources import Sources


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="[NAME=]FILE")
    parser.add_argument("folder", type=Path, help="where the shards go")
    parser.add_argument("-n", "--samples-per-shard", type=int, required=True, metavar="N")
    parser.add_argument("--fields", nargs="+", metavar="NAME", help="keep only these fields")
    parser.add_argument("--overwrite", action="store_true", help="replace a set in the folder")
    parser.add_argument("--quiet", action="store_true", help="show no progress bar")


def run(arguments: argparse.Namespace) -> int:
    if arguments.folder.is_file():
        raise ValueError(f"The last argument must be a folder. Received: {arguments.folder}")
    sources = Sources(arguments.sources, arguments.fields)
    write_shards(
        sources,
        arguments.folder,
        arguments.samples_per_shard,
        overwrite=arguments.overwrite,
        progress=False if arguments.quiet else None,
        total=sources.samples or None,
    )
    print(describe_set(read_index(arguments.folder)))
    return 0
