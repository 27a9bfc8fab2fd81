"""Learn to pronounce English words with an attention decoder, in torch.

python examples/seq2seq_torch.py [--pairs your_pairs.tsv]
"""

from collections.abc import Sequence

import numpy as np
import torch
from seq2seq_data import END, START, compare_memory, task_from
from torch import Tensor, nn
from tqdm import tqdm

import slimskip
from slimskip.layers.torch import Decoder

EMBEDDING, WIDTH = 32, 128


class AttentionStep(nn.Module):
    """One step of the decoder. Its state is the GRU's, and the features of the step before."""

    def __init__(self, symbols: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(symbols, EMBEDDING)
        self.cell = nn.GRUCell(EMBEDDING + WIDTH, WIDTH)
        self.mix = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, token: Tensor, state: tuple[Tensor, Tensor], memory: Tensor):
        hidden, features = state
        hidden = self.cell(torch.cat([self.embedding(token), features], 1), hidden)
        attention = ((memory * hidden[:, None]).sum(2) / 4).softmax(1)
        read = (attention[:, :, None] * memory).sum(1)
        features = torch.tanh(self.mix(torch.cat([hidden, read], 1)))
        return features, (hidden, features), attention


class Translator(nn.Module):
    def __init__(self, source_symbols: int, target_symbols: int, mode: str) -> None:
        super().__init__()
        self.embedding = nn.Embedding(source_symbols, EMBEDDING)
        self.encoder = nn.GRU(EMBEDDING, WIDTH // 2, batch_first=True, bidirectional=True)
        head = nn.Linear(WIDTH, target_symbols)
        self.decoder = Decoder(AttentionStep(target_symbols), head, mode=mode)

    def encode(self, source: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        memory, _ = self.encoder(self.embedding(source))
        return (memory[:, 0], torch.zeros_like(memory[:, 0])), memory

    def forward(self, source: Tensor, tokens: Tensor, targets: Tensor) -> Tensor:
        return self.decoder(tokens, *self.encode(source), targets=targets)


def peak_of(mode: str, symbols: int, tokens: np.ndarray) -> int:
    model, given = Translator(2, symbols, mode), torch.as_tensor(tokens)
    return slimskip.profile(lambda: model(given, given, given).backward()).peak_bytes


def main(arguments: Sequence[str] | None = None) -> float:
    task, options = task_from(__doc__, arguments)
    compare_memory(peak_of)
    torch.manual_seed(options.seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Translator(len(task.source), len(task.target), options.mode).to(device)
    updates = options.epochs * len(task.training)
    optimizer = torch.optim.Adam(model.parameters())
    # Up over the first tenth of the updates, then down.
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda at: 10 * min((at + 1) / (updates / 10 + 1), 1 - at / updates)
    )

    with tqdm(total=updates, desc="Training", unit="batch") as progress:
        for _ in range(options.epochs):
            for batch in task.shuffled():
                arrays = (batch.source, batch.tokens, batch.targets)
                loss = model(*(torch.as_tensor(array, device=device) for array in arrays))
                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
                progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
                progress.update()

    @torch.no_grad()
    def translate(source: np.ndarray, beams: int) -> np.ndarray:
        state, memory = model.encode(torch.as_tensor(source, device=device))
        start = torch.full((len(source),), START, device=device)
        found = model.decoder.generate(
            start, state, memory, max_steps=task.max_steps, end_token=END, beams=beams
        )
        return found.tokens.cpu().numpy()

    model.eval()
    return task.report(translate, options.unit, options.beams)


if __name__ == "__main__":
    main()
