"""A backend that lacks a feature gives the plain numbers, and every tool says so."""

import typing

import keras
import pytest

import slimskip
from slimskip.backends.interface import Backend, Feature
from slimskip.layers.keras import DenseBlock, Edge, Node, SkipGraph, dispatch, fused
from slimskip.layers.keras.decoding.heads import linear_weights
from tests.support.comparing import assert_same
from tests.support.on_keras import convert_tools
from tests.support.on_keras.every_layer import IMAGES, build

NEEDS = {
    "DenseBlock": "dense",
    "Transition": "dense",
    "SkipConcat": "skips",
    "SkipSum": "skips",
    "SkipGraph": "skips",
    "StepBuffer": "step_buffer",
    "Decoder": "decoder",
    "Recompute": "plan",
}


@pytest.fixture
def remove(monkeypatch):
    def remove(*features):
        monkeypatch.setattr(dispatch, "missed", [])
        for feature in features:
            monkeypatch.setattr(dispatch.backend, feature, None)

    return remove


def test_our_backends_have_every_feature_and_another_has_none():
    other = dispatch._find_backend("jax")
    assert other == Backend("jax")
    for feature in typing.get_args(Feature):
        assert getattr(other, feature) is None and dispatch.shortfall(feature) is None


@pytest.mark.parametrize("name", NEEDS)
def test_a_layer_without_its_feature_warns_and_gives_the_plain_numbers(name, remove):
    lean, plain = build(name), build(name, "plain")
    remove(NEEDS[name])
    expected = plain(IMAGES, training=True)  # and no warning
    with pytest.warns(slimskip.SlimskipWarning, match=f"no `{NEEDS[name]}` feature") as caught:
        assert_same(lean(IMAGES, training=True), expected, 1e-5)
        lean(IMAGES)
    assert sum(each.category is slimskip.SlimskipWarning for each in caught) == 1


def test_an_altered_dense_block_that_cannot_be_recomputed_warns(remove):
    block = DenseBlock(1, 2)
    expected = block(IMAGES)
    block.dense_layers[0].stages[0].conv.autocast = False
    remove("recompute")
    with pytest.warns(slimskip.SlimskipWarning, match="no `recompute` feature"):
        assert_same(block(IMAGES), expected, 1e-5)


@pytest.mark.filterwarnings("ignore:Recomputing saves less")
@pytest.mark.parametrize(
    ("missing", "paths"),
    [
        (["dense", "plan"], ["plain", "plain"]),
        (["dense"], ["planned", "planned"]),
    ],
)
def test_the_report_and_the_profile_say_how_a_converted_model_really_runs(missing, paths, remove):
    def body(x):
        return convert_tools.stage(convert_tools.pairwise(x), 2, activation="gelu")

    plain, x = convert_tools.model_of(body), convert_tools.images(convert_tools.SHAPE)
    lean = slimskip.convert(plain)
    remove(*missing)
    findings = slimskip.conversion.report(lean).findings
    assert [finding.path for finding in findings] == paths
    assert any(f"no `{missing[-1]}` feature" in finding.reason for finding in findings)
    with pytest.warns(slimskip.SlimskipWarning, match=f"no `{missing[-1]}` feature"):
        report = slimskip.profile(lambda: lean(x))
    assert f"no `{missing[-1]}` feature" in " ".join(report.blind_spots)
    assert_same(lean(x), plain(x), 1e-5)


def test_a_dense_block_built_under_a_remat_scope_is_still_fused(monkeypatch):
    calls, run = [], fused.fused_block
    monkeypatch.setattr(fused, "fused_block", lambda *a, **k: calls.append(1) or run(*a, **k))
    with keras.RematScope("full"):
        block = DenseBlock(1, 2)
        block.build(IMAGES.shape)
    block(IMAGES)
    assert calls


@pytest.mark.parametrize("how", ["remat", "autocast"])
def test_every_reader_of_stock_layers_agrees_on_what_alters_one(how):
    def made(kind, *arguments):
        with keras.RematScope("full" if how == "remat" else None):
            return kind(*arguments, autocast=how != "autocast")

    def body(x):
        new = made(keras.layers.Conv2D, 2, 1)(keras.layers.ReLU()(x))
        return convert_tools.pairwise(keras.layers.Concatenate()([x, new]))

    (finding,) = slimskip.conversion.report(convert_tools.model_of(body)).findings
    assert finding.path == "planned" and "`autocast=False` or rematerialisation" in finding.reason
    graph = SkipGraph(["x"], ["y"], {"y": Node(None, [Edge("x", made(keras.layers.Conv2D, 2, 1))])})
    graph(IMAGES)
    assert "x (general)" in graph.summary(None)
    head = made(keras.layers.Dense, 3)
    head.build((None, 2))
    assert linear_weights(head) is None
