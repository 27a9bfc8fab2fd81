"""The recipes of docs/recipes.md, each run as it stands and with slimskip taken out."""

import contextlib
import re

import numpy as np

import slimskip
from tests.support.doc_blocks import RECIPES, blocks_in


def recipes_for(framework):
    """{title: (the code that its section shares, its own code)}"""
    found = {}
    for section in re.split(r"^## ", RECIPES.read_text("utf-8"), flags=re.M):
        opening, *recipes = re.split(r"^### ", section, flags=re.M)
        for recipe in recipes:
            *shared, (kind, own) = blocks_in(opening + recipe)
            if kind == framework:
                found[recipe.partition("\n")[0]] = "".join(code for _, code in shared), own
    return found


def run(recipe):
    """The peak of the recipe's own code, and the names that it leaves."""
    shared, own = recipe
    names = {"__name__": "__main__"}
    exec(shared, names)
    return slimskip.profile(lambda: exec(own, names)).peak_bytes, names


def take_slimskip_out(monkeypatch):
    monkeypatch.setattr(slimskip, "convert", lambda model, **_: model)
    monkeypatch.setattr(slimskip, "recompute", contextlib.nullcontext)
    monkeypatch.setattr(slimskip, "tiled", lambda model, x, **_: model(x))


def relative_error(found, expected):
    found, expected = (np.concatenate([x.ravel() for x in each]) for each in (found, expected))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
