"""Rewrite a bloated .pt file at the size of the bytes that its tensors use.

Values, ties, devices and parameters are kept. Without OUTPUT the file is replaced, in one step,
once the new one is complete. The file is mapped, not loaded, and torch is not needed.
"""

import argparse
import sys
import warnings
from pathlib import Path

from slimskip import files
from slimskip.backends.sizes import format_bytes
from slimskip.storage.checkpoints import Contents, format_of, read_views
from slimskip.storage.reports import worth_shrinking


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path)
    parser.add_argument("output", type=Path, nargs="?", help="a new .pt or .safetensors file")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing OUTPUT")


def run(arguments: argparse.Namespace) -> int:
    source: Path = arguments.file
    output: Path = arguments.output or source
    if arguments.output and output.exists() and not arguments.overwrite:
        raise FileExistsError(f"{output}: It exists. Pass --overwrite to replace it.")
    with files.naming(source), files.open_regular(source) as file:
        if (kind := format_of(file)) != "pt":
            raise ValueError(f"Only a .pt file can be bloated. Received: a .{kind} file")
        before = files.size_of(file)
    # Checksums are verified, or damaged data would come out with fresh, valid ones.
    contents = Contents(read_views(source, mapped=True, verify=True))
    if not arguments.output and not worth_shrinking(contents):
        print(f"{source}: {format_bytes(before)}, with nothing to gain; left as it is")
        return 0
    if not arguments.output and contents.layout.separated:
        names = " and ".join(repr(contents.names[view]) for view in contents.layout.separated[0])
        raise ValueError(
            f"{source}: {names} overlap, and would no longer share memory. To accept that, name "
            "an OUTPUT."
        )
    as_safetensors = bool(arguments.output) and output.suffix.lower() == ".safetensors"
    with files.naming(output), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        contents.write(output, as_safetensors=as_safetensors)
    for warning in caught:
        print(f"slimskip shrink: {warning.message}", file=sys.stderr)
    print(f"{output}: {format_bytes(before)} -> {format_bytes(output.stat().st_size)}")
    return 0
