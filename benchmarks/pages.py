"""Writing results as pages: into a new folder, or into the docs' marked regions."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from benchmarks import headlines, plot, results
from benchmarks.harness import ROOT
from benchmarks.results import Results
from benchmarks.tables import RACE_COLUMNS, side_by_side

RESULTS = ROOT / "docs" / "benchmarks.json"
PICTURE = ROOT / "docs" / "memory-and-time.png"
README = ROOT / "README.md"
PAGES = [README, ROOT / "docs" / "benchmarks.md"]
REGION = re.compile(r"(<!-- figures: ([^\n]+) -->\n).*?(<!-- end -->)", re.S)

PLOTTED = ["dense.torch", "planning.resnet", "slabs.basic"]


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
    return REGION.sub(lambda at: f"{at[1]}\n{_contents(at[2].split(), found)}\n\n{at[3]}", text)


def _contents(names: list[str], found: Results) -> str:
    """A table that was not measured is left out, so that no figure outlives its run."""
    if summary := SUMMARIES.get(names[0]):
        return summary(found)
    tables = [found[name] for name in names if name in found]
    # The CPU of most tables goes unnamed. Another is named once, or else beside each figure.
    cpus, usual = {table.cpu for table in tables}, _commonest_first(found)[0].partition(";")[0]
    tables = [replace(x, machine="") if len(cpus) == 1 or x.cpu == usual else x for x in tables]
    note = f"\n\nMeasured on {cpus.pop()}." if len(cpus) == 1 and usual not in cpus else ""
    if tables and all(table.points and table.columns == RACE_COLUMNS for table in tables):
        return side_by_side(tables).grid() + note
    return "\n\n".join(table.markdown() for table in tables) + note


def _commonest_first(found: Results) -> list[str]:
    counts = Counter(table.machine for table in found.values())
    return [machine for machine, _ in counts.most_common()]


def machines(found: Results) -> str:
    return "\n".join(f"- {each}." for each in _commonest_first(found))


# The regions that name no table.
SUMMARIES = {
    "machine": machines,
    "headlines": headlines.headlines,
    "first-screen": headlines.first_screen,
}
