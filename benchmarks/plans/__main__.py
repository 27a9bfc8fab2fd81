"""Record the plans and peaks of small models under two commits, and print what changed.

Both sides run today's list of models, each with its own commit's library. The status is 1 if
anything changed, or if a model could not be compared. It takes about four minutes.

TensorFlow's measured peaks vary, so an eager step may differ by a tenth, and a traced one is
compared by its plan alone.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.plans import comparing, libraries, running


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.plans", description=__doc__)
    parser.add_argument("old", nargs="?", default="HEAD", help="a commit; HEAD by default")
    parser.add_argument("new", nargs="?", help="a commit; the working tree by default")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="only the models whose name contains this"
    )
    parser.add_argument("--output", type=Path, help="a new JSON file, for both sides' records")
    options = parser.parse_args()
    if options.output and (options.output.exists() or not options.output.parent.is_dir()):
        parser.error(
            "the result file must be a new one, in a folder that exists. "
            f"Received: {options.output}"
        )

    with tempfile.TemporaryDirectory() as folder:
        sides = {Path(folder, "old"): options.old, Path(folder, "new"): options.new}
        for library, commit in sides.items():
            try:
                libraries.export(commit, library)
            except subprocess.CalledProcessError as error:
                parser.error(f"git cannot export {commit}: {error.stderr.decode().strip()}")
        old, new = (running.record_all(library, options.only) for library in sides)
    if not (old or new):
        parser.error(f"no model's name contains this text. Received: {options.only}")
    if options.output:
        options.output.write_text(json.dumps({"old": old, "new": new}, indent=1) + "\n")

    changed = comparing.changes(old, new)
    for name, lines in changed.items():
        print(name, *lines, sep="\n  ")
    print(f"{len(changed)} of {len(old | new)} models changed or failed.")
    return int(bool(changed))


if __name__ == "__main__":
    sys.exit(main())
