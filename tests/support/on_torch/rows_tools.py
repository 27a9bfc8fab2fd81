"""Small models whose wide tensors are cut up as a large one's would be."""

import contextlib
from unittest import mock

import torch
from torch import nn

from slimskip.backends.algorithms.rows import choice, program
from slimskip.backends.torch.rows import nodes, step

BATCH, STEPS, WIDTH, CLASSES = 3, 7, 4, 40


@contextlib.contextmanager
def always_cut(cut=True):
    """Into chunks of five rows. With `cut=False` products are deferred, and then made whole."""
    with (
        mock.patch.multiple(choice, LEAST_BYTES=0, LEAST_CLASSES=CLASSES),
        mock.patch.multiple(choice.Choices, guess=lambda *_: cut),
        mock.patch.object(choice.Choices, "settle", _choose_all(cut)),
        mock.patch.object(program, "chunk_rows_at", lambda *_, **__: 5),
        mock.patch.object(step, "chunk_rows_at", lambda *_, **__: 5),
    ):
        yield


def _choose_all(cut):
    return lambda self, chains, *_: self.choose({x for each in chains for x in each.sites}, cut)


@contextlib.contextmanager
def tensors_made():
    """Gives a list that gets the width of each deferred tensor that is made after all."""
    widths, run = [], nodes._run

    def spy(memory, alone):
        widths.append(memory.node.width)
        run(memory, alone)

    with mock.patch.object(nodes, "_run", spy):
        yield widths


class LanguageModel(nn.Module):
    """`finish(model, logits)` stands for a loss inside the model."""

    def __init__(self, finish=None, tied=False):
        super().__init__()
        self.embed, self.mix = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head, self.finish = nn.Linear(WIDTH, CLASSES), finish
        self.scale = nn.Parameter(torch.tensor(1.5))
        if tied:
            self.head.weight = self.embed.weight

    def features(self, tokens):
        return self.mix(self.embed(tokens)).tanh()

    def forward(self, tokens):
        logits = self.head(self.features(tokens))
        return logits if self.finish is None else self.finish(self, logits)


def tokens(seed=0):
    return torch.randint(CLASSES, (BATCH, STEPS), generator=torch.Generator().manual_seed(seed))
