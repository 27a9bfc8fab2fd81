"""Writing results as pages: into a new folder, or into the docs' marked regions."""

import re
from pathlib import Path

from benchmarks import plot, results
from benchmarks.harness import ROOT
from benchmarks.results import Results
from benchmarks.tables import Table, mebibytes

RESULTS = ROOT / "docs" / "benchmarks.json"
PICTURE = ROOT / "docs" / "memory-and-time.png"
PAGES = [ROOT / "README.md", ROOT / "docs" / "benchmarks.md"]
REGION = re.compile(r"(<!-- figures: (\S+) -->\n).*?(<!-- end -->)", re.S)

PLOTTED = ["dense.torch", "dense.keras-graph", "skips.torch"]
# The README's rows, and which of each table's rows is slimskip's default.
HEADLINES = {
    "dense.torch": "lean",
    "dense.keras-graph": "lean",
    "dense.keras-xla": "lean",
    "convert.torchvision": "lean",
    "planning.resnet": "lean",
    "planning.vit": "lean",
    "skips.torch": "lean",
    "decoder.torch": "lean",
    "tiling.torch": "tiled",
}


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


def fill(text: str, found: Results) -> str:
    """A region whose table was not measured is emptied, so that no figure outlives its run."""
    contents = {name: table.markdown() for name, table in found.items()}
    contents |= {"machine": machines(found), "headlines": headlines(found).grid()}
    return REGION.sub(
        lambda at: f"{at[1]}\n{contents.get(at[2], 'Not measured.')}\n\n{at[3]}", text
    )


def machines(found: Results) -> str:
    return "\n".join(f"- {each}." for each in sorted({table.machine for table in found.values()}))


def headlines(found: Results) -> Table:
    rows = []
    for name, ours in HEADLINES.items():
        if table := found.get(name):
            (plain, _), (peak, ratio) = table.points["plain"], table.points[ours]
            sizes = [mebibytes(plain), mebibytes(peak), f"{plain / peak:.1f}x"]
            rows.append([table.title, *sizes, f"{ratio:.2f}", table.cpu])
    return Table("", ["", "Plain MiB", "slimskip MiB", "Smaller by", "Time", "CPU"], rows)
