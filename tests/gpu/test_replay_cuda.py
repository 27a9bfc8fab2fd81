"""Converted models against plain code on a GPU, where ops draw, queue and allocate in other ways.

Under GPU_DRY_RUN=1 they rehearse, small, on a CPU.
"""

import contextlib
import functools
import gc
import os

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import dropout, scaled_dot_product_attention

import slimskip
from tests.support.comparing import assert_same

DRY_RUN = bool(os.environ.get("GPU_DRY_RUN"))
DEVICE = "cpu" if DRY_RUN else "cuda"
STEPS = 3
LOSS_SCALE = 1024  # without it, most gradients would be 0 in float16
# A batch of float32 tokens is 16 MiB on a card, so that the host runs ahead of the kernels.
WIDTH, TOKENS = (32, (8, 64, 32)) if DRY_RUN else (256, (16, 1024, 256))
SEQUENCES = TOKENS if DRY_RUN else (128, 128, WIDTH)
IMAGES = (4, 32, 16, 16) if DRY_RUN else (32, 32, 56, 56)
pytestmark = [
    pytest.mark.skipif(not (DRY_RUN or torch.cuda.is_available()), reason="needs CUDA"),
    pytest.mark.filterwarnings("ignore:Recomputing saves less"),
]
two_cards = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # torch 2.9 insists on it
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def mixer(*last):
    wide = 4 * WIDTH
    layers = [nn.LayerNorm(WIDTH), nn.Linear(WIDTH, wide), nn.GELU(), nn.Linear(wide, WIDTH)]
    return Residual(*layers, *last)


def convolutions(*last):
    layers = [nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()]
    return Residual(*layers, nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32), *last)


def stack(make_block, count=6):
    return nn.Sequential(*(make_block() for _ in range(count))).to(DEVICE)


def plan_of(model):
    return slimskip.conversion.report(model).plan


def train(model, shape, context):
    """All that each step gives or changes. Only the first is seeded, as in a real run."""
    torch.manual_seed(1)
    optimiser, steps = torch.optim.SGD(model.parameters(), 0.01 / LOSS_SCALE), []
    for _ in range(STEPS):
        x = torch.randn(shape, device=DEVICE, requires_grad=True)
        with context():
            output = model(x)
        (LOSS_SCALE * output.float().square().mean()).backward()
        found = {f"gradient of {name}": each.grad for name, each in model.named_parameters()}
        found |= {name: each.clone() for name, each in model.named_buffers()}
        found |= {"output": output.detach(), "gradient of the input": x.grad}
        steps.append(found | {"next draw": torch.rand(4, device=DEVICE)})
        optimiser.step()
        optimiser.zero_grad()
    return steps


def train_both(build, shape, context=contextlib.nullcontext):
    """The converted model's steps, the plain model's, and the plan."""
    torch.manual_seed(0)
    expected = train(build(), shape, context)
    torch.manual_seed(0)
    lean = slimskip.convert(build(), bitwise=DRY_RUN)  # a CPU would run an LSTM in segments
    return train(lean, shape, context), expected, plan_of(lean)


def assert_trains_like_plain(build, shape, context=contextlib.nullcontext):
    found, expected, plan = train_both(build, shape, context)
    assert all(each.isfinite().all() for step in expected for each in step.values())
    assert_same(found, expected, None)
    assert plan.recomputed > 0


def autocast(dtype=torch.bfloat16):
    return functools.partial(torch.autocast, DEVICE, dtype)


def test_dropout(deterministic):
    assert_trains_like_plain(lambda: stack(lambda: mixer(nn.Dropout(0.3))), TOKENS)


def test_stochastic_depth(deterministic):
    from torchvision.ops import StochasticDepth

    assert_trains_like_plain(lambda: stack(lambda: mixer(StochasticDepth(0.3, "row"))), TOKENS)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_batch_norm_statistics(deterministic, layout):
    assert_trains_like_plain(lambda: stack(convolutions).to(memory_format=layout), IMAGES)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("block", "shape"), [(mixer, TOKENS), (convolutions, IMAGES)])
def test_autocast(deterministic, block, shape, dtype):
    assert_trains_like_plain(lambda: stack(lambda: block(nn.Dropout(0.3))), shape, autocast(dtype))


