"""Rewrite a bloated .pt file at the size of the bytes that its tensors use.

Values, ties, devices and all other objects are kept. Without OUTPUT the file is replaced, in one
step, once the new one is complete. The file is mapped, not loaded, and torch is not needed.
"""

import argparse
import sys
import warnings
from pathlib import Path

from slimskip import files
from slimskip.backends.sizes import format_bytes
from slimskip.storage.checkpoints import save, warn_of_copies
from slimskip.storage.reading import read_views
from slimskip.storage.survey import Survey


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path)
    parser.add_argument("output", type=Path, nargs="?", help="a new .pt or .safetensors file")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing OUTPUT")


def run(arguments: argparse.Namespace) -> int:
    source: Path = arguments.file
    output: Path = arguments.output or source
    if arguments.output and output.exists() and not arguments.overwrite:
        raise FileExistsError(
            f"{output}: It exists, and --overwrite would replace it with a shrunk copy of "
            f"{source}. To shrink files in place, run the command on one file at a time."
        )
    # Checksums are verified, or damaged data would come out with fresh, valid ones.
    survey, before = Survey(source, verify=True), source.stat().st_size
    if survey.rewrite is None:
        raise ValueError(f"{source}: Only a .pt file can be bloated, and this is none.")
    if not arguments.output and survey.spare <= 0:
        print(f"{source}: {format_bytes(before)}, with nothing to gain; left as it is")
        return 0
    if not arguments.output and survey.layout.separated:
        names = " and ".join(repr(survey.name_of(view)) for view in survey.layout.separated[0])
        raise ValueError(
            f"{source}: {names} overlap, and would no longer share memory. To accept that, name "
            "an OUTPUT."
        )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if arguments.output and output.suffix.lower() == ".safetensors":
            save(read_views(source, mapped=True), output)
        else:
            warn_of_copies(output, survey.layout, survey.name_of)
            with files.naming(output), files.replacing(output) as file:
                survey.rewrite.write(file)
    for warning in caught:
        print(f"slimskip shrink: {warning.message}", file=sys.stderr)
    print(f"{output}: {format_bytes(before)} -> {format_bytes(output.stat().st_size)}")
    return 0
