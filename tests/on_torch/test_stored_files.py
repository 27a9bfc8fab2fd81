"""What earlier releases stored still opens whole: state dicts, and pickles of whole modules.

The models below describe the files in `layers_version_1`, so neither may change.
"""

from pathlib import Path

import pytest
import torch
from torch import nn
from torchvision.models import DenseNet

import slimskip
from slimskip.layers import torch as slim
from tests.support.on_torch.stored import results

FOLDER = Path(__file__).parent / "layers_version_1"


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell = nn.Embedding(5, 3), nn.GRUCell(3, 3)

    def forward(self, token, state, context):
        state = self.cell(self.embed(token) + context, state)
        return state, state


def unit(channels, out=3):
    return nn.Sequential(nn.Conv2d(channels, out, 1), nn.BatchNorm2d(out), nn.Tanh())


def graph():
    folded = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.AvgPool2d(2))
    edges = [slim.Edge("x", nn.MaxPool2d(2), gated=True), slim.Edge("a", folded, gated=True)]
    joined = [slim.Edge("a", nn.AvgPool2d(2), gated=True), slim.Edge("b")]
    nodes = {
        "out": slim.Node(nn.Conv2d(6, 2, 1), joined, merge="concat"),
        "a": slim.Node(unit(3), [slim.Edge("x")]),
        "b": slim.Node(None, edges),
    }
    return slim.SkipGraph(["x"], ["out"], nodes)


def tied_decoder():
    decoder = slim.Decoder(Step(), nn.Linear(3, 5), segment_steps=2)
    decoder.head.weight = decoder.step.embed.weight
    return decoder


BUILDERS = {
    "DenseBlock": lambda: slim.DenseBlock(3, 2, 2, bottleneck=1, bias=True, mode="fast"),
    "Transition": lambda: slim.Transition(3, 2, activation="leaky_relu"),
    "SkipConcat": lambda: slim.SkipConcat([unit(3, 2), unit(5, 1)], new_first=True),
    "SkipSum": lambda: slim.SkipSum([unit(3), None, nn.Conv2d(3, 3, 1)], gate="softmax"),
    "SkipGraph": graph,
    "Decoder": tied_decoder,
    "converted": lambda: slimskip.convert(DenseNet(2, (1, 1), 2, bn_size=1, num_classes=2)),
}

# These came later. Each file holds the pickled module, its state dict, its arguments and results.
LATER = {
    "LinearCrossEntropy": lambda: slim.LinearCrossEntropy(nn.Linear(3, 5), logit_soft_cap=2.0),
    "Recompute": lambda: slim.Recompute(nn.Sequential(unit(3), unit(3), unit(3)), max_bytes="1MiB"),
    "budget": lambda: slimskip.convert(nn.Sequential(unit(3), unit(3)), max_bytes="1MiB"),
    "capped_decoder": lambda: slim.Decoder(Step(), nn.Linear(3, 5), logit_soft_cap=2.0),
}


def assert_stored_results(name, model):
    sample = torch.load(FOLDER / "samples.pt")[name]
    actual = results(model, sample["arguments"])
    torch.testing.assert_close(actual, sample["results"], rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", BUILDERS)
def test_a_state_dict_of_the_first_release_still_loads(name):
    stored, model = torch.load(FOLDER / "state_dicts.pt")[name], BUILDERS[name]().double()
    assert list(model.state_dict()) == list(stored)
    model.load_state_dict(stored)
    assert_stored_results(name, model)


@pytest.mark.parametrize("name", BUILDERS)
def test_a_pickled_module_of_the_first_release_still_loads(name):
    model = torch.load(FOLDER / f"{name}.pt", weights_only=False)
    assert repr(model) == repr(BUILDERS[name]())
    assert_stored_results(name, model)


def test_a_pickled_converted_model_is_still_lean():
    model = torch.load(FOLDER / "converted.pt", weights_only=False)
    paths = [finding.path for finding in slimskip.conversion.report(model).findings]
    assert paths == ["grouped", "fused", "fused", "fused"]


@pytest.mark.parametrize("name", LATER)
def test_later_modules_still_load(name):
    stored, built = torch.load(FOLDER / f"{name}.pt", weights_only=False), LATER[name]().double()
    built.load_state_dict(stored["state_dict"])
    for model in (stored["module"], built):
        torch.testing.assert_close(results(model, stored["arguments"]), stored["results"])


@pytest.mark.parametrize("name", ["Recompute", "budget"])
def test_a_pickled_budget_still_holds(name):
    model = torch.load(FOLDER / f"{name}.pt", weights_only=False)["module"]
    with pytest.raises(slimskip.BudgetError, match=f"Received: max_bytes={2**20} "):
        model(torch.ones(4096, 3, 4, 4, dtype=torch.float64))
