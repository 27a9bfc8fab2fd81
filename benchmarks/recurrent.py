"""Unchanged recurrent layers over long sequences, which `convert` runs in segments."""

from functools import partial

from benchmarks.harness import Case, Step
from benchmarks.tables import ENGINES, Table, backend_for, race
from benchmarks.training import step_of

BATCH, STEPS, FEATURES, WIDTH = 16, 1000, 16, 64


def keras_step(is_lean: bool, engine: str) -> Step:
    import keras

    import slimskip

    keras.utils.set_random_seed(0)
    stack = [keras.layers.LSTM(WIDTH, return_sequences=True) for _ in range(2)]
    model = keras.Sequential([keras.Input((STEPS, FEATURES)), *stack, keras.layers.Dense(1)])
    model = slimskip.convert(model) if is_lean else model
    model.compile("sgd", "mse", jit_compile=engine == "xla")
    x, y = (keras.random.normal((BATCH, STEPS, width)) for width in (FEATURES, 1))
    return lambda: model.train_on_batch(x, y)


def torch_step(is_lean: bool, kind: str) -> Step:
    import torch

    import slimskip

    torch.manual_seed(0)
    model, x = getattr(torch.nn, kind)(FEATURES, WIDTH, 2), torch.randn(STEPS, BATCH, FEATURES)
    model = slimskip.convert(model) if is_lean else model
    return step_of(model, lambda: model(x)[0].mean())


def cases(builder: str, **options: str) -> dict[str, Case]:
    return {
        name: Case(f"benchmarks.recurrent:{builder}", {"is_lean": name == "lean", **options})
        for name in ("plain", "lean")
    }


def in_keras(engine: str) -> Table:
    title = f"Keras's `LSTM`, {ENGINES[engine]}"
    return race(title, cases("keras_step", engine=engine), env=backend_for(engine))


def in_torch(kind: str) -> Table:
    return race(f"`nn.{kind}`", cases("torch_step", kind=kind))


TABLES = {
    "keras-xla": partial(in_keras, "xla"),
    "keras-graph": partial(in_keras, "graph"),
    "lstm": partial(in_torch, "LSTM"),
    "gru": partial(in_torch, "GRU"),
}
