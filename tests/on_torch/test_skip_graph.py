import copy
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from slimskip.layers.torch.skip_graph import Edge, Node, SkipGraph
from slimskip.layers.torch.skip_sum import SkipSum
from tests.reference import skips as reference
from tests.support.comparing import assert_same
from tests.support.on_torch.skip_models import (
    MODES,
    Function,
    assert_like_plain,
    image,
    make_adapter,
    observe,
    random_nodes,
    shaken,
    small_graph,
)


def on_a_copy(module, x):
    return module(x.clone())


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.sampled_from(MODES), st.booleans(), st.booleans(), st.booleans())
def test_random_graphs_match_the_plain_loop(seed, mode, x_learns, training, channels_last):
    nodes, outputs = random_nodes(seed)
    graph = shaken(SkipGraph(["x", "y"], outputs, nodes, mode=mode))
    if not training:
        graph.eval()
    x, y = image().requires_grad_(x_learns), image(seed=1)
    if channels_last:
        x, y = (t.contiguous(memory_format=torch.channels_last) for t in (x, y))
    twin, twin_nodes = copy.deepcopy((graph, nodes))

    def by_hand(x, y):
        logits = [] if twin.gate_logits is None else twin.gate_logits
        gates = {
            key: torch.sigmoid(logit) for key, logit in zip(twin.gated_edges, logits, strict=True)
        }
        return reference.plain_loop(
            twin_nodes,
            outputs,
            {"x": x, "y": y},
            gates,
            on_a_copy,
            lambda terms: torch.cat(terms, 1),
        )

    assert_same(observe(graph, graph, x, y), observe(twin, by_hand, x, y))
    with torch.no_grad():
        assert_same(observe(graph, graph, x, y), observe(twin, by_hand, x, y))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("gate", ["sigmoid", "softmax", None])
@pytest.mark.parametrize("one_input", [True, False])
def test_sum_matches_the_formula(mode, gate, one_input):
    torch.manual_seed(0)
    branches = [None, *(make_adapter(kind, (3, 3), 1) for kind in ("fold", "dropout", "in place"))]
    layer = shaken(SkipSum(branches, gate=gate, mode=mode))
    twin = copy.deepcopy(layer)
    inputs = [image(seed=seed).requires_grad_() for seed in range(1 if one_input else 4)]

    def by_hand(*xs):
        logits = twin.gate_logits
        weights = (
            [1] * 4
            if gate is None
            else logits.sigmoid()
            if gate == "sigmoid"
            else logits.softmax(0)
        )
        triples = zip(weights, twin.branches, xs * 4, strict=False)
        return sum(w * (x if branch is None else branch(x.clone())) for w, branch, x in triples)

    found = observe(layer, lambda *xs: layer(xs[0] if one_input else xs), *inputs)
    assert_same(found, observe(twin, by_hand, *inputs))


@pytest.mark.parametrize("mode", MODES)
def test_passed_gates_are_shared_between_cells_and_learn(mode):
    cells = [
        shaken(SkipSum([None, nn.Conv2d(3, 3, 3, padding=1)], gate=None, mode=mode)) for _ in "ab"
    ]
    alphas, x = image(2).requires_grad_(), image()
    found = expected = x
    for cell in cells:
        weights = alphas.softmax(0)
        found = cell(found, gates=weights)
        expected = weights[0] * expected + weights[1] * cell.branches[1](expected)
    assert "gate_logits" not in cells[0].state_dict()
    gradients = [
        torch.autograd.grad(y.square().sum(), alphas, retain_graph=True) for y in (found, expected)
    ]
    assert_same(*gradients)
    assert_same(cells[0](x, gates=[0.1, 0.0]), 0.1 * x)


@pytest.mark.parametrize("mode", MODES)
def test_graph_gates_can_be_listed_and_passed(mode):
    graph = SkipGraph(
        ["x", "y"], ["s"], {"s": Node(None, [Edge("x", gated=True), Edge("y")])}, mode=mode
    )
    assert graph.gated_edges == [("x", "s")]
    assert {key: gate.item() for key, gate in graph.gates().items()} == {("x", "s"): 0.5}
    x, y, gate = image(), image(seed=1), image(1).requires_grad_()
    assert_same(graph(x, y, gates={("x", "s"): 3.0}), 3 * x + y)
    graph(x, y, gates={("y", "s"): gate}).sum().backward()
    assert_same(gate.grad, y.sum()[None])
    with pytest.raises(ValueError, match=r"\(source, node\) of an edge.*'z'"):
        graph(x, y, gates={("z", "s"): gate})
    with pytest.raises(ValueError, match="edge 'y' -> 's' must be one number"):
        graph(x, y, gates={("y", "s"): image(2)})


