"""Shapes and options of dense layers, drawn alike for both front ends."""

from hypothesis import strategies as st


@st.composite
def shapes(draw):
    """(batch, channels, *spatial)"""
    dims = draw(st.sampled_from([2, 1, 3]))
    sizes = st.integers(2, {1: 40, 2: 19, 3: 5}[dims])
    return (draw(st.integers(1, 3)), draw(st.integers(1, 7)), *(draw(sizes) for _ in range(dims)))


@st.composite
def stage_options(draw):
    options = {"bias": draw(st.booleans()), "norm": draw(st.sampled_from(["batch", "batch", None]))}
    if draw(st.booleans()):
        options |= {"activation": "leaky_relu", "negative_slope": 0.25}
    return options


@st.composite
def block_options(draw, dims):
    return draw(stage_options()) | {
        "num_layers": draw(st.sampled_from([2, 1, 3])),
        "growth_rate": draw(st.sampled_from([3, 1, 4])),
        "bottleneck": draw(st.sampled_from([2, None, 1])),
        "kernel_size": draw(st.tuples(*[st.sampled_from([3, 1, 2])] * dims)),
        "dilation": draw(st.tuples(*[st.sampled_from([1, 1, 2])] * dims)),
        "keep_input": draw(st.sampled_from([True, True, False])),
        "dropout": draw(st.sampled_from([0.0, 0.0, 0.25])),
    }
