"""Writing results as pages: into a new folder, or into the docs' marked regions."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from benchmarks import plot, results
from benchmarks.harness import ROOT
from benchmarks.results import Results
from benchmarks.tables import RACE_COLUMNS, Table, mebibytes, saving, side_by_side

RESULTS = ROOT / "docs" / "benchmarks.json"
PICTURE = ROOT / "docs" / "memory-and-time.png"
PAGES = [ROOT / "README.md", ROOT / "docs" / "benchmarks.md"]
REGION = re.compile(r"(<!-- figures: ([^\n]+) -->\n).*?(<!-- end -->)", re.S)

PLOTTED = ["dense.torch", "planning.resnet", "slabs.basic"]
# The README's rows: a family, its stock remedy, and our way of running it.
HEADLINES = {
    "dense.torch": ("DenseNet-BC-100", "`checkpoint`", "lean"),
    "planning.resnet": ("ResNet-50", "`checkpoint`", "lean"),
    "planning.unet": ("U-Net++", "`checkpoint`", "lean"),
    "slabs.basic": ("3-D U-Net, under a budget", "`checkpoint`", "slabs"),
    "planning.keras-unet": ("U-Net in Keras", "`keras.remat`", "lean"),
    "planning.esrgan": ("ESRGAN", "`checkpoint`", "lean"),
    "planning.vit": ("Transformer (ViT-tiny)", "`checkpoint`", "lean"),
    "skips.torch": ("Skip graph", "`checkpoint`", "lean"),
    "decoder.torch": ("Attention decoder", "hand-built", "lean"),
    "loss.torch": ("Smoothed loss over 32,000 classes", "`linear_cross_entropy`", "lean"),
}
# The README's rows for the whole process.
PROCESSES = ["process.dense", "process.resnet", "process.vit"]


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
    return REGION.sub(lambda at: f"{at[1]}\n{_contents(at[2].split(), found)}\n\n{at[3]}", text)


def _contents(names: list[str], found: Results) -> str:
    """A table that was not measured is left out, so that no figure outlives its run."""
    if names == ["machine"]:
        return machines(found)
    if names == ["headlines"]:
        return headlines(found)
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


def headlines(found: Results) -> str:
    rows, cpus = [], set()
    for name, (family, peer, ours) in HEADLINES.items():
        if table := found.get(name):
            plain = mebibytes(table.points["plain"][0])
            rows.append([family, plain, saving(table, ours), saving(table, peer), peer])
            cpus.add(table.cpu)
    grid = Table("", ["", "Plain MiB", "slimskip", "Stock remedy", "Which is"], rows).grid()
    return f"{grid}\n\nThese were measured on one thread of {' or '.join(sorted(cpus))}."
