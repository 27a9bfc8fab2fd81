"""`benchmarks.plans` reports what changed and nothing else, for the library that was asked for."""

import subprocess
import sys

import pytest

import slimskip
from benchmarks.plans import libraries
from benchmarks.plans.comparing import ROUGH_PEAK, changes

RECORD = {"measured peak": 2000, "recomputed": 0.5, "slabs": "", "kept because it is sparse": 64}


def test_only_the_figures_that_differ_are_reported():
    changed = RECORD | {"measured peak": 2001, "slabs": "4 up to head"}
    assert changes({"a": RECORD, "b": RECORD}, {"b": changed, "a": dict(RECORD)}) == {
        "b": ["measured peak: 2,000 -> 2,001 bytes (+0.0%)", "slabs: none -> 4 up to head"]
    }


def test_a_figure_that_only_one_side_has_is_a_change():
    old, new = {"recomputed": 0.0, "kept because x": 8}, {"recomputed": 0.25, "kept because y": 8}
    assert changes({"a": old}, {"a": new})["a"] == [
        "recomputed: 0.0 -> 0.25",
        "kept because x: 8 -> none",
        "kept because y: none -> 8",
    ]


@pytest.mark.parametrize(
    ("peak", "differs"), [(950, False), (1050, False), (850, True), (1150, True), (None, True)]
)
def test_a_rough_peak_may_move_a_little(peak, differs):
    assert bool(changes({"a": {ROUGH_PEAK: 1000}}, {"a": {ROUGH_PEAK: peak}})) == differs


def test_a_failure_is_reported_even_if_both_sides_have_it():
    failed = {"failed": "no timm"}
    old = {"mended": failed, "broken": failed, "fine": RECORD, "lost": RECORD}
    assert changes(old, {"mended": RECORD, "broken": failed, "fine": RECORD}) == {
        "mended": ["the old side failed: no timm"],
        "broken": ["the old side failed: no timm", "the new side failed: no timm"],
        "lost": ["the new side failed: it was not run"],
    }


def test_a_library_from_elsewhere_is_refused(tmp_path):
    with pytest.raises(ImportError, match=f"{slimskip.__name__}.* not from the library under test"):
        libraries.check_imported_from(tmp_path)


def test_an_exported_library_is_whole_and_comes_before_the_installed_one(tmp_path):
    libraries.export(None, library := tmp_path / "library")
    script = "import slimskip.layers.checks as module; print(module.__file__)"
    found = subprocess.check_output([sys.executable, "-c", script], cwd=library, text=True)
    assert (library / found.strip()).resolve() == library.resolve() / "layers" / "checks.py"
