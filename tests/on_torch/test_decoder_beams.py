"""Beam search, against exhaustive search and a search by lists."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from slimskip.layers.torch import Decoder
from tests.reference import beams as reference


class Step(nn.Module):
    def __init__(self, embedding):
        super().__init__()
        self.embedding, self.contexts = embedding, set()

    def forward(self, token, state, context):
        self.contexts.add(context["memory"])
        hidden = torch.tanh(state[0] + self.embedding[token] + context["memory"] * context["one"])
        return hidden, (hidden, None, state[2] + 1), hidden


def generate(arrays, **options):
    given = {name: torch.tensor(array) for name, array in arrays.items()}
    head = nn.Linear(reference.WIDTH, reference.CLASSES, bias=False)
    head.weight = nn.Parameter(given["head"].T)
    decoder, start = (
        Decoder(Step(given["embedding"]), head),
        torch.zeros(len(given["state"])).long(),
    )
    nests = (
        (given["state"], None, torch.tensor(0)),
        {"memory": given["context"], "one": torch.ones(1, 1)},
    )
    found = decoder.generate(start, *nests, end_token=reference.END, extras=True, **options)
    assert len(decoder.step.contexts) == 1
    return [each.numpy() for each in found]


@settings(max_examples=40)
@given(st.integers(0, 99), st.integers(1, 5), st.integers(1, 3), st.sampled_from([0.0, 1.0, -0.5]))
def test_narrow_beams_find_what_a_search_by_lists_finds(seed, steps, width, penalty):
    arrays = reference.problem(seed, batch=1 + seed % 3)
    options = {"max_steps": steps, "beams": width, "length_penalty": penalty, "pad_token": -1}
    found = generate(arrays, best=width, **options)
    reference.assert_found(found, arrays, steps, penalty, width, -1)
    best = [each[:, None] for each in generate(arrays, **options)]
    reference.assert_found(best, arrays, steps, penalty, width, -1)


@pytest.mark.parametrize("penalty", [0.0, 1.0])
@pytest.mark.parametrize("seed", range(4))
def test_a_beam_as_wide_as_the_space_is_exhaustive_and_one_beam_is_greedy(seed, penalty):
    arrays = reference.problem(seed)
    found = generate(arrays, max_steps=4, beams=81, best=31, length_penalty=penalty)
    reference.assert_found(found, arrays, 4, penalty, None, reference.END)
    one = generate(arrays, max_steps=4, beams=1, best=1, length_penalty=penalty)
    assert one[0][:, 0].tolist() == generate(arrays, max_steps=4)[0].tolist()


def test_beams_beyond_the_last_sequence_have_no_chance():
    scores = generate(reference.problem(0), max_steps=1, beams=5, best=5)[2]
    assert (scores[:, :3] > -99).all() and (scores[:, 3:] == -torch.inf).all()


class Passes(nn.Module):
    def forward(self, token, state, context):
        return torch.ones(len(token), 2), state


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beams": 0}, "beams"),
        ({"beams": 2, "best": 3}, "best"),
        ({"beams": 2, "sample": True}, "do not sample"),
        ({"beams": 2, "length_penalty": float("nan")}, "length_penalty"),
        ({"beams": 2, "state": torch.zeros(2, 3, 4)}, "first axis"),
        ({"beams": 2, "state": [object()]}, "nest of tensors"),
    ],
)
def test_bad_searches_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=f"{message}.*Received: "):
        Decoder(Passes(), nn.Linear(2, 5)).generate(torch.zeros(3).long(), max_steps=2, **options)
