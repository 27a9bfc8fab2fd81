"""Finding the least budget of a torch model."""

import copy

import pytest

from slimskip import BudgetError, convert


def least_budget(model, x, **options):
    """A copy runs, so that no statistics move."""
    with pytest.raises(BudgetError) as refusal:
        convert(copy.deepcopy(model), max_bytes=1, **options)(x)
    return refusal.value.least_bytes
