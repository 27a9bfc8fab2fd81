"""Run an unchanged script and show where its memory goes.

Options go before the script. Everything after it belongs to the script.
"""

import argparse
import os
import runpy
import sys
import traceback
from pathlib import Path

from slimskip.profiling import Overlay, load, profile
from slimskip.profiling.report import MAX_RUNS, check_destination


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        action="append",
        default=[],
        metavar="FILE",
        help="save as .html, .png or .json; may be repeated",
    )
    parser.add_argument(
        "--against",
        action="append",
        default=[],
        metavar="FILE",
        help="overlay the runs in this saved .json file; may be repeated",
    )
    parser.add_argument("--name", help="what legends call this run (default: the script's name)")
    parser.add_argument("--device", help="the device to report, as in cpu or cuda:1")
    parser.add_argument(
        "--max-seconds",
        type=float,
        default=30,
        help="stop recording, not the script, this long after the first layer call (default: 30)",
    )
    parser.add_argument("script", help="a Python file")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's arguments")


def run(arguments: argparse.Namespace) -> int:
    script = Path(arguments.script)
    if not script.is_file():
        raise ValueError(f"Expected the path of a Python file. Received: {arguments.script!r}")
    # Resolved now, because the script may change directory.
    outputs = [check_destination(path).resolve() for path in arguments.output]
    earlier = [report for path in arguments.against for report in load(path)]
    if len(earlier) >= MAX_RUNS:
        raise ValueError(f"At most {MAX_RUNS - 1} runs can be overlaid. Received: {len(earlier)}")
    if sys.platform != "linux":  # where the default CPU allocator cannot be asked to report
        os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")

    status, variables = 0, list[object]()  # the advice tries the model, if that is still alive

    def step() -> object:
        nonlocal status, variables
        status, variables = _run_script(script, arguments.arguments)
        return variables

    report = profile(
        step,
        name=arguments.name or script.name,
        device=arguments.device,
        max_seconds=arguments.max_seconds,
    )
    print(f"\n{report}")
    for path in outputs:
        Overlay([*earlier, report]).save(path)
        print(f"Saved {path}")
    return status


def _run_script(script: Path, arguments: list[str]) -> tuple[int, list[object]]:
    """The exit status and the script's variables. A script that fails still gets its report."""
    argv, path = sys.argv, list(sys.path)
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        return 0, list(runpy.run_path(str(script), run_name="__main__").values())
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0, []
        print(stop.code, file=sys.stderr)
        return 1, []
    except KeyboardInterrupt:
        return 130, []
    except Exception:
        traceback.print_exc()
        return 1, []
    finally:
        sys.argv, sys.path[:] = argv, path
