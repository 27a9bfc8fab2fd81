"""Reports, files and the command, on allocations that are written out here."""

import json
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slimskip.cli import main
from slimskip.profiling import Allocation, Report, load, profile
from slimskip.profiling.chart import outline

MIB = 2**20


def make(blocks, name="run", **options):
    return Report(name, "torch", "cpu", 10.0, tuple(blocks), **options)


@pytest.fixture
def report():
    return make(
        [
            Allocation(4 * MIB, 1.0, 3.0, "a", "conv2d", "forward", (1, MIB), "float32"),
            Allocation(2 * MIB, 2.0, None, "b", "relu"),
            Allocation(1 * MIB, 4.0, 5.0, "c", "ReluBackward0", "backward"),
        ],
        blind_spots=("something",),
    )


def test_peak_timeline_and_table(report):
    assert (report.peak_bytes, report.peak_seconds) == (6 * MIB, 2.0)
    assert [size // MIB for _, size in report.timeline] == [4, 6, 2, 3, 2]
    assert [(usage.layer, usage.nbytes) for usage in report.at_peak] == [
        ("a", 4 * MIB),
        ("b", 2 * MIB),
    ]
    text = str(report)
    assert "6.0 MiB" in text and "67%  conv2d float32[1, 1048576]" in text
    assert text.count("Advice:") == 1 and "Not seen: something" in text


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(1, 99), st.integers(0, 9), st.integers(0, 9)), min_size=1))
def test_the_peak_is_the_most_alive_at_any_time(blocks):
    report = make(Allocation(size, start, start + life) for size, start, life in blocks)
    alive = [sum(n for n, start, life in blocks if start <= t <= start + life) for t in range(20)]
    assert report.peak_bytes == max(alive) == sum(usage.nbytes for usage in report.at_peak)


def test_thinning_for_the_chart_keeps_a_spike():
    blocks = [Allocation(10, index / 5000, (index + 0.5) / 5000) for index in range(50_000)]
    points = outline(make([*blocks, Allocation(1000, 3.00015, 3.00016)]))
    assert len(points) < 3100 and max(size for _, size in points) == 1000


def test_a_step_without_tensors_is_unknown_and_not_zero(tmp_path):
    report = profile(lambda: bytearray(MIB))
    assert report.peak_bytes is None
    assert "peak unknown" in str(report) and "No tensor allocation" in report.blind_spots[0]
    for suffix in ("html", "png", "json"):
        report.save(tmp_path / f"empty.{suffix}")
    assert json.loads((tmp_path / "empty.json").read_text())["runs"][0]["peak_bytes"] is None


def test_a_file_of_the_first_release_still_opens():
    (run,) = load(Path(__file__).parent / "profile_version_1" / "run.json")
    assert (run.name, run.peak_bytes, len(run.allocations)) == ("first", 8200, 7)
    assert (run.at_peak[0].layer, run.allocations[0].shape) == ("1", (16, 64))
    assert run.advice.startswith("No pattern that slimskip removes stands out.")


def test_json_round_trip(report, tmp_path):
    other = make([Allocation(5, 0.0)], "other", kept_graph=True)
    report.overlay(other).save(tmp_path / "runs.json")
    assert load(tmp_path / "runs.json") == [report, other]


@pytest.mark.parametrize("content", ["", "[]", '{"format": "x"}', "[" * 100_000])
def test_load_refuses_other_files(content, tmp_path):
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(ValueError, match="Expected a profile"):
        load(tmp_path / "bad.json")


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes).get("class")))
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_in_a_self_contained_page(report, tmp_path):
    name = '</title><img src=x onerror="alert(1)"><script>&amp; $x_$ \x1b[2J'
    odd = make(
        [Allocation(MIB, 1.0, None, name, name, "forward", (1,), name)], name, blind_spots=(name,)
    )
    both = report.overlay(odd)
    both.save(tmp_path / "page.html")
    both.save(tmp_path / "picture.png")
    for page in Page((tmp_path / "page.html").read_text()), Page(both._repr_html_()):
        assert name in page.text and page.tags.count(("path", "timeline")) == 2
        assert not {tag for tag, _ in page.tags} & {"img", "script", "link", "iframe"}
        assert not page.attributes & {"src", "href", "onerror"}
    assert "\x1b" not in str(odd)


def test_the_picture_has_a_curve_for_each_run(report, tmp_path):
    from PIL import Image

    report.overlay(make([Allocation(MIB, 1.0)])).save(tmp_path / "both.png")
    with Image.open(tmp_path / "both.png") as image:
        counts = {colour: count for count, colour in image.convert("RGB").getcolors(2**24)}
    assert counts[0xD5, 0x5E, 0x00] > 500 and counts[0x00, 0x72, 0xB2] > 500


def test_bad_arguments(report, tmp_path, monkeypatch):
    with pytest.raises(TypeError, match="callable"):
        profile(3)
    with pytest.raises(ValueError, match="warmup"):
        profile(print, warmup=-1)
    with pytest.raises(RuntimeError, match="already recording"):
        profile(lambda: profile(print))
    with pytest.raises(ValueError, match="from 1 to 8"):
        report.overlay(*[report] * 8)
    with pytest.raises(ValueError, match=r"\.png, \.json or \.html"):
        report.save(tmp_path / "report.pdf")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ModuleNotFoundError, match=r"slimskip\[plot\]"):
        report.save(tmp_path / "report.png")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("sys.exit(3)", 3), ("1 / 0", 1)])
def test_the_command_runs_a_script_as_python_would(ending, status, tmp_path, capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "neighbour", raising=False)
    (tmp_path / "neighbour.py").write_text("VALUE = 7")
    script = tmp_path / "script.py"
    script.write_text(
        f"import sys, neighbour\nprint(__name__, neighbour.VALUE, sys.argv[1:])\n{ending}"
    )
    saved = tmp_path / "run.json"
    assert main(["profile", "-o", str(saved), str(script), "-o", "a b"]) == status
    assert "__main__ 7 ['-o', 'a b']" in capsys.readouterr().out
    assert load(saved)[0].name == "script.py"


def test_the_command_checks_its_files_before_it_runs_the_script(tmp_path, capsys):
    script = tmp_path / "script.py"
    script.write_text("print('ran')")
    assert main(["profile", "-o", str(script), str(script)]) == 1
    assert main(["profile", "--against", str(script), str(script)]) == 1
    assert main(["profile", str(tmp_path / "missing.py")]) == 1
    assert capsys.readouterr().out == "" and script.read_text() == "print('ran')"
