"""The torch cases of `benchmarks.decoder`: a GRU with additive attention."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from benchmarks.harness import Step
from benchmarks.training import chunked_loss
from slimskip.layers.torch.decoder import Decoder


class AttentionStep(nn.Module):
    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(classes, width)
        self.query = nn.Linear(width, width, bias=False)
        self.score = nn.Linear(width, 1, bias=False)
        self.cell = nn.GRUCell(2 * width, width)

    def forward(self, token, state, context):
        memory, keys = context
        attention = self.score(torch.tanh(keys + self.query(state)[:, None])).softmax(1)
        read = (attention.transpose(1, 2) @ memory)[:, 0]
        state = self.cell(torch.cat([self.embedding(token), read], 1), state)
        return state, state


class Problem:
    def __init__(self, batch=32, steps=400, classes=8000, width=128, positions=100) -> None:
        torch.manual_seed(0)
        self.step, self.head = AttentionStep(classes, width), nn.Linear(width, classes)
        self.tokens, self.targets = torch.randint(classes, (2, batch, steps))
        self.state = torch.zeros(batch, width)
        self.context = [torch.randn(batch, positions, width, requires_grad=True) for _ in range(2)]

    def run(self, tokens, state, finish=lambda features: features):
        """A list and `stack`."""
        outputs = []
        for token in tokens.unbind(1):
            features, state = self.step(token, state, self.context)
            outputs.append(finish(features))
        return torch.stack(outputs, 1), state

    def forget_gradients(self) -> None:
        for tensor in (*self.step.parameters(), *self.head.parameters(), *self.context):
            tensor.grad = None


def loss(
    method: str, segment_steps: int | None = None, compile_step: bool = False, **sizes: int
) -> Step:
    """`method` is "stack", "hand-built", or a mode of the decoder."""
    problem = Problem(**sizes)
    head, targets = problem.head, problem.targets
    if compile_step:
        problem.step.compile()

    def stack():
        logits, _ = problem.run(problem.tokens, problem.state, head)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def hand_built():
        state, parts = problem.state, []
        for tokens in problem.tokens.split(segment_steps or 20, 1):
            features, state = checkpoint(problem.run, tokens, state, use_reentrant=False)
            parts.append(features)
        return chunked_loss(head, torch.cat(parts, 1), targets)

    def decode():
        decoder = Decoder(problem.step, head, mode=method, segment_steps=segment_steps)
        return decoder(problem.tokens, problem.state, problem.context, targets=targets)

    forward = {"stack": stack, "hand-built": hand_built}.get(method, decode)

    def step() -> None:
        forward().backward()
        problem.forget_gradients()

    return step


def outputs(
    method: str, backward: bool, returns: str = "logits", forcing: float = 1.0, **sizes: int
) -> Step:
    """Return the scores. The given gradient is made within the step, so that it counts."""
    problem = Problem(**sizes)

    def step() -> None:
        with torch.set_grad_enabled(backward):
            if method == "stack":
                scores, _ = problem.run(problem.tokens, problem.state, problem.head)
            else:
                scores = Decoder(problem.step, problem.head, mode=method)(
                    problem.tokens,
                    problem.state,
                    problem.context,
                    returns=returns,
                    teacher_forcing=forcing,
                )
        if backward:
            scores.backward(torch.ones_like(scores))
            problem.forget_gradients()

    return step
