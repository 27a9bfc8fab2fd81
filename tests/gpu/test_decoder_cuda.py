import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def results(mode, classes, dtype):
    from benchmarks.decoder_torch import AttentionStep
    from slimskip.layers.torch.decoder import Decoder

    torch.manual_seed(0)
    step = AttentionStep(classes, 32)
    step.embedding = torch.nn.Sequential(step.embedding, torch.nn.Dropout(0.2))
    decoder = Decoder(step, torch.nn.Linear(32, classes), mode=mode).cuda()
    tokens, targets = torch.randint(classes, (2, 16, 33), device="cuda")
    targets[3] = -100
    context = [torch.randn(16, 9, 32, device="cuda") for _ in range(2)]
    with torch.autocast("cuda", torch.bfloat16, enabled=dtype == "bfloat16"):
        state = torch.zeros(16, 32, device="cuda")
        loss = decoder(tokens, state, context, targets=targets, label_smoothing=0.1)
    return loss, *torch.autograd.grad(loss, list(decoder.parameters()))


@pytest.mark.parametrize("classes", [37, 8000, 50257])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 5e-2)])
def test_the_lean_loss_matches_the_plain_loop(monkeypatch, classes, dtype, tolerance):
    monkeypatch.setenv("SLIMSKIP_KERNELS", "on")
    pairs = zip(results("lean", classes, dtype), results("plain", classes, dtype), strict=True)
    for found, wanted in pairs:
        assert (found - wanted).norm() <= tolerance * wanted.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 5e-2)])
def test_a_converted_model_never_makes_its_logits(dtype, tolerance):
    import slimskip

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(50257, 64), torch.nn.Linear(64, 50257)).cuda()
    lean, tokens = slimskip.convert(model), torch.randint(50257, (8, 1024), device="cuda")

    def step(call):
        torch.cuda.reset_peak_memory_stats()
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = torch.nn.functional.cross_entropy(call(tokens)[:, :-1].mT, tokens[:, 1:])
        found = loss, *torch.autograd.grad(loss, list(model.parameters()))
        return found, torch.cuda.max_memory_allocated()

    expected, plain_peak = step(model)
    for _ in range(3):
        results, peak = step(lean)
        assert peak < plain_peak / 4
        for found, wanted in zip(results, expected, strict=True):
            assert (found - wanted).norm() <= tolerance * wanted.norm()
