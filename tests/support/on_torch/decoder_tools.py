import torch
from torch import nn

from slimskip.layers.torch.decoder import Decoder
from tests.reference import decoder as reference


class Step(nn.Module):
    """The reference's step, with room for one more layer."""

    def __init__(self, arrays, inner=None):
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(torch.tensor(arrays["embedding"]), False)
        self.recurrence = nn.Parameter(torch.tensor(arrays["recurrence"]))
        self.inner = inner or nn.Identity()

    def forward(self, token, state, context):
        memory, hidden = context["memory"], state["hidden"][0]
        attention = (memory @ hidden[..., None])[..., 0].softmax(-1)
        mixed = self.embedding(token) + hidden @ self.recurrence
        hidden = torch.tanh(self.inner(mixed) + (attention[:, None] @ memory)[:, 0])
        return hidden, {"hidden": (hidden, None), "count": state["count"] + 1}, {"at": attention}


class Case:
    def __init__(self, mode="lean", *, seed=0, batch=3, steps=7, inner=None, **options):
        self.arrays, tokens, targets = reference.problem(seed, batch, steps)
        self.tokens, self.targets = torch.tensor(tokens), torch.tensor(targets)
        head = nn.Linear(reference.WIDTH, reference.CLASSES)
        head.weight, head.bias = (
            nn.Parameter(torch.tensor(self.arrays[name])) for name in ("head", "bias")
        )
        step = Step(self.arrays, inner).double()
        self.decoder = Decoder(step, head, mode=mode, **options)
        self.start, self.memory = (
            torch.tensor(self.arrays[name], requires_grad=True) for name in ("state", "memory")
        )
        self.sources = {
            "embedding": step.embedding.weight,
            "recurrence": step.recurrence,
            "head": head.weight,
            "bias": head.bias,
            "state": self.start,
            "memory": self.memory,
        }

    def nests(self):
        return {"hidden": (self.start, None), "count": 0}, {"memory": self.memory, "name": "text"}

    def __call__(self, **options):
        return self.decoder(self.tokens, *self.nests(), **options)

    def loss(self, **options):
        return self(targets=self.targets, **options)

    def plain_loop(self):
        (state, context), logits = self.nests(), []
        for token in self.tokens.unbind(1):
            features, state, _ = self.decoder.step(token, state, context)
            logits.append(self.decoder.head(features))
        return torch.stack(logits, 1)

    def plain_loss(self):
        return nn.functional.cross_entropy(self.plain_loop().transpose(1, 2), self.targets)

    def gradients(self, result, **options):
        sources = [*self.decoder.parameters(), self.start, self.memory]
        return torch.autograd.grad(result, [s for s in sources if s.requires_grad], **options)

    def as_float32(self):
        self.decoder.float()
        self.start, self.memory = (
            x.detach().float().requires_grad_() for x in (self.start, self.memory)
        )
        return self
