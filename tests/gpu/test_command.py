"""The GPU command keeps what a part has found, however the part ends. This needs no GPU."""

import time
import types

import pytest

from benchmarks.gpu import catalogue, running


def part_that_ends_with(statement, folder):
    path = folder / "test_part.py"
    path.write_text(f"import os, time\ndef test_first(): pass\ndef test_second(): {statement}\n")
    return f"testing:run {path}"


@pytest.mark.parametrize(
    ("statement", "status"), [("pass", "passed"), ("1 / 0", "failed"), ("os._exit(9)", "failed")]
)
def test_a_part_keeps_its_figures(tmp_path, statement, status):
    *_, outcome = running.follow(part_that_ends_with(statement, tmp_path), 100, False)
    assert (outcome["status"], outcome["figures"][0]["outcome"]) == (status, "passed")


def test_figures_arrive_before_a_part_is_killed_for_time(tmp_path, monkeypatch):
    skipped = 0
    clock = types.SimpleNamespace(monotonic=lambda: time.monotonic() + skipped, sleep=time.sleep)
    monkeypatch.setattr(running, "time", clock)
    statuses = []
    for outcome in running.follow(part_that_ends_with("time.sleep(200)", tmp_path), 100, False):
        if outcome["figures"]:
            skipped = 100
            statuses.append(outcome["status"])
    assert (statuses[0], statuses[-1]) == ("running", "ran out of time")


def test_pieces_are_chosen_by_number_or_name_and_parts_by_name():
    first, *_ = pieces = list(catalogue.PIECES.values())
    assert catalogue.select([]) == pieces
    assert catalogue.select(["1", "convert", first[1].name]) == [first, first, [first[1]]]
    with pytest.raises(ValueError, match="Received: 0"):
        catalogue.select(["1", "0"])
