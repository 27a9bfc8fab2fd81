"""A recurrent toy model in NumPy, and searches over it that share nothing with the library's."""

import numpy as np

CLASSES, WIDTH, END = 3, 4, 2


def problem(seed, batch=2):
    random = np.random.default_rng(seed)
    shapes = {"embedding": (CLASSES, WIDTH), "head": (WIDTH, CLASSES)}
    shapes |= {"state": (batch, WIDTH), "context": (batch, WIDTH)}
    return {name: random.standard_normal(shape) for name, shape in shapes.items()}


def search(arrays, row, steps, penalty=0.0, width=None):
    """(tokens, score, states) of each sequence, the best first. No `width` tries them all."""
    found = [((), 0.0, (arrays["state"][row],))]
    for _ in range(steps):
        longer = []
        for tokens, score, states in found:
            if END in tokens:
                longer.append((tokens, score, states))
                continue
            state = np.tanh(
                states[-1] + arrays["embedding"][(0, *tokens)[-1]] + arrays["context"][row]
            )
            logits = state @ arrays["head"]
            for token, each in enumerate(logits - np.log(np.exp(logits).sum())):
                longer.append(((*tokens, token), score + each, (*states, state)))
        found = sorted(longer, key=lambda each: -each[1] / len(each[0]) ** penalty)[:width]
    return [(tokens, score, np.array(states[1:])) for tokens, score, states in found]


def assert_found(result, arrays, steps, penalty, width, pad):
    """`result` holds NumPy arrays, with an axis for the best beams."""
    tokens, lengths, scores, extras = result
    assert tokens.shape[2] == lengths.max()
    for row in range(len(tokens)):
        expected = search(arrays, row, steps, penalty, width)[: tokens.shape[1]]
        assert len(expected) == tokens.shape[1]
        for at, (sequence, score, states) in enumerate(expected):
            padding = [pad] * (tokens.shape[2] - len(sequence))
            assert (tokens[row, at].tolist(), lengths[row, at]) == (
                [*sequence, *padding],
                len(sequence),
            )
            np.testing.assert_allclose(scores[row, at], score, atol=1e-9)
            np.testing.assert_allclose(extras[row, at, : len(sequence)], states, atol=1e-9)
