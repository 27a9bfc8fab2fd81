"""Fine-tune distilgpt2 on a text in little memory. It needs `pip install transformers`."""

import argparse
import inspect
from pathlib import Path

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import slimskip
from slimskip.backends.sizes import format_bytes
from slimskip.layers.torch import LinearCrossEntropy


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a causal language model, or its folder")
    add("--text", type=Path, default=inspect.getfile(argparse), help="a UTF-8 file to learn from")
    add("--batch", type=int, default=4, help="passages in a step")
    add("--length", type=int, default=256, help="tokens in a passage")
    add("--steps", type=int, default=10, help="steps of training")
    flags = parser.parse_args()
    if min(flags.batch, flags.length, flags.steps) < 1:
        parser.error("--batch, --length and --steps must be at least 1")
    try:
        flags.text = flags.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"--text must be a UTF-8 file: {error}")
    return flags


def main() -> None:
    flags, device = parse_flags(), "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(flags.model).to(device)
    tokens = torch.tensor(
        AutoTokenizer.from_pretrained(flags.model).encode(flags.text, verbose=False)
    )
    if len(tokens) < (needed := 2 * flags.batch * (flags.length + 1)):
        raise SystemExit(f"--text must have at least {needed} tokens. Received: {len(tokens)}")
    passages = tokens.unfold(0, flags.length + 1, flags.length + 1).to(device)
    training, held_out = passages[: -flags.batch], passages[-flags.batch :]

    # The two lines that differ from plain training.
    trunk = slimskip.convert(model.base_model)
    criterion = LinearCrossEntropy(model.get_output_embeddings())

    def lean_loss(batch: torch.Tensor) -> torch.Tensor:
        return criterion(trunk(batch[:, :-1], use_cache=False).last_hidden_state, batch[:, 1:])

    def plain_loss(batch: torch.Tensor) -> torch.Tensor:
        logits = model(batch[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    def set_training(flag: bool) -> None:
        model.train(flag)
        trunk.train(flag)

    @torch.no_grad()
    def evaluate(when: str) -> None:
        set_training(False)
        print(f"held-out loss {when}: {lean_loss(held_out):.3f}", flush=True)

    evaluate("before")
    set_training(True)
    for name, loss_of in {"lean": lean_loss, "plain": plain_loss}.items():
        torch.manual_seed(0)
        report = slimskip.profile(lambda f=loss_of: f(training[: flags.batch]).backward())
        norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters()])
        model.zero_grad()
        print(f"{name}: a step takes {format_bytes(report.peak_bytes)}; gradient norm {norm:.4f}")

    optimiser = torch.optim.AdamW(model.parameters(), 1e-4)
    for _ in tqdm(range(flags.steps), "fine-tuning"):
        lean_loss(training[torch.randperm(len(training))[: flags.batch]]).backward()
        optimiser.step()
        optimiser.zero_grad()
    evaluate("after")


if __name__ == "__main__":
    main()
