from slimskip.backends.algorithms.generation import Generation
from slimskip.layers import torch as slim
from tests.support.api_page import differences


def test_the_reference_has_every_name_as_the_code_has_it():
    assert differences(slim, [Generation]) == {}
