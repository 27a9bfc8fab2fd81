"""Finding the least budget of a torch model, on any number of threads."""

import contextlib
import copy

import pytest
import torch

from slimskip import BudgetError, convert


def least_budget(model, x, **options):
    """A copy runs, so that no statistics move."""
    with pytest.raises(BudgetError) as refusal:
        convert(copy.deepcopy(model), max_bytes=1, **options)(x)
    return refusal.value.least_bytes


@contextlib.contextmanager
def on_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
