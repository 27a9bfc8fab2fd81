"""Converted models under `torch.compile`, against plain code in float64."""

import copy
import functools
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import slimskip
from slimskip import BudgetError, convert
from slimskip.backends import host_memory, layer_calls
from slimskip.backends.torch.compiled import callbacks
from slimskip.backends.torch.compiled import internals as compiler_internals
from slimskip.conversion import report
from slimskip.layers.torch import Decoder, Recompute
from tests.support.comparing import assert_same


class Block(nn.Module):
    def __init__(self, middle=nn.Identity):
        super().__init__()
        self.up, self.middle, self.down = nn.Linear(8, 64), middle(), nn.Linear(64, 8)

    def forward(self, x):
        return x + self.down(self.middle(self.up(x)).tanh().sin())


class Stack(nn.Module):
    def __init__(self, middle=nn.Identity, depth=6, breaks=False):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Sequential(*(Block(middle) for _ in range(depth // 2)))
        self.second = nn.Sequential(*(Block(middle) for _ in range(depth // 2)))
        self.breaks = breaks
        self.double()

    def forward(self, x):
        x = self.first(x)
        if self.breaks:
            torch._dynamo.graph_break()
        return self.second(x)


class Backend:
    """`aot_eager`, which counts its graphs and their runs."""

    def __init__(self):
        self.graphs = self.runs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run


@pytest.fixture(autouse=True)
def backend(monkeypatch):
    # `profile` would name the layers, and each model would be compiled once more for that.
    monkeypatch.setattr(layer_calls, "_wrap_torch", lambda original: original)
    torch.compiler.reset()
    return Backend()


def batch(rows=2048, seed=0):
    return torch.randn(rows, 8, generator=torch.Generator().manual_seed(seed)).double()


def step(call, model, x, seed=0):
    torch.manual_seed(seed)
    model.zero_grad()
    result = call(x)
    result.square().mean().backward()
    gradients = [each.grad for each in model.parameters()]
    return result.detach(), gradients, [each.clone() for each in model.buffers()]


def peak(call, model, x):
    def run():
        call(x).sum().backward()
        model.zero_grad()

    model.zero_grad()
    return slimskip.profile(run).peak_bytes


def assert_trains_as(call, model, plain, sizes=(2048,) * 3, plain_call=None):
    for seed, rows in enumerate(sizes):
        x = batch(rows, seed)
        assert_same(step(call, model, x, seed), step(plain_call or plain, plain, x, seed))
        for each in (model, plain):
            torch.optim.SGD(each.parameters(), 0.1).step()


def in_place(module, **options):
    module.compile(**options)
    return module


def each_block(model, compile_one):
    for half in (model.first, model.second):
        for at, block in enumerate(half):
            half[at] = compile_one(block)
    return model


def compiled_forward(module, **options):
    module.forward = torch.compile(module.forward, **options)
    return module


class Trainer(nn.Module):
    """It compiles a step of its own."""

    def __init__(self, model, function, **options):
        super().__init__()
        self.model, self.forward = model, torch.compile(function, **options)


def in_a_function(lean, **options):
    return Trainer(lean, lambda x: lean(x + 0) * 1, **options)


def in_a_with_statement(model, goal, **options):
    def call(x):
        with slimskip.recompute(**goal):
            return model(x + 0) * 1

    return Trainer(model, call, **options)


SPELLINGS = {
    "compile(convert)": lambda m, goal, **o: torch.compile(convert(m, **goal), **o),
    "convert().compile()": lambda m, goal, **o: in_place(convert(m, **goal), **o),
    "convert(compile)": lambda m, goal, **o: convert(torch.compile(m, **o), **goal),
    "compile(), convert": lambda m, goal, **o: convert(in_place(m, **o), **goal),
    "a function": lambda m, goal, **o: in_a_function(convert(m, **goal), **o),
    "blocks before": lambda m, goal, **o: convert(
        each_block(m, lambda x: in_place(x, **o)), **goal
    ),
    "blocks after": lambda m, goal, **o: each_block(convert(m, **goal), lambda x: in_place(x, **o)),
    "wrapped blocks": lambda m, goal, **o: convert(
        each_block(m, lambda x: torch.compile(x, **o)), **goal
    ),
    "blocks' forward": lambda m, goal, **o: convert(
        each_block(m, lambda x: compiled_forward(x, **o)), **goal
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_stays_compiled_and_saves(spelling, backend):
    plain, lean = Stack(), SPELLINGS[spelling](Stack(), {}, backend=backend, fullgraph=True)
    assert_trains_as(lean, lean, plain)
    assert backend.runs == 3 * (6 if "block" in spelling else 1)
    assert backend.graphs == (2 if "block" in spelling else 1)  # one block's input has no gradient
    found, whole, plan = peak(lean, lean, batch()), peak(plain, plain, batch()), report(lean).plan
    assert found < 0.5 * whole and found <= plan.peak_bytes <= 1.25 * found
    assert plan.recomputed > 0.3 and 0.7 * whole < plan.plain_peak_bytes < 1.25 * whole


@pytest.mark.parametrize("spelling", ["compile(convert)", "a function"])
def test_a_graph_break(spelling, backend):
    plain, lean = Stack(), SPELLINGS[spelling](Stack(breaks=True), {}, backend=backend)
    assert_trains_as(lean, lean, plain)
    assert backend.runs >= 3 * 2
    found = peak(lean, lean, batch())
    assert found < 0.5 * peak(plain, plain, batch()) and found <= report(lean).plan.peak_bytes


@pytest.mark.parametrize("breaks", [False, True])
def test_recompute_inside_a_compiled_function(breaks, backend):
    plain, model, goal = Stack(depth=4), Stack(depth=4, breaks=breaks), {"max_bytes": 7 * 2**20}
    lean = in_a_with_statement(model, goal, backend=backend, fullgraph=not breaks)
    assert_trains_as(lean, lean, plain)
    assert backend.runs == 3 * (1 + breaks)
    assert peak(lean, lean, batch()) <= goal["max_bytes"] < 0.7 * peak(plain, plain, batch())
    goal["max_bytes"] = 2**20
    with pytest.raises(BudgetError):
        lean(batch())


@pytest.mark.parametrize("breaks", [False, True])
def test_a_compiled_function_that_also_runs_backward(breaks, backend):
    plain, lean = Stack(depth=4), convert(Stack(depth=4, breaks=breaks))

    def train(model, x):
        model(x).square().mean().backward()
        return [each.grad for each in model.parameters()]

    assert_same(torch.compile(train, backend=backend)(lean, batch()), train(plain, batch()))
    assert report(lean).plan.recomputed > 0.3


@pytest.mark.parametrize("case", ["whole", "break", "blocks"])
def test_a_refused_budget_names_one_that_holds(case, backend):
    def build(budget):
        spelling = SPELLINGS["blocks after" if case == "blocks" else "compile(convert)"]
        return spelling(
            Stack(depth=4, breaks=case == "break"), {"max_bytes": budget}, backend=backend
        )

    with pytest.raises(BudgetError) as refusal:
        build("1MiB")(batch())
    lean = build(least := refusal.value.least_bytes)
    assert_trains_as(lean, lean, Stack(depth=4), (2048,))
    assert 0.8 * least < peak(lean, lean, batch()) <= least


def test_a_roomier_goal_recomputes_less(backend):
    shares = []
    for goal in ({"max_bytes": "1GiB"}, {"max_bytes": "10MiB"}, {"mode": "lean"}):
        lean = torch.compile(convert(Stack(), **goal), backend=backend)
        step(lean, lean, batch())
        shares.append(report(lean).plan.recomputed)
    assert 0 == shares[0] < shares[1] < shares[2]


def test_sizes_that_turn_dynamic_keep_to_the_budget(backend):
    lean = torch.compile(convert(Stack(), max_bytes="12MiB"), backend=backend)
    assert_trains_as(lean, lean, Stack(), (1024, 512, 3000, 100))
    for rows in (700, 3500):
        found = peak(lean, lean, batch(rows))
        assert found <= report(lean).plan.peak_bytes <= min(1.25 * found, 12 * 2**20)
    with pytest.raises(BudgetError):
        lean(batch(20_000))
    assert backend.graphs == 2


def test_other_compiled_models_are_left_alone(backend):
    model = each_block(Stack(), lambda block: in_place(block, backend=backend))
    lean, before = convert(model), peak(model, model, batch())
    assert peak(lean, lean, batch()) < 0.5 * before
    assert peak(model, model, batch()) == before
    torch.compiler.reset()
    assert peak(lean, lean, batch()) < 0.5 * before == 0.5 * peak(model, model, batch())


def test_models_that_share_compiled_code_have_their_own_reports(backend):
    first, second, deeper = (
        torch.compile(convert(Stack(depth=x)), backend=backend) for x in (4, 4, 6)
    )
    step(first, first, batch())
    assert report(first).plan and not report(second).plan
    step(second, second, batch())
    step(deeper, deeper, batch())
    assert backend.graphs == 2
    assert report(first).plan == report(second).plan != report(deeper).plan


class Drifting(nn.Module):
    """Reads a buffer that it then changes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("offset", torch.ones(64))

    def forward(self, x):
        result = x + self.offset
        self.offset.add_(x.detach().mean(0))
        return result


class Halves(nn.Module):
    def forward(self, x):
        return torch.cat([x[:, 32:], x[:, :32].tanh()], 1)


MIDDLES = {
    "dropout": lambda: nn.Dropout(0.3),
    "batch norm": lambda: nn.BatchNorm1d(64),
    "a buffer": Drifting,
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(64, 64)),
}


@pytest.mark.slow
@pytest.mark.parametrize("middle", MIDDLES)
@pytest.mark.parametrize("spelling", ["compile(convert)", "blocks after"])
def test_masks_stay_and_statistics_move_once(middle, spelling, backend):
    plain = Stack(MIDDLES[middle], 4)
    lean = SPELLINGS[spelling](Stack(MIDDLES[middle], 4), {}, backend=backend)
    assert_trains_as(
        *((lambda x: lean(lean(x))), lean), plain, plain_call=lambda x: plain(plain(x))
    )
    assert report(lean).plan.recomputed > 0.2


@pytest.mark.slow
def test_inductor_keeps_to_a_budget_and_so_does_its_cached_code():
    """Inductor draws other masks than eager code, but the same ones with and without a plan."""

    def build():
        return Stack(lambda: nn.Sequential(nn.BatchNorm1d(64), Halves(), nn.Dropout(0.3)), 4)

    expected = step(torch.compile(plain := build()), plain, batch())
    plans, counts = [], torch._dynamo.utils.counters
    for _ in range(2):
        torch.compiler.reset()
        counts.clear()
        lean = torch.compile(convert(build(), max_bytes="6.25MiB"), fullgraph=True)
        assert_same(step(lean, lean, batch()), expected)
        assert peak(lean, lean, batch()) <= 6.25 * 2**20 < report(lean).plan.plain_peak_bytes
        plans.append(report(lean).plan)
    assert plans[0] == plans[1] and counts["inductor"]["fxgraph_cache_hit"] == 2


class Square(nn.Bilinear):
    def forward(self, x):
        return super().forward(x, x)


class MatrixExponential(nn.Module):
    def forward(self, x):
        return torch.linalg.matrix_exp(x)


class TwoWarps(nn.Linear):
    """Inductor writes out the indices that the two share, with one for each channel."""

    def __init__(self):
        super().__init__(64, 64)
        self.register_buffer("grid", torch.rand(4, 64, 64, 2))

    def forward(self, x):
        options = {"grid": self.grid, "mode": "bicubic", "align_corners": False}
        x = super().forward(nn.functional.grid_sample(x, **options))
        return nn.functional.grid_sample(x, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: Square(64, 64, 64), (1024, 64)),
        (TwoWarps, (4, 16, 64, 64)),
        # Inductor fuses the sixteen terms of its gradient into one loop.
        (lambda: nn.Upsample((128, 64), mode="bicubic"), (1, 8, 128, 64)),
        (MatrixExponential, (16, 64, 64)),
    ],
    ids=["bilinear", "shared indices", "bicubic", "matrix_exp"],
)
def test_inductor_keeps_to_the_least_budget_with_unusual_ops(make, shape):
    model, x = nn.Sequential(nn.Linear(64, 64), make(), nn.Tanh()), torch.randn(shape)
    with pytest.raises(BudgetError) as refusal:
        torch.compile(convert(model, max_bytes=1))(x)
    lean = torch.compile(convert(model, max_bytes=refusal.value.least_bytes))
    assert peak(lean, lean, x) <= refusal.value.least_bytes


class AddsItsWeightFirst(nn.Linear):
    """Inductor would put off the product for the weight's gradient until it has the other term."""

    def forward(self, x):
        x = x + self.weight
        for _ in range(3):
            x = (x @ x).tanh()
        return super().forward(x).tanh().sum()


class SumsItsParts(nn.Linear):
    """Inductor makes the square's derivative in the loop that still reads the wide tensor."""

    def forward(self, x):
        return sum(super().forward(x + x + x).chunk(4, -1)).square().mean()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "width"), [(AddsItsWeightFirst, 64), (SumsItsParts, 256)])
def test_inductor_keeps_to_the_least_budget_where_it_would_join_kernels(kind, width):
    model, x = kind(64, width), torch.randn(32, 64, 64, requires_grad=True)
    with pytest.raises(BudgetError) as refusal:
        torch.compile(convert(model, max_bytes=1))(x)
    lean = torch.compile(convert(model, max_bytes=refusal.value.least_bytes))
    found = slimskip.profile(lambda: torch.autograd.grad(lean(x), [x, model.weight])).peak_bytes
    assert found <= refusal.value.least_bytes


class DenseSkips(nn.Module):
    """Each layer reads all before it, as in a U-Net++."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(8 * at, 8) for at in range(1, 9)).double()

    def forward(self, x):
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)).relu())
        return features[-1]


@pytest.mark.slow
def test_inductor_holds_neither_concatenations_nor_their_gradients(monkeypatch):
    """The loops take a minute to compile and allocate nothing, so here they do nothing."""
    from torch._inductor import async_compile, config

    monkeypatch.setattr(async_compile.AsyncCompile, "cpp_pybinding", lambda *_: lambda *_: None)
    monkeypatch.setattr(config, "fx_graph_cache", False)
    lean, x = convert(DenseSkips()), batch(8192)
    found = peak(torch.compile(lean, fullgraph=True), lean, x)
    all_concatenations = sum(range(2, 9)) * x.nbytes
    assert found <= report(lean).plan.peak_bytes < all_concatenations


def test_an_automatic_budget(backend, monkeypatch):
    monkeypatch.setattr(host_memory, "free_bytes", lambda: (64 + 9) * 2**20)
    lean = torch.compile(convert(Stack(), max_bytes="auto"), backend=backend)
    step(lean, lean, batch())
    plan = report(lean).plan
    assert plan.recomputed and peak(lean, lean, batch()) <= plan.automatic_bytes < 9 * 2**20


def test_autocast(backend):
    def mixed(model):
        return torch.autocast("cpu", torch.bfloat16)(lambda x: model(x.float()))

    plain, lean = Stack(depth=4).float(), convert(Stack(depth=4).float())
    found = step(mixed(torch.compile(lean, backend=backend)), lean, batch())
    assert_same(found, step(mixed(plain), plain, batch()), None)
    assert report(lean).plan.recomputed > 0.2


@pytest.mark.parametrize("compiles_first", [False, True])
def test_ddp_splits_the_graph(compiles_first, backend, process_group, monkeypatch):
    monkeypatch.setattr(torch.distributed, "_DEFAULT_FIRST_BUCKET_BYTES", 10_000)
    lean, plain = convert(Stack()), Stack()
    ddp = DistributedDataParallel(
        torch.compile(lean, backend=backend) if compiles_first else lean, bucket_cap_mb=0.015
    )
    call = ddp if compiles_first else torch.compile(ddp, backend=backend)
    assert_trains_as(call, lean, plain)
    assert backend.graphs > 1
    found = peak(call, lean, batch())
    assert found < 0.6 * peak(plain, plain, batch()) and found <= report(lean).plan.peak_bytes


@pytest.mark.parametrize("spelling", ["compile(convert)", "blocks after"])
def test_ddp_round_graphs_that_are_parts_of_a_step(spelling, backend, process_group):
    plain, lean = (
        Stack(depth=4),
        SPELLINGS[spelling](Stack(depth=4, breaks=True), {}, backend=backend),
    )
    ddp = DistributedDataParallel(lean)
    assert_trains_as(ddp, lean, plain)
    assert backend.runs and peak(ddp, lean, batch()) < 0.5 * peak(plain, plain, batch())


@pytest.mark.filterwarnings("ignore:Recomputing saves less")
def test_a_checkpoint_inside_the_graph_is_not_made_worse(backend):
    def build():
        model = Stack(MIDDLES["dropout"], 4)
        for block in (*model.first, *model.second):
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        return model

    plain, lean = (torch.compile(x, backend=backend) for x in (build(), convert(build())))
    assert_trains_as(lean, lean, plain, (2048,))
    assert peak(lean, lean, batch()) <= peak(plain, plain, batch())


def test_blocks_that_are_compiled_and_then_sharded(backend, process_group):
    plain, lean = Stack(), SPELLINGS["blocks after"](Stack(), {}, backend=backend)
    mesh = init_device_mesh("cpu", (1,))
    for module in (*lean.first, *lean.second, lean):
        fully_shard(module, mesh=mesh)
    for seed in range(2):
        result, gradients, _ = step(lean, lean, batch(seed=seed))
        found = result, [each.full_tensor() for each in gradients]
        assert_same(found, step(plain, plain, batch(seed=seed))[:2])
    assert backend.runs == 2 * 6 and report(lean).plan.recomputed > 0.3


def test_compiled_code_holds_no_batch(backend):
    lean, x = torch.compile(convert(Stack(depth=2)), backend=backend), batch()
    step(lean, lean, x)
    storage = weakref.ref(x.untyped_storage())
    del x
    gc.collect()
    assert storage() is None


class Both(Stack):
    def forward(self, x):
        hidden = self.first(x) * 2
        return hidden, self.second(hidden + 1)


def test_the_caller_may_edit_a_result_or_a_small_input(backend):
    def edited(model):
        def call(x):
            offset = torch.ones(8).double()
            hidden, result = model(x, offset)
            offset.numpy()[:] = 5
            return result + hidden.detach().zero_()

        return call

    class Shifted(Both):
        def forward(self, x, offset):
            return super().forward(x + offset)

    plain, lean = Shifted(), torch.compile(convert(Shifted()), backend=backend)
    assert_trains_as(edited(lean), lean, plain, plain_call=edited(plain))


def test_a_weight_that_changes_unseen_before_backward_is_refused(backend):
    lean = convert(Stack(depth=4))
    loss = torch.compile(lean, backend=backend)(batch()).sum()
    for block in lean.first:
        block.up.bias.data.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Language(nn.Module):
    def __init__(self, mixed):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head, self.mixed = nn.Embedding(4096, 8), nn.Linear(8, 4096), mixed
        self.trunk = Stack(depth=2).float()

    def forward(self, tokens):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.mixed):
            logits = self.head(self.trunk(self.embedding(tokens)))
            return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten()), logits


@pytest.mark.slow
@pytest.mark.parametrize("mixed", [False, True])
def test_the_logits_are_not_made_whole(mixed, backend):
    plain = Language(mixed).to(torch.float32 if mixed else torch.float64)
    lean = convert(copy.deepcopy(plain))
    call = torch.compile(lean, backend=backend, fullgraph=True)
    for length in (1024, 700, 1500):
        tokens = torch.randint(4096, (2, length))
        found, expected = (
            step(lambda x: call(x)[0], lean, tokens),
            step(lambda x: plain(x)[0], plain, tokens),
        )
        assert_same(found, expected, 2e-2 if mixed else 1e-9)
    assert backend.runs == 3 and report(lean).plan.rows
    logits = plain(tokens)[1]
    assert peak(lambda x: call(x)[0], lean, tokens) < 0.8 * logits.nbytes
    assert_same(call(tokens)[1], logits)


class Step(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.embedding, self.block = nn.Embedding(16, 8), Block(middle)

    def forward(self, token, state, context):
        state = self.block(state + self.embedding(token)).tanh()
        return state, state


@pytest.mark.parametrize("middle", ["dropout", "batch norm", "a buffer"])
def test_a_decoders_step_stays_compiled(middle, backend):
    torch.manual_seed(0)
    plain = Decoder(Step(MIDDLES[middle]), nn.Linear(8, 16), mode="plain").double()
    lean = copy.deepcopy(plain)
    lean.mode = "lean"
    lean.step.compile(backend=backend, fullgraph=True)
    tokens = torch.randint(16, (256, 24))

    def loss(decoder):
        return lambda state: decoder(tokens, state, targets=tokens)

    assert_trains_as(loss(lean), lean, plain, (256,) * 3, loss(plain))
    assert backend.runs == 3 * 24
    assert peak(loss(lean), lean, batch(256)) < 0.3 * peak(loss(plain), plain, batch(256))


@pytest.mark.parametrize("case", ["inside", "round", "round a wrapper", "recompute()"])
def test_single_blocks(case, backend):
    plain, model = Stack(), Stack()
    if case == "inside":
        call = torch.compile(each_block(model, Recompute), backend=backend, fullgraph=True)
    elif case == "recompute()":
        compiled = torch.compile(model, backend=backend)

        def call(x):
            with slimskip.recompute():
                return compiled(x)
    else:
        compile_one = in_place if case == "round" else torch.compile
        call = each_block(model, lambda block: Recompute(compile_one(block, backend=backend)))
    assert_trains_as(call, model, plain)
    assert backend.runs and peak(call, model, batch()) < 0.5 * peak(plain, plain, batch())


def test_a_backend_that_only_runs_the_ops_gets_the_eager_plan():
    plain, lean = Stack(), torch.compile(convert(Stack()), backend="eager", fullgraph=True)
    assert_trains_as(lean, lean, plain)
    assert peak(lean, lean, batch()) < 0.5 * peak(plain, plain, batch())


@pytest.fixture
def hook(request, monkeypatch):
    """Takes this private name of the compiler away."""
    assert compiler_internals.has_hooks() and compiler_internals.has_aot_hooks()
    if request.param == "compile_aot":
        monkeypatch.setattr(compiler_internals.compile_aot, "name", "gone")
    else:
        monkeypatch.setattr(getattr(compiler_internals, request.param), "found", None)
    monkeypatch.setattr(callbacks, "_install", callbacks._install.__wrapped__)
    monkeypatch.setattr(callbacks, "_for_tape", lambda callback: callback)  # if it was installed
    return request.param


@pytest.mark.parametrize(
    ("hook", "spelling"),
    [("compile_aot", x) for x in ("compile(convert)", "blocks after", "recompute()")]
    + [("present_tracer", x) for x in ("compile(convert)", "recompute()")],
    indirect=["hook"],
)
def test_without_the_compilers_hooks_the_model_runs_uncompiled(hook, spelling, backend):
    if "blocks" in spelling and torch.__version__ < "2.11":
        pytest.skip("there the compiler's guards need one of the hooks to pass under a tape")

    def build():
        return Stack(lambda: nn.Sequential(nn.BatchNorm1d(64), Drifting(), nn.Dropout(0.3)), 4)

    spell = SPELLINGS.get(spelling, in_a_with_statement)
    fullgraph = hook != "present_tracer"  # without that, the graph has to break
    plain, lean = (
        build(),
        spell(build(), {"max_bytes": "9MiB"}, backend=backend, fullgraph=fullgraph),
    )
    with pytest.warns(slimskip.SlimskipWarning, match="runs uncompiled"):
        assert_trains_as(lean, lean, plain)
    assert not backend.runs
    assert peak(lean, lean, batch()) <= 9 * 2**20 < 0.5 * peak(plain, plain, batch())
