"""Writing results as pages: into a new folder, or into the docs' marked regions."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from benchmarks import headlines, plot, results
from benchmarks.harness import ROOT
from benchmarks.results import Results
from benchmarks.tables import RACE_COLUMNS, Table, side_by_side

RESULTS = ROOT / "docs" / "benchmarks.json"
PICTURE = ROOT / "docs" / "memory-and-time.png"
README = ROOT / "README.md"
PAGES = [README, ROOT / "docs" / "benchmarks.md"]
REGION = re.compile(r"(<!-- figures: ([^\n]+) -->\n).*?(<!-- end -->)", re.S)

PLOTTED = ["dense.torch", "planning.resnet", "slabs.basic"]
DETAILS = ("Smaller by", "Step ms", "Middle half")  # columns that the docs leave to the JSON file


def write_folder(found: Results, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    results.write(found, folder / "results.json")
    text = "\n\n".join([machines(found), *(table.markdown() for table in found.values())])
    (folder / "tables.md").write_text(text + "\n", encoding="utf-8")
    if races := [table for table in found.values() if table.points]:
        plot.draw(races, folder / PICTURE.name)


def update_docs(found: Results) -> None:
    results.write(found, RESULTS)
    for page in PAGES:
        page.write_text(fill(page.read_text(encoding="utf-8"), found), encoding="utf-8")
    if all(name in found for name in PLOTTED):
        plot.draw([found[name] for name in PLOTTED], PICTURE)
    if "planning.budgets" in found:
        plot.draw([found["planning.budgets"]], PICTURE.with_name("budgets.png"))


def tables_in(page: Path) -> set[str]:
    """The tables whose figures a page shows."""
    regions = REGION.findall(page.read_text(encoding="utf-8"))
    names = {name for _, names, _ in regions for name in names.split()}
    if "headlines" in names:
        names.update(headlines.HEADLINES)
    if "first-screen" in names:
        names.update(headlines.FIRST_SCREEN)
    return names - SUMMARIES.keys()


def fill(text: str, found: Results) -> str:
    """A page that lists the machines also says which one measured each table."""
    numbered = _commonest_first(found) if "<!-- figures: machine -->" in text else []

    def filled(region: re.Match[str]) -> str:
        names = region[2].split()
        summary = SUMMARIES.get(names[0])
        contents = summary(found) if summary else _tables(names, found, numbered)
        return f"{region[1]}\n{contents}\n\n{region[3]}"

    return REGION.sub(filled, text)


def _tables(names: list[str], found: Results, machines: list[str]) -> str:
    """A table that was not measured is left out, so that no figure outlives its run."""
    tables = [_with_superscript(found[name], machines) for name in names if name in found]
    if tables and all(table.points and table.columns == RACE_COLUMNS for table in tables):
        return side_by_side(tables).grid()
    return "\n\n".join(_without_details(table).markdown() for table in tables)


def _with_superscript(table: Table, machines: list[str]) -> Table:
    number = machines.index(table.machine) + 1 if machines else 1
    return replace(table, title=table.title + f"<sup>{number}</sup>" * (number > 1), machine="")


def _without_details(table: Table) -> Table:
    kept = [at for at, column in enumerate(table.columns) if column not in DETAILS]
    columns, *rows = ([row[at] for at in kept] for row in [table.columns, *table.rows])
    return replace(table, columns=columns, rows=rows)


def _commonest_first(found: Results) -> list[str]:
    counts = Counter(table.machine for table in found.values())
    return [machine for machine, _ in counts.most_common()]


def machines(found: Results) -> str:
    return "\n".join(f"{at}. {each}." for at, each in enumerate(_commonest_first(found), 1))


# The regions that name no table.
SUMMARIES = {
    "machine": machines,
    "headlines": headlines.headlines,
    "first-screen": headlines.first_screen,
}