@pytest.mark.parametrize("mode", MODES)
def test_a_sum_owns_its_result_and_promotes_like_addition(mode):
    x = image()
    SkipSum([None], gate=None, mode=mode)(x).zero_()
    assert_same(x, image())
    mixed = SkipSum([None, None], mode=mode)([x.float(), x])
    assert_same(mixed, (x.float() + x) / 2)


def conv_norm_pool(dims=2, norm=None, pool=None, **conv):
    conv = getattr(nn, f"Conv{dims}d")(3, 2, **{"kernel_size": 1, **conv})
    norm = getattr(nn, f"BatchNorm{dims}d")(2, **(norm or {}))
    return nn.Sequential(conv, norm, pool or getattr(nn, f"AvgPool{dims}d")(2))


class NormThenRelu(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


@pytest.mark.parametrize(
    ("path", "dims", "make"),
    [
        ("folded", 1, lambda: conv_norm_pool(1)),
        ("folded", 3, lambda: conv_norm_pool(3, pool=nn.AvgPool3d((1, 2, 2)))),
        ("folded", 2, lambda: conv_norm_pool(bias=False, norm={"affine": False})),
        ("folded", 2, lambda: conv_norm_pool(norm={"momentum": None, "eps": 0.1})),
        ("folded", 2, lambda: conv_norm_pool(norm={"track_running_stats": False}).eval()),
        ("folded", 2, lambda: conv_norm_pool(pool=nn.AvgPool2d(3, 1))),
        ("folded", 2, lambda: conv_norm_pool(pool=nn.AdaptiveAvgPool2d(3))),
        (
            "folded",
            2,
            lambda: nn.Sequential(nn.Conv2d(3, 2, 1), nn.AvgPool2d(2), nn.BatchNorm2d(2)),
        ),
        ("general", 2, lambda: conv_norm_pool(pool=nn.AvgPool2d(3, 2, padding=1))),
        ("general", 2, lambda: conv_norm_pool(pool=nn.AvgPool2d(2, divisor_override=3))),
        ("general", 2, lambda: conv_norm_pool(pool=nn.AvgPool2d(2, ceil_mode=True))),
        ("general", 2, lambda: conv_norm_pool(pool=nn.MaxPool2d(2))),
        ("general", 2, lambda: conv_norm_pool(stride=2)),
        ("general", 2, lambda: conv_norm_pool(padding=1)),
        ("general", 2, lambda: nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 3, 1))),
        ("general", 2, lambda: nn.Sequential(nn.Conv2d(3, 2, 1), NormThenRelu(2))),
        ("general", 2, lambda: nn.utils.parametrizations.spectral_norm(nn.Conv2d(3, 2, 1))),
    ],
)
def test_each_adapter_takes_its_path_and_matches(path, dims, make):
    graph = shaken(SkipGraph(["x"], ["a"], {"a": Node(None, [Edge("x", make(), gated=True)])}))
    assert f"x ({path}, gated)" in graph.summary(None)
    x = image(2, 3, *[5] * dims).requires_grad_()
    assert_like_plain(graph, x, lambda graph, x: graph(x) * graph(x * 2))


def test_the_fold_runs_no_norm_and_chunks_large_sources(monkeypatch):
    layer = shaken(SkipSum([conv_norm_pool()]))
    x = image(2, 3, 250, 190).requires_grad_()
    assert_like_plain(layer, x)
    monkeypatch.setattr(nn.functional, "batch_norm", None)
    layer(x).sum().backward()


@pytest.mark.parametrize("common", ["mean", "variation"])
def test_the_fold_is_as_accurate_as_plain_float32_when_channels_share_a_large_part(common):
    torch.manual_seed(0)
    adapter = nn.Sequential(nn.Conv2d(8, 4, 1), nn.BatchNorm2d(4), nn.AvgPool2d(2))
    conv = adapter[0].requires_grad_(False)
    conv.weight -= conv.weight.mean(1, keepdim=True)  # cancels what the channels share
    x = torch.randn(4, 8, 16, 16) + 3000 * (1 if common == "mean" else torch.randn(4, 1, 16, 16))
    expected, _, _ = reference.adapter(
        x.permute(0, 2, 3, 1).numpy(),
        conv.weight.flatten(1).numpy(),
        conv.bias.numpy(),
        1,
        0,
        1e-5,
        2,
    )
    errors = {}
    for mode in ("lean", "plain"):
        found = SkipSum([adapter], gate=None, mode=mode)(x).detach().permute(0, 2, 3, 1)
        errors[mode] = np.abs(found.numpy() - expected).max()
    assert errors["lean"] < 4 * errors["plain"] < 0.02


