"""Fine-tune distilgpt2 on a text in little memory. It needs `pip install transformers`."""

import argparse
import inspect
from pathlib import Path

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import slimskip
from slimskip.backends.sizes import format_bytes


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
    if min(flags.batch, flags.length - 1, flags.steps) < 1:
        parser.error("--batch and --steps must be at least 1, and --length at least 2")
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
    if len(tokens) < (needed := 2 * flags.batch * flags.length):
        raise SystemExit(f"--text must have at least {needed} tokens. Received: {len(tokens)}")
    passages = tokens.unfold(0, flags.length, flags.length).to(device)
    training, held_out = passages[: -flags.batch], passages[-flags.batch :]

    lean = slimskip.convert(model)  # the one line that differs from plain training

    def loss_of(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
        return model(batch, labels=batch, use_cache=False).loss

    @torch.no_grad()
    def evaluate(when: str) -> None:
        losses = [loss_of(model.eval(), passage) for passage in held_out.split(1)]
        print(f"held-out loss {when}: {torch.stack(losses).mean():.3f}", flush=True)

    evaluate("before")
    for name, each in {"lean": lean.train(), "plain": model.train()}.items():
        torch.manual_seed(0)
        report = slimskip.profile(lambda m=each: loss_of(m, training[: flags.batch]).backward())
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
        model.zero_grad()
        print(f"{name}: a step takes {format_bytes(report.peak_bytes)}; gradient norm {norm:.4f}")

    optimiser = torch.optim.AdamW(lean.parameters(), 1e-4)
    for _ in tqdm(range(flags.steps), "fine-tuning"):
        loss_of(lean, training[torch.randperm(len(training))[: flags.batch]]).backward()
        optimiser.step()
        optimiser.zero_grad()
    evaluate("after")


if __name__ == "__main__":
    main()
