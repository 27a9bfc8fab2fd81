"""The `slimskip` command.

Each module of `slimskip.commands` is a subcommand. Its docstring is its help, and it defines
`add_arguments(parser)` and `run(arguments) -> int`.
"""

import argparse
import importlib
import io
import pkgutil
import sys
from collections.abc import Sequence

import slimskip
from slimskip import commands


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="slimskip", description="Tools for saving memory.")
    parser.add_argument("--version", action="version", version=slimskip.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        subparser = subparsers.add_parser(found.name, help=summary, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console may lack the letters of a name
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = build_parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"slimskip {arguments.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
