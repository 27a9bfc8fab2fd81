"""The benchmark command's arithmetic and files, and that the docs show what it measured."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks import __main__ as command
from benchmarks import capacity, catalogue, harness, headlines, pages, results, tables
from benchmarks.harness import ROOT
from benchmarks.tables import Table, race_table

PEAKS = {"plain": 100.0, "peer": 5.0, "lean": 10.0}
SAMPLES = {"plain": [1.0, 2.0, 4.0], "peer": [0.5, 1.0, 3.0], "lean": [1.5, 1.0, 5.0]}


def example(title="A race"):
    return race_table(title, PEAKS, SAMPLES)


def test_a_race_divides_round_by_round_and_lets_a_peer_win():
    assert example().markdown().splitlines()[2:] == [
        "| | Peak MiB | Smaller by | Step ms | Time | Middle half |",
        "|---|--:|--:|--:|--:|--:|",
        "| plain | 100 | 1.0x | 2000 | 1.00 | |",
        "| peer | **5.0** | 20.0x | 1000 | **0.50** | 0.50–0.62 |",
        "| lean | 10 | 10.0x | 1500 | 1.25 | 0.88–1.38 |",
    ]


def test_only_marked_regions_change_and_no_figure_outlives_its_run():
    region = "<!-- figures: {} -->\nold\n<!-- end -->".format
    table = Table(r"\1 stays text", ["a"], [["b"]])
    text = pages.fill(f"before\n{region('x')}\nbetween\n{region('y')}\n", {"x": table})
    assert text == (
        f"before\n<!-- figures: x -->\n\n{table.markdown()}\n\n<!-- end -->\n"
        "between\n<!-- figures: y -->\n\n\n\n<!-- end -->\n"
    )


def test_races_in_one_region_share_a_table():
    other = race_table("B", {"plain": 8.0, "fast": 2.0}, {"plain": [2.0], "fast": [3.0]})
    text = pages.fill("<!-- figures: a b -->\n<!-- end -->", {"a": example("A"), "b": other})
    assert text.splitlines()[2:-2] == [
        "| | Plain MiB | peer | lean | fast |",
        "|---|--:|--:|--:|--:|",
        "| A | 100 | 20.0x at 0.50 | 10.0x at 1.25 | |",
        "| B | 8.0 | | | 4.0x at 1.50 |",
    ]


@pytest.mark.parametrize(
    ("rivals", "strongest"),
    [
        ({"small": (10, 2.0), "quick": (11, 0.5)}, "small"),
        ({"small": (10, 2.0), "as small": (10.4, 1.5), "quick": (11, 0.5)}, "as small"),
        ({"useless": (100, 1.1)}, "plain"),
    ],
)
def test_a_headline_stands_beside_the_smallest_peer_and_of_equals_the_fastest(rivals, strongest):
    points = {"plain": (100, 1.0), **rivals, "lean": (5, 1.25), "fast": (8, 0.9)}
    found = {"planning.unet": Table("", [], [], points)}
    peak, time = points[strongest]
    peer = f"{100 / peak:.1f}x at {time:.2f} | {strongest}"
    assert f"| U-Net++ | 100 | 20.0x at 1.25 | `convert` | {peer} |" in headlines.headlines(found)
    cells = f"100 MiB | {peak:.0f} MiB, {time:.2f} | **5.0 MiB**, 1.25"
    assert headlines.first_screen(found).endswith(f"| U-Net++ | {cells} |")


@pytest.mark.parametrize(
    ("need", "power", "most_tries"),
    [
        (lambda size: 100 + size, 1, 6),
        (lambda size: 100 + size**3 / 900, 3, 6),
        (lambda size: 100 + size**2 / 50, 1, 8),
        (lambda size: 990 - size if size <= 64 else 2000, 3, 8),  # as under a budget
        (lambda size: 1001 + size, 1, 3),
    ],
)
def test_the_search_finds_the_largest_size_in_few_tries(need, power, most_tries):
    tried = []
    found = capacity.largest(lambda size: tried.append(size) or need(size), 1000, 8, 32, power)
    assert found == max(size for size in range(0, 2000, 8) if not size or need(size) <= 1000)
    assert found + 8 in tried and len(tried) <= most_tries


def filling(mebibytes):
    """A case that must not inherit the allocator's settings."""
    assert "MALLOC_MMAP_THRESHOLD_" not in os.environ
    return lambda: b"x" * (mebibytes << 20)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_each_rival_of_the_whole_process_grows_on_its_own(monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    sizes = {"large": 90, "small": 20}
    cases = {
        name: harness.Case(f"{__name__}:filling", {"mebibytes": sizes[name]}) for name in sizes
    }
    peaks, samples = harness.process_figures(cases, rounds=2)
    assert peaks == pytest.approx(sizes, abs=5)
    assert [len(each) for each in samples.values()] == [2, 2]


@pytest.fixture
def measured(monkeypatch):
    def broken():
        raise RuntimeError("no compiler")

    def race(name):
        return lambda: tables.race(name, dict.fromkeys(PEAKS))

    races = {"broken": broken, "a": race("dense.a"), "b": race("skips.b")}
    monkeypatch.setattr(catalogue, "_tables_of", lambda topic: races)
    monkeypatch.setattr(
        tables, "tensor_figures", lambda cases, rounds: ({x: PEAKS[x] for x in cases}, SAMPLES)
    )
    monkeypatch.setattr(command, "table_names", lambda: ["dense.broken", "dense.a", "skips.b"])
    monkeypatch.setattr(command, "measure", catalogue._measure_here)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.usefixtures("measured")
class TestCommand:
    def test_a_failed_table_is_reported_and_the_rest_are_written(self, tmp_path, capsys):
        assert command.main(["dense", "--output", str(tmp_path / "new")]) == 1
        assert "dense.broken failed: no compiler" in capsys.readouterr().err
        table = replace(example("dense.a"), machine=results.describe_machine())
        assert results.read(tmp_path / "new/results.json") == {"dense.a": table}
        assert table.markdown() in (tmp_path / "new/tables.md").read_text()
        assert (tmp_path / "new/memory-and-time.png").read_bytes().startswith(b"\x89PNG")

    def test_the_readmes_tables_are_measured_by_default(self, tmp_path, monkeypatch):
        monkeypatch.setattr(pages, "README", tmp_path / "README.md")
        pages.README.write_text("<!-- figures: headlines -->\n<!-- end -->")
        monkeypatch.setattr(headlines, "HEADLINES", {"skips.b": headlines.Headline("Skips")})
        for flags, names in [([], ["skips.b"]), (["--all"], ["dense.a", "skips.b"])]:
            command.main([*flags, "--output", str(folder := tmp_path / f"run{flags}")])
            assert [*results.read(folder / "results.json")] == names

    def test_bad_arguments_are_refused_before_anything_is_written(self, tmp_path, capsys):
        for arguments, message in [
            (["dens"], "Received: dens"),
            (["--output", str(tmp_path)], "must be a new one"),
        ]:
            with pytest.raises(SystemExit):
                command.main(arguments)
            assert message in capsys.readouterr().err
        assert not list(tmp_path.iterdir())

    def test_a_table_from_another_machine_names_it(self, tmp_path, monkeypatch):
        page, regions = tmp_path / "page.md", ["machine", "old", "older skips.b"]
        page.write_text("".join(f"<!-- figures: {x} -->\n<!-- end -->" for x in regions))
        monkeypatch.setattr(pages, "PAGES", [page])
        monkeypatch.setattr(pages, "RESULTS", tmp_path / "results.json")
        monkeypatch.setattr(results, "describe_machine", lambda: "this CPU; 2 cores")
        stored = {x: replace(example(x), machine="that CPU; 4 cores") for x in ("old", "older")}
        results.write(stored, pages.RESULTS)
        assert command.main(["skips", "--update-docs"]) == 0
        machines, usual, mixed, _ = page.read_text().split("<!-- end -->")
        assert "1. that CPU; 4 cores.\n2. this CPU; 2 cores." in machines
        assert "| old |" in usual
        assert "| older |" in mixed and "| skips.b<sup>2</sup> |" in mixed

    def test_compiled_rivals_can_be_left_out(self, tmp_path, monkeypatch):
        monkeypatch.setitem(PEAKS, "compiled peer", 4.0)
        monkeypatch.setitem(SAMPLES, "compiled peer", SAMPLES["peer"])
        for flags, count in [(["--no-compile"], 3), ([], 4)]:
            command.main(["skips", *flags, "--output", str(folder := tmp_path / f"run{count}")])
            assert [*results.read(folder / "results.json")["skips.b"].points] == [*PEAKS][:count]


def test_the_docs_show_every_measured_table_as_it_was_measured():
    listing = "from benchmarks.catalogue import table_names; print(*table_names())"
    names = subprocess.check_output([sys.executable, "-c", listing], cwd=ROOT, text=True).split()
    found = results.read(pages.RESULTS)
    for page in pages.PAGES:
        text = page.read_text(encoding="utf-8")
        assert pages.fill(text, found) == text, f"{page.name} was edited inside a marked region"
    assert set(found) == set(names) == set().union(*map(pages.tables_in, pages.PAGES))
    assert {*pages.PLOTTED} <= pages.tables_in(pages.README)