class Attention(nn.Module):
    """Four heads. With `length`, it learns a bias for each pair of positions."""

    def __init__(self, backend, rate=0.0, length=None):
        super().__init__()
        self.backend = SDPBackend.MATH if DRY_RUN else backend  # a CPU's only one with dropout
        self.rate, self.project = rate, nn.Linear(WIDTH, 3 * WIDTH)
        self.bias = nn.Parameter(torch.zeros(1, 1, length, length)) if length else None

    def forward(self, x):
        query, key, value = self.project(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        with sdpa_kernel(self.backend):
            attended = scaled_dot_product_attention(query, key, value, self.bias, self.rate)
        return x + attended.transpose(1, 2).flatten(2)


def transformer(backend, **options):
    skip_without(backend)
    return stack(lambda: nn.Sequential(Attention(backend, **options), mixer()), 4)


def skip_without(backend):
    """Cards and cuDNN versions differ in the kernels that they offer."""
    can_use = {
        SDPBackend.FLASH_ATTENTION: torch.backends.cuda.can_use_flash_attention,
        SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.can_use_cudnn_attention,
    }.get(backend)
    if can_use and not DRY_RUN:
        x = torch.zeros(2, 4, 128, 64, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
        with sdpa_kernel(backend):
            if not can_use(torch.backends.cuda.SDPAParams(x, x, x, None, 0.25, False, False)):
                pytest.skip(f"{backend.name} cannot run here")


@pytest.mark.parametrize("kernel", ["MATH", "EFFICIENT_ATTENTION", "FLASH_ATTENTION"])
def test_attention_with_dropout(deterministic, kernel):
    build = functools.partial(transformer, getattr(SDPBackend, kernel), rate=0.25)
    assert_trains_like_plain(build, TOKENS, autocast())


def test_cudnn_attention_with_dropout():
    """torch has no deterministic form of this kernel, so only its first output must be exact."""
    build = functools.partial(transformer, SDPBackend.CUDNN_ATTENTION, rate=0.75)
    found, expected, plan = train_both(build, (TOKENS[0], 64, WIDTH), autocast())
    assert_same(found[0]["output"], expected[0]["output"], None)
    for step, wanted in zip(found, expected, strict=True):
        for name, tensor in wanted.items():
            assert (step[name] - tensor).norm() <= 0.02 * tensor.norm(), name
    assert plan.recomputed > 0


class Recurrent(nn.LSTM):
    def __init__(self, rate=0.0):
        super().__init__(WIDTH, WIDTH, 2, batch_first=True, dropout=rate)

    def forward(self, x):
        return super().forward(x)[0]


def recurrent_network(rate):
    def block():
        return nn.Sequential(Recurrent(rate), *(mixer(nn.Dropout(rate)) for _ in range(3)))

    return stack(block, 2)


def test_an_lstm_with_dropout_between_its_layers_beside_other_dropout(deterministic):
    """cuDNN draws a new seed for its dropout whenever the generator's state has been set."""
    assert_trains_like_plain(lambda: recurrent_network(0.3), SEQUENCES)


class GateByLastToken(nn.Module):
    """It has no product, which could round in another way on a copy with other strides."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        return x * (1 + 0.5 * (dropout(x[:, -1]) * self.gain).tanh())[:, None]


def on_the_host():
    return torch.autograd.graph.save_on_cpu(pin_memory=True)


def test_dropout_on_a_strided_view_that_is_offloaded(deterministic):
    """The offloaded copy is dense, and CUDA's dropout draws in another order for that."""
    assert_trains_like_plain(lambda: stack(GateByLastToken, 12), TOKENS, on_the_host)


class SideBranch(nn.Module):
    def __init__(self, stream):
        super().__init__()
        self.stream, self.main, self.side = stream, mixer(), mixer(nn.Dropout(0.3))

    def forward(self, x):
        device = torch.get_device_module(DEVICE)
        current = device.current_stream()
        self.stream.wait_stream(current)
        with device.stream(self.stream):
            side = self.side(x)
        main = self.main(x)
        current.wait_stream(self.stream)
        if x.is_cuda:  # each is read on a stream that did not allocate it
            x.record_stream(self.stream)
            side.record_stream(current)
        return (main + side) / 2


def test_a_branch_on_a_side_stream(deterministic):
    stream = torch.get_device_module(DEVICE).Stream()
    assert_trains_like_plain(lambda: stack(lambda: SideBranch(stream)), TOKENS)


class Choice(nn.Module):
    """Picks among whole-numbered weights, by scores whose last bits decide."""

    def __init__(self, source, picks):
        super().__init__()
        self.source, self.picks = source, picks
        self.register_buffer("kernel", torch.randn(32, 32, 3, 3))
        self.weights = nn.Parameter(torch.randint(1, 1000, IMAGES).double().flatten())

    def forward(self, x):
        x = x.detach()
        if self.source == "cumsum":  # only a scan over a whole tensor varies from run to run
            sums = x.flatten().cumsum(0)
        else:
            sums = nn.functional.conv_transpose2d(x, self.kernel, padding=1).flatten()
        scores = (1e4 * sums).sin()
        if self.picks == "mask":
            return torch.where(scores > 0, self.weights, 0).sum()
        return self.weights.gather(0, scores.topk(len(scores) // 4).indices).sum()


@pytest.mark.parametrize("picks", ["mask", "top k"])
@pytest.mark.parametrize("source", ["cumsum", "convolution"])
def test_backward_makes_the_choice_that_forward_made(source, picks):
    """Plain code need not repeat itself here, so each step is checked against its own forward.

    The gradient is 1 for each weight that backward takes as picked, so those add up to the output.
    """
    torch.manual_seed(0)
    lean = slimskip.convert(Choice(source, picks).to(DEVICE))
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for _ in range(STEPS):
            output = lean(torch.randn(IMAGES, device=DEVICE))
            (gradient,) = torch.autograd.grad(output, lean.weights)
            assert (gradient * lean.weights).sum().item() == output.item() > 0


@pytest.mark.parametrize("picks", ["mask", "top k"])
@pytest.mark.parametrize("source", ["cumsum", "convolution"])
def test_a_deterministic_choice_is_plain_code_s(deterministic, source, picks):
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, deterministic=True):
        found, expected, _ = train_both(lambda: Choice(source, picks).to(DEVICE), IMAGES)
    assert_same(found, expected, None)


class OnTwoCards(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (stack(lambda: mixer(nn.Dropout(0.3)), 8) for _ in range(2))
        self.second.to("cuda:1")

    def forward(self, x):
        return self.second(self.first(x).to("cuda:1"))


@two_cards
def test_a_model_on_two_cards(deterministic):
    assert_trains_like_plain(OnTwoCards, TOKENS)


def peaks_of(model, shape, context=contextlib.nullcontext, device=DEVICE):
    """The peak of each of the first steps, over what was alive before it."""
    x, peaks = torch.randn(shape, device=DEVICE), []

    def step():
        with context():
            loss = model(x).sum()
        loss.backward()
        model.zero_grad()

    if DRY_RUN:
        return [slimskip.profile(step).peak_bytes for _ in range(STEPS)]
    torch._C._cuda_clearCublasWorkspaces()  # as in a new process
    for _ in range(STEPS):
        gc.collect()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        peaks.append(torch.cuda.max_memory_allocated(device) - before)
    return peaks


def in_numpy():
    """Offloading for a dry run: the profiler does not count NumPy's arrays."""
    return torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: tensor.detach().numpy().copy(), torch.tensor
    )


@pytest.mark.parametrize("mode", ["lean", "fast"])
def test_offloading_lowers_a_converted_model_s_peak(mode):
    """The batch is large enough that the weights' gradients are little of the peak."""
    model, shape = stack(mixer, 16), (64, *TOKENS[1:]) if DRY_RUN else TOKENS
    kept = peaks_of(slimskip.convert(model, mode), shape)
    offloaded = peaks_of(slimskip.convert(model, mode), shape, in_numpy if DRY_RUN else on_the_host)
    assert offloaded[-1] < 0.9 * kept[-1]


BUDGETED = {
    "cuBLAS's workspace": (lambda: stack(mixer), TOKENS),
    "attention's bias gradient": (
        lambda: transformer(SDPBackend.EFFICIENT_ATTENTION, length=TOKENS[1]),
        TOKENS,
    ),
    "an LSTM's reserve": (lambda: recurrent_network(0.0), SEQUENCES),
}


@pytest.mark.parametrize("scratch", BUDGETED)
def test_a_budget_covers_scratch_that_shapes_do_not_show(scratch):
    """The least budget leaves no slack for the scratch to hide in."""
    build, shape = BUDGETED[scratch]
    model = build()
    with pytest.raises(slimskip.BudgetError) as refusal:
        peaks_of(slimskip.convert(model, max_bytes="1KiB" if DRY_RUN else "100MiB"), shape)
    least, plain = refusal.value.least_bytes, peaks_of(model, shape)[0]
    assert least < plain
    for budget in (least, (least + plain) // 2):
        assert max(peaks_of(slimskip.convert(model, max_bytes=budget), shape)) <= budget


@two_cards
def test_each_card_gets_the_whole_budget():
    model, cards = OnTwoCards(), ("cuda:0", "cuda:1")
    budget = int(0.6 * min(peaks_of(model, TOKENS, device=card)[-1] for card in cards))
    first, second = (
        peaks_of(slimskip.convert(model, max_bytes=budget), TOKENS, device=card) for card in cards
    )
    assert max(*first, *second) <= budget < first[-1] + second[-1]


def as_graph(step):
    """Warm up and capture `step`. Returns a function that replays it, and gives its results."""
    device = torch.get_device_module(DEVICE)
    stream = device.Stream()
    stream.wait_stream(device.current_stream())
    with device.stream(stream):
        for _ in range(STEPS):
            step()
    device.current_stream().wait_stream(stream)
    if DRY_RUN:
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = step()

    def replay():
        graph.replay()
        return [each.clone() for each in results]

    return replay


# This comes last, because a capture that fails can leave CUDA unusable for the whole process.
@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_a_cuda_graph_keeps_the_plan_and_the_numbers(deterministic, rate):
    model = stack(lambda: mixer(nn.Dropout(rate)))
    lean, x, plans = slimskip.convert(model), torch.randn(TOKENS, device=DEVICE), []

    def step(network):
        loss = network(x).square().mean()
        return loss.detach(), *torch.autograd.grad(loss, list(network.parameters()))

    def lean_step():
        results = step(lean)
        plans.append(plan_of(lean))
        return results

    def replays(replay):
        torch.manual_seed(1)
        return [(x.normal_().clone(), *replay()) for _ in range(STEPS)]

    expected = replays(as_graph(functools.partial(step, model)))
    assert_same(replays(as_graph(lean_step)), expected, None)
    # The captured step also holds dropout's results, so only its peak may be another.
    captured, warm = plans[-1], plans[STEPS - 1]
    assert captured.plain_peak_bytes == warm.plain_peak_bytes
    assert captured.recomputed == warm.recomputed > 0


# Writes between the passes


def test_an_unseen_write_to_a_weight_is_named_when_backward_ends():
    torch.manual_seed(0)
    lean, x = slimskip.convert(stack(mixer)), torch.randn(TOKENS, device=DEVICE)
    for _ in range(2):
        lean(x).sum().backward()
    loss = lean(x).sum()
    lean[0][1].weight.data[3, 5] += 1
    with pytest.raises(RuntimeError, match=r"`Sequential\.0\.1\.weight`"):
        loss.backward()


def test_a_result_may_be_edited_in_place(deterministic):
    class Tapped(nn.Sequential):
        def forward(self, x):
            features = self[1](self[0](x))
            return features, self[2](features + x)

    def gradients(wrap):
        torch.manual_seed(0)
        model = Tapped(stack(mixer, 2), nn.Linear(WIDTH, WIDTH, bias=False), stack(mixer, 2))
        call, found = wrap(model.to(DEVICE)), []
        for _ in range(STEPS):
            features, logits = call(torch.randn(TOKENS, device=DEVICE))
            features /= 0.07
            loss = features.mean() + logits.square().mean()
            found.append(torch.autograd.grad(loss, list(model.parameters())))
        return found

    assert_same(gradients(slimskip.convert), gradients(lambda model: model), None)
