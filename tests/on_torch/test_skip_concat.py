import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from slimskip.layers.torch.skip_concat import SkipConcat
from tests.reference.skips import plain_concat
from tests.support.comparing import assert_same
from tests.support.on_torch.skip_models import (
    MODES,
    Function,
    assert_like_plain,
    image,
    observe,
    shaken,
)

# How the models that concatenate build one layer, from `wide` channels to `new`.
STYLES = {
    "VoVNet": lambda wide, new: [
        nn.Conv2d(wide, new, 3, padding=1),
        nn.BatchNorm2d(new),
        nn.ReLU(True),
    ],
    "Tiramisu": lambda wide, new: [
        *(
            nn.BatchNorm2d(wide),
            nn.ReLU(True),
            nn.Conv2d(wide, new, 3, padding=1),
            nn.Dropout2d(0.2),
        )
    ],
    "DenseASPP": lambda wide, new: [
        *(nn.ReLU(True), nn.Conv2d(wide, 4, 1), nn.BatchNorm2d(4, momentum=0.0003), nn.ReLU(True)),
        nn.Conv2d(4, new, 3, padding=3, dilation=3),
    ],
    "ESRGAN": lambda wide, new: [nn.Conv2d(wide, new, 3, padding=1), nn.LeakyReLU(0.2, True)],
    "group norm": lambda wide, new: [nn.GroupNorm(1, wide), nn.Dropout(), nn.Conv2d(wide, new, 1)],
    "hidden width": lambda wide, new: [nn.Conv2d(wide, 2 * new, 1), nn.GLU(1)],
}


def make_layers(style, growths, connect):
    layers, wide = [], 3
    for new in growths:
        layers.append(nn.Sequential(*STYLES[style](wide, new)))
        wide = wide + new if connect == "dense" else new
    return layers


@settings(max_examples=50)
@given(
    st.sampled_from(sorted(STYLES)),
    st.lists(st.integers(2, 4), min_size=1, max_size=4),
    st.sampled_from(["dense", "chain"]),
    st.sampled_from(MODES),
    *[st.booleans()] * 4,
)
def test_matches_pairwise_concatenation(
    style, growths, connect, mode, keep_input, new_first, x_learns, channels_last
):
    torch.manual_seed(0)
    options = {"connect": connect, "keep_input": keep_input, "new_first": new_first}
    layer = shaken(SkipConcat(make_layers(style, growths, connect), mode=mode, **options))
    twin = copy.deepcopy(layer)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x = image().contiguous(memory_format=layout).requires_grad_(x_learns)

    def by_hand(x):
        return plain_concat(
            twin.layers,
            x,
            **options,
            call=lambda layer, x: layer(x.clone()),
            concatenate=lambda pieces: torch.cat(pieces, 1),
        )

    for _ in range(2):  # the second call knows the widths
        assert_same(observe(layer, layer, x), observe(twin, by_hand, x))


class Copies(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if function.overloadpacket.__name__ in ("copy_", "cat", "clone", "_to_copy"):
            self.elements += result.numel()
        return result


@pytest.mark.parametrize("mode", ["lean", "fast"])
def test_a_chain_copies_each_output_once(mode):
    layer = SkipConcat(
        [nn.Conv2d(3, 3, 3, padding=1) for _ in range(16)], connect="chain", mode=mode
    )
    x = image().float()
    with Copies() as copies:
        result = layer(x)
    assert copies.elements == result.numel()


def test_a_wrong_guess_of_the_widths_is_corrected():
    layer = shaken(SkipConcat(make_layers("hidden width", [2, 2], "chain"), connect="chain"))
    x, counts = image(), []
    for _ in range(2):
        with Copies() as copies:
            result = layer(x)
        counts.append(copies.elements / result.numel())
    assert counts == [2, 1]


def test_changing_the_result_in_place_raises_in_backward():
    large = image(2, 3, 32, 32)  # of a small one, backward would read a copy
    result = shaken(SkipConcat(make_layers("ESRGAN", [2, 2], "dense")))(large)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.relu_().sum().backward()


def test_copying_hooks_get_each_piece_once():
    layer, saved = shaken(SkipConcat(make_layers("ESRGAN", [2] * 5, "dense"))), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()) or t, lambda t: t
    ):
        result = layer(image())
    assert sum(saved) < result.numel() + image().numel()


@pytest.mark.parametrize("connect", ["dense", "chain"])
def test_layers_may_change_dtype_and_layout(connect):
    layers = [
        Function(lambda x: x[:, :2].transpose(2, 3).sin()),
        Function(lambda x: nn.functional.dropout(x[:, :2].double()).sin()),
        Function(lambda x: x[:, :2].float().sin()),
    ]
    layer = SkipConcat(layers, connect=connect)
    for _ in range(2):
        assert_like_plain(layer, image().float().requires_grad_(), tolerance=1e-6)


def test_the_last_axis():
    layer = shaken(SkipConcat([nn.Linear(3, 2), nn.Linear(5, 4)], axis=-1))
    assert_like_plain(layer, image(2, 6, 3).requires_grad_())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SkipConcat([None]), r"layers\[0\]` must be a `Module`"),
        (lambda: SkipConcat([nn.Tanh()], connect="all"), "`connect` must be one of"),
        (lambda: SkipConcat([nn.Tanh()], keep_input="no"), "True or False"),
        (lambda: SkipConcat([nn.Tanh()], axis=4)(image()), "`axis` must be an axis"),
        (lambda: SkipConcat([nn.Tanh()])([image()]), "takes one tensor"),
        (lambda: SkipConcat([nn.Tanh(), nn.AvgPool2d(2)])(image()), "equal but for axis 1"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=f"(?s){message}.*Received"):
        call()
