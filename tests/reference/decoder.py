"""A small attention decoder, its loss and greedy decoding, one row and one step at a time.

Gradients come from complex steps, which are exact to rounding.
"""

import numpy as np

CLASSES, WIDTH, POSITIONS = 7, 3, 4


def problem(seed, batch, steps):
    """Arrays that have gradients, by name; then tokens and targets."""
    rng = np.random.default_rng(seed)
    shapes = {
        "embedding": (CLASSES, WIDTH),
        "recurrence": (WIDTH, WIDTH),
        "head": (CLASSES, WIDTH),
        "bias": (CLASSES,),
        "state": (batch, WIDTH),
        "memory": (batch, POSITIONS, WIDTH),
    }
    arrays = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    tokens, targets = rng.integers(CLASSES, size=(2, batch, steps))
    return arrays, tokens, targets


def log_softmax(logits):
    shifted = logits - logits.real.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def decode(arrays, tokens, forced=None):
    """Logits and attention, each [batch, steps, ...]."""
    logits, attentions = [], []
    for row, (state, memory) in enumerate(zip(arrays["state"], arrays["memory"], strict=True)):
        for step, token in enumerate(tokens[row]):
            if step and forced is not None and not forced[row, step]:
                token = logits[-1].real.argmax()
            attention = np.exp(log_softmax(memory @ state))
            state = np.tanh(
                arrays["embedding"][token] + state @ arrays["recurrence"] + attention @ memory
            )
            logits.append(arrays["head"] @ state + arrays["bias"])
            attentions.append(attention)
    return np.reshape(logits, (*tokens.shape, -1)), np.reshape(attentions, (*tokens.shape, -1))


def cross_entropy(logits, targets, weights=None, label_smoothing=0.0, reduction="mean"):
    """Negative targets are padding."""
    weights = (targets >= 0) * (1.0 if weights is None else weights)
    classes = logits.shape[-1]
    wanted = (1 - label_smoothing) * (targets[..., None] == np.arange(classes))
    losses = -((wanted + label_smoothing / classes) * log_softmax(logits)).sum(-1) * weights
    if reduction == "none":
        return losses
    return losses.sum() / (weights.sum() if reduction == "mean" and weights.any() else 1)


def gradients(function, arrays):
    found = {name: np.zeros_like(array) for name, array in arrays.items()}
    for name, array in arrays.items():
        for index in np.ndindex(array.shape):
            nudged = array.astype(complex)
            nudged[index] += 1e-30j
            found[name][index] = np.imag(function({**arrays, name: nudged})) / 1e-30
    return found


def greedy(arrays, start, max_steps, end, pad):
    """Tokens, lengths and scores. `end` has a token for each row."""
    shape = (len(start), max_steps)
    logits, _ = decode(arrays, np.broadcast_to(start[:, None], shape), np.zeros(shape, bool))
    tokens, scores = logits.argmax(-1), log_softmax(logits).max(-1)
    lengths = []
    for row, last in enumerate(end):
        ends = np.flatnonzero(tokens[row] == last)
        lengths.append(ends[0] + 1 if len(ends) else max_steps)
        tokens[row, lengths[-1] :] = pad
        scores[row, lengths[-1] :] = 0
    return tokens[:, : max(lengths)], np.array(lengths), scores.sum(1)
