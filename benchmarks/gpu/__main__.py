"""Run the GPU tests and benchmarks, and write each figure to a JSON file as it arrives.

They come in pieces of at most eight minutes, the most valuable first. They need torch, torchvision,
transformers, Triton, pytest and hypothesis, and no install or download. With JAX the XLA handler is
tested too, and with Liger its loss is timed.
"""

import argparse
import json
import signal
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.gpu import catalogue
from benchmarks.gpu.running import Outcome, follow

SHOWN_LINES = 8  # of the output of a part that did not pass


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu",
        description=__doc__,
        epilog=f"pieces and their parts:\n{catalogue.describe()}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="a piece, its number, or a part; by default all"
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=time.strftime("gpu-%Y%m%d-%H%M%S.json"),
        help="a new file; gpu-<time>.json by default",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="rehearse on a CPU, tiny and interpreted"
    )
    options = parser.parse_args()
    if options.output.exists() or not options.output.parent.is_dir():
        parser.error(
            "the result file must be a new one, in a folder that exists. "
            f"Received: {options.output}"
        )
    try:
        options.pieces = catalogue.select(options.names)
    except ValueError as error:
        parser.error(str(error))
    return options


def write(results: dict[str, Any], path: Path) -> None:
    """The file is replaced in one move, so it is whole whenever the command is killed."""
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(path)


def show(name: str, outcome: Outcome) -> None:
    print(f"\n{name}: {outcome['status']} in {outcome['seconds']} s")
    for figure in outcome["figures"]:
        if "failed" in figure:
            print(f"  FAILED {figure['case']}: {figure['failed']}")
        elif "outcome" not in figure:
            print("  " + ", ".join(f"{key}={value}" for key, value in figure.items()))
    if tests := Counter(figure["outcome"] for figure in outcome["figures"] if "outcome" in figure):
        print("  " + ", ".join(f"{count} {result}" for result, count in tests.items()))
    if outcome["status"] != "passed":
        for line in outcome["output"][-SHOWN_LINES:]:
            print(f"  {line}")
    sys.stdout.flush()


def main() -> int:
    options = parse()
    # Parts run in process groups of their own. Leaving by an exception ends the one that runs.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    started = time.monotonic()
    *_, machine = follow("machine:describe", 120, options.dry_run)
    if machine["status"] != "passed":
        print("\n".join(machine["output"][-3:]) or machine["status"], file=sys.stderr)
        return 2

    outcomes: dict[str, Outcome] = {}
    results = {"dry_run": options.dry_run, "machine": machine["figures"][0], "parts": outcomes}
    for piece in options.pieces:
        deadline = started + catalogue.PIECE_SECONDS
        for part in piece:
            seconds = min(part.seconds, deadline - time.monotonic())
            for outcome in follow(part.call, seconds, options.dry_run):
                outcomes[part.name] = outcome
                write(results, options.output)
            show(part.name, outcomes[part.name])
        started = time.monotonic()

    unfinished = [name for name, outcome in outcomes.items() if outcome["status"] != "passed"]
    print(f"\nWrote {options.output}" + " (a dry run: its figures mean nothing)" * options.dry_run)
    if unfinished:
        print(f"These parts did not pass: {' '.join(unfinished)}")
    return int(bool(unfinished))


if __name__ == "__main__":
    sys.exit(main())
