"""Learn to pronounce English words with an attention decoder, in Keras on TensorFlow or torch.

python examples/seq2seq_keras.py [--pairs your_pairs.tsv]
"""

from collections.abc import Iterator, Sequence

import keras
import numpy as np
from keras import layers, ops
from seq2seq_data import END, START, Batch, Task, compare_memory, task_from

import slimskip
from slimskip.layers.keras import ChunkedModel, Decoder

EMBEDDING, WIDTH = 32, 128


def embedding(symbols: int) -> layers.Embedding:
    start = keras.initializers.RandomNormal(stddev=1.0)
    return layers.Embedding(symbols, EMBEDDING, embeddings_initializer=start)


class AttentionStep(keras.Layer):
    """One step of the decoder. Its state is the GRU's, and the features of the step before."""

    def __init__(self, symbols: int) -> None:
        super().__init__()
        self.embedding = embedding(symbols)
        self.cell = layers.GRUCell(WIDTH)
        self.mix = layers.Dense(WIDTH, "tanh")

    def call(self, token, state, memory):
        hidden, features = state
        hidden, _ = self.cell(ops.concatenate([self.embedding(token), features], 1), [hidden])
        attention = ops.softmax(ops.sum(memory * hidden[:, None], 2) / 4)
        read = ops.sum(attention[:, :, None] * memory, 1)
        features = self.mix(ops.concatenate([hidden, read], 1))
        return features, (hidden, features), attention


def build(sources: int, targets: int, mode: str) -> tuple[keras.Model, keras.Model, Decoder]:
    """The model that is trained, and the encoder and decoder that it is made of."""
    source, tokens = (keras.Input((None,), dtype="int64") for _ in range(2))
    reader = layers.Bidirectional(layers.GRU(WIDTH // 2, return_sequences=True))
    memory = reader(embedding(sources)(source))
    state = (memory[:, 0], ops.zeros_like(memory[:, 0]))
    decoder = Decoder(AttentionStep(targets), layers.Dense(targets), mode=mode)
    model = ChunkedModel([source, tokens], decoder(tokens, state, memory))
    return model, keras.Model(source, [state, memory]), decoder


def peak_of(mode: str, symbols: int, tokens: np.ndarray) -> int:
    model = build(2, symbols, mode)[0]
    model.compile("sgd", jit_compile=False)
    return slimskip.profile(
        lambda: model.train_on_batch([tokens, tokens], tokens), warmup=1
    ).peak_bytes


def inputs(task: Task) -> Iterator[tuple[tuple[np.ndarray, ...], np.ndarray]]:
    def variety(pair: tuple[Batch, Batch]) -> int:
        a, b = pair
        return (a.source.shape[1] != b.source.shape[1]) + (a.tokens.shape[1] != b.tokens.shape[1])

    # Keras takes every size that its first two batches share for a fixed one.
    kinds = {(b.source.shape[1], b.tokens.shape[1]): b for b in task.training}.values()
    batches = max(((a, b) for a in kinds for b in kinds), key=variety)
    while True:
        yield from (((batch.source, batch.tokens), batch.targets) for batch in batches)
        batches = task.shuffled()


def main(arguments: Sequence[str] | None = None) -> float:
    task, options = task_from(__doc__, arguments)
    compare_memory(peak_of)
    keras.utils.set_random_seed(options.seed)
    model, encoder, decoder = build(len(task.source), len(task.target), options.mode)
    updates = options.epochs * len(task.training)
    rate = keras.optimizers.schedules.CosineDecay(
        1e-4, updates - updates // 10, warmup_target=1e-2, warmup_steps=updates // 10
    )
    # XLA would compile again for each of the many lengths.
    model.compile(
        keras.optimizers.Adam(rate, global_clipnorm=1.0), metrics=["accuracy"], jit_compile=False
    )
    model.fit(inputs(task), steps_per_epoch=updates, shuffle=False)

    def translate(source: np.ndarray, beams: int) -> np.ndarray:
        state, memory = encoder(source)
        start = np.full(len(source), START)
        found = decoder.generate(
            start, state, memory, max_steps=task.max_steps, end_token=END, beams=beams
        )
        return ops.convert_to_numpy(found.tokens)

    return task.report(translate, options.unit, options.beams)


if __name__ == "__main__":
    main()
