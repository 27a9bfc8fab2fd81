"""Run the CPU benchmarks against all their peers; write the tables and a plot of memory and time.

On two cores, allow 45 minutes for the README's figures and 140 for all tables. The machine must be
idle, and run Linux.
"""

import argparse
import dataclasses
import sys
import time
from pathlib import Path

from benchmarks import pages, results
from benchmarks.catalogue import TOPICS, measure, table_names


def main(arguments: list[str] | None = None) -> int:
    known = table_names()
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog=f"Tables: {', '.join(known)}"
    )
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="a topic or a table; by default the README's"
    )
    parser.add_argument("--all", action="store_true", help="measure every table")
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out the compiled rivals and tables"
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--output", type=Path, help="a new folder; benchmarks-<time> by default")
    where.add_argument(
        "--update-docs", action="store_true", help="rewrite these tables in the docs instead"
    )
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in (*known, *TOPICS)]:
        parser.error(f"expected topics or tables that --help lists. Received: {' '.join(unknown)}")
    asked = TOPICS if options.all else options.names or pages.tables_in(pages.README)
    names = [name for name in known if name in asked or name.split(".")[0] in asked]
    if options.no_compile:
        names = [name for name in names if not name.startswith("compiler.")]

    machine = results.describe_machine()
    folder = options.output or Path(time.strftime("benchmarks-%Y%m%d-%H%M%S"))
    found: results.Results = {}
    if options.update_docs:
        if names != known and pages.RESULTS.exists():
            found = results.read(pages.RESULTS)
    elif folder.exists():
        parser.error(f"the output folder must be a new one. Received: {folder}")

    failed = []
    for name in names:
        start = time.monotonic()
        try:
            found[name] = dataclasses.replace(
                measure(name, not options.no_compile), machine=machine
            )
        except Exception as error:  # the other tables are still worth having
            print(f"\n{name} failed: {error}", file=sys.stderr, flush=True)
            failed.append(name)
            continue
        print(f"\n{name}, in {time.monotonic() - start:.0f} s", end="\n\n")
        print(found[name].markdown(), flush=True)
        if options.update_docs:
            pages.update_docs(found)
        else:
            pages.write_folder(found, folder)
    if len(failed) < len(names):
        print(f"\nWrote {'the docs' if options.update_docs else folder}")
    if failed:
        print(f"Failed: {' '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