def test_a_norm_that_two_paths_share_is_updated_in_order():
    norm = nn.BatchNorm2d(3)
    branches = [nn.Sequential(nn.Conv2d(3, 3, size, padding="same"), norm) for size in (1, 3, 1)]
    assert_like_plain(shaken(SkipSum(branches)), image().requires_grad_())


def test_one_value_a_channel_is_refused_as_in_plain_code():
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        SkipSum([make_adapter("fold", (3, 3), 1)])(torch.ones(1, 3, 1, 1))


def recording_graph(log, **options):
    """Four branches, each wide and then narrow, declared breadth first."""

    def block(name, function):
        return Function(lambda x: (log.append(name), function(x))[1])

    nodes = {
        f"wide{i}": Node(block(f"wide{i}", lambda x: x.repeat(1, 8)), [Edge("x")]) for i in range(4)
    }
    for i in range(4):
        nodes[f"slim{i}"] = Node(block(f"slim{i}", lambda x: x[:, :2] * 1), [Edge(f"wide{i}")])
    nodes["out"] = Node(None, [Edge(f"slim{i}") for i in range(4)])
    return SkipGraph(["x"], ["out"], nodes, **options)


@pytest.mark.parametrize(
    ("order", "training", "second"),
    [
        ("auto", True, "wide1"),
        ("auto", False, "slim0"),
        ("memory", True, "slim0"),
        ("declared", False, "wide1"),
    ],
)
def test_order(order, training, second):
    log = []
    graph = recording_graph(log, order=order).train(training)
    with torch.no_grad():
        graph(torch.ones(1, 2))
    assert log[:2] == ["wide0", second]
    assert [line.split()[1] for line in graph.summary(None).splitlines()[1:-1]] == log


def test_summary_shows_lifetimes(capsys):
    graph = small_graph()
    graph(image())
    text = graph.summary()
    assert capsys.readouterr().out == text + "\n"
    assert text.splitlines()[2].split()[:6] == ["1", "b", "sum", "out", "768", "1,536"]


@pytest.mark.parametrize("mode", ["lean", "fast"])
def test_each_value_is_freed_after_its_last_reader(mode):
    made, alive = [], []

    def step(x):
        alive.append(sum(reference() is not None for reference in made))
        y = x + 1
        made.append(weakref.ref(y.untyped_storage()))
        return y

    nodes = {f"n{i}": Node(Function(step), [Edge(f"n{i - 1}")]) for i in range(1, 6)}
    with torch.no_grad():
        SkipGraph(["n0"], ["n5"], nodes, mode=mode)(torch.ones(2))
    assert alive == [0, 1, 1, 1, 1]


def test_a_chain_of_2000_nodes():
    block = nn.Tanh()
    nodes = {f"n{i}": Node(block, [Edge(f"n{i - 1}")]) for i in range(2000, 0, -1)}
    graph = SkipGraph(["n0"], ["n2000"], nodes)
    assert_like_plain(graph, image(1, 2).requires_grad_())
    assert len(graph.eval().summary(None).splitlines()) == 2001


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("merge", ["sum", "concat"])
def test_shapes_that_do_not_add_up_name_the_node_and_the_edge(mode, merge):
    nodes = {"a": Node(None, [Edge("x"), Edge("y")], merge)}
    graph = SkipGraph(["x", "y"], ["a"], nodes, mode=mode)
    with pytest.raises(ValueError, match=r"node 'a'.*\(2, 3, 1, 1\) from edge 'y' -> 'a'"):
        graph(image(), image(2, 3, 1, 1))
    nodes = {"a": Node(None, [Edge("x", make_adapter("fold", (5, 3), 1))], merge)}
    with pytest.raises(RuntimeError, match="edge 'x' -> 'a' of node 'a'"):
        SkipGraph(["x"], ["a"], nodes, mode=mode)(image().float())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SkipSum([]), "at least one layer"),
        (lambda: SkipSum([torch.relu]), r"branches\[0\]` must be a `Module`"),
        (lambda: SkipSum([None], gate="tanh"), "`gate` must be one of"),
        (lambda: SkipSum([None] * 3)([image()] * 2), "each of its 3 branches"),
        (lambda: SkipSum([None] * 3)(image(), gates=image(2)), r"in shape \(3,\)"),
        (lambda: SkipSum([None] * 3)(image(), gates=[1.0]), r"in shape \(3,\)"),
        (lambda: SkipSum([nn.GRU(2, 2)])(torch.ones(1, 2)), "must return one tensor"),
        (lambda: small_graph()(image(), image()), r"takes the inputs \['x'\]"),
        (lambda: small_graph()([image()]), "must be tensors"),
        (lambda: SkipGraph(["x"], ["train"], {"train": Node(None, [Edge("x")])}), "attribute"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=f"(?s){message}.*Received"):
        call()
