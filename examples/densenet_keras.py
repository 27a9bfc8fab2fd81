"""Train a DenseNet-BC with Keras, then set its memory and time beside the plain code's."""

import math
import os

# Only this allocator tells the profiler what TensorFlow holds on a CPU.
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")

import densenet_data
import keras

from slimskip.layers.keras import DenseBlock, Transition

MOMENTUM = 0.9  # Keras's 0.99 would not settle in a few hundred steps


def densenet(shape: tuple[int, ...], classes: int, layers: int, growth: int, mode: str):
    images = keras.Input(shape)
    x = keras.layers.Conv2D(2 * growth, 3, padding="same", use_bias=False)(images)
    for index in range(3):
        x = DenseBlock(layers, growth, mode=mode, momentum=MOMENTUM)(x)
        if index < 2:
            x = Transition(x.shape[-1] // 2, mode=mode, momentum=MOMENTUM)(x)
    x = keras.layers.ReLU()(keras.layers.BatchNormalization(momentum=MOMENTUM)(x))
    return keras.Model(
        images, keras.layers.Dense(classes)(keras.layers.GlobalAveragePooling2D()(x))
    )


def main() -> None:
    flags = densenet_data.parse_flags(__doc__, depth=40, epochs=3)
    (images, labels), held_out = densenet_data.load(flags.data, flags.size)
    classes = int(max(labels.max(), held_out[1].max())) + 1
    steps = flags.epochs * math.ceil(len(labels) / flags.batch)
    keras.utils.set_random_seed(0)

    def compiled(mode: str) -> keras.Model:
        model = densenet(images.shape[1:], classes, flags.layers, flags.growth, mode)
        rate = keras.optimizers.schedules.CosineDecay(1e-2, steps)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(rate), loss, metrics=["accuracy"])
        return model

    model = compiled(flags.mode)
    model.fit(images, labels, flags.batch, flags.epochs)
    print(f"held-out accuracy: {model.evaluate(*held_out, flags.batch, verbose=0)[1]:.1%}")

    def step(model: keras.Model):
        return lambda: model.train_on_batch(images[: flags.batch], labels[: flags.batch])

    densenet_data.compare({"plain": step(compiled("plain")), flags.mode: step(model)})


if __name__ == "__main__":
    main()
