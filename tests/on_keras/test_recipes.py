import keras
import pytest

from tests.support.recipes import recipes_for, relative_error, run, take_slimskip_out

RECIPES = recipes_for("keras")


def peak_and_momenta(recipe):
    """The optimiser's momenta are sums of the gradients of all steps."""
    keras.utils.set_random_seed(0)
    peak, names = run(recipe)
    state = names["model"].optimizer.variables
    return peak, [each.numpy() for each in state if "momentum" in each.path]


@pytest.mark.slow
@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe_gives_plain_gradients_in_less_memory(title, monkeypatch):
    peak, momenta = peak_and_momenta(RECIPES[title])
    take_slimskip_out(monkeypatch)
    plain_peak, expected = peak_and_momenta(RECIPES[title])
    assert relative_error(momenta, expected) < 1e-3
    assert peak < 0.7 * plain_peak
