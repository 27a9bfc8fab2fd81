"""docs/api.md has every public name of the tools, as the code has it."""

import argparse
import re
import typing

import numpy as np
import pytest

import slimskip
import slimskip.storage
import slimskip.tiling
from slimskip import conversion, profiling
from slimskip.cli import build_parser
from tests.support import api_page
from tests.support.api_page import PAGE, differences, entries, public
from tests.support.doc_blocks import PAGES

ROOT = PAGE.parents[1]


def test_the_front_door(tmp_path):
    slimskip.write_shards({"x": np.zeros(2)}, tmp_path, 1)
    loader = slimskip.ShardLoader(tmp_path, 1)
    assert differences(slimskip, [slimskip.SlimskipWarning, slimskip.BudgetError], [loader]) == {}
    assert public(slimskip.storage, []) == public(slimskip.tiling, []) == {}  # they add no name


def test_conversion():
    report, verification = (
        typing.get_type_hints(function)["return"]
        for function in (conversion.report, conversion.verify)
    )
    finding = typing.get_args(typing.get_type_hints(report)["findings"])[0]
    parts = typing.get_type_hints(verification)
    plan = typing.get_args(typing.get_type_hints(report)["plan"])[0]
    results = [plan, report, finding, verification, parts["outputs"], parts["lean"]]
    assert differences(conversion, results) == {}


def test_profiling():
    results = [profiling.Report, profiling.LayerUsage, profiling.Allocation]
    assert differences(profiling, results) == {}


@pytest.mark.parametrize(
    ("old", "new", "names"),
    [
        ("`save(obj, path)`", "`write(obj, path)`", {"save", "write"}),
        ("rounds=3", "rounds=4", {"verify"}),
        ("`load(path, *, ", "`load(path, ", {"load"}),
        ("`state_dict()`, ", "", {"ShardLoader.state_dict"}),
    ],
)
def test_a_wrong_page_would_show(old, new, names, tmp_path, monkeypatch):
    before = differences(slimskip, [slimskip.SlimskipWarning])
    monkeypatch.setattr(api_page, "PAGE", tmp_path / "api.md")
    api_page.PAGE.write_text(PAGE.read_text("utf-8").replace(old, new), "utf-8")
    assert differences(slimskip, [slimskip.SlimskipWarning]).keys() - before.keys() == names


def test_commands():
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    usages = [" ".join(each.format_usage().split()[1:]) for each in commands.choices.values()]
    assert [span for _, span in entries("Commands")] == [u.replace(" [-h]", "") for u in usages]


def test_environment_variables():
    files = [*(ROOT / "scripts").iterdir()]
    files += [f for top in ("slimskip", "layers", "backends") for f in (ROOT / top).rglob("*.py")]
    text = "".join(each.read_text("utf-8") for each in files)
    read = {*re.findall(r"\bSLIMSKIP_\w+", text), *re.findall(r'environ[.\w]*[(\[]"(\w+)"', text)}
    listed = {span for _, span in entries("Environment variables")}
    assert read <= listed
    assert all(name in text for name in listed)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)
    links = re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose)
    assert links
    for name, anchor in links:
        text = (page.parent / (name or page.name)).read_text("utf-8", "replace")
        headings = re.findall(r"^#+ (.*)", text, re.M)
        anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
        assert anchor in ["", *anchors], name
