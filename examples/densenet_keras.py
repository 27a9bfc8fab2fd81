"""Set a DenseNet-BC's memory and time beside the plain code's, then train it with Keras."""

import math
from collections.abc import Callable
from functools import partial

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


def describe_tensorflow() -> None:
    import tensorflow as tf

    from slimskip.backends.tensorflow.dense.choice import FAMILY

    versions = f"with TensorFlow {tf.__version__} and Keras {keras.__version__}"
    if cards := tf.config.get_visible_devices("GPU"):  # there Keras compiles with XLA by itself
        name = tf.config.experimental.get_device_details(cards[0]).get("device_name", "unnamed")
        print(f"Device: gpu:0 ({name}), {versions}", flush=True)
        obstacle = FAMILY.obstacle("GPU:0", "float32")
        path = f"TensorFlow's ops, since {obstacle.reason}" if obstacle else "Triton kernels"
        print(f"Path: XLA, with {path}")
    else:
        print(f"Device: cpu, {versions}")
        densenet_data.mention_unused_gpu('it needs `pip install "tensorflow[and-cuda]"`')
        print("Path: TensorFlow's ops")


def compare(step_in: Callable[[str], densenet_data.Step], mode: str) -> None:
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        describe_tensorflow()
        on_cpu = not tf.config.get_visible_devices("GPU")
        densenet_data.compare(step_in, mode, tf.test.experimental.sync_devices, on_cpu)
    elif keras.backend.backend() == "torch":
        import densenet_torch

        densenet_torch.compare(step_in, mode)


def main() -> None:
    flags = densenet_data.parse_flags(__doc__, depth=40, epochs=3)
    (images, labels), held_out = densenet_data.load(flags.data, flags.size)
    classes = int(max(labels.max(), held_out[1].max())) + 1
    steps = flags.epochs * math.ceil(len(labels) / flags.batch)

    def compiled(mode: str) -> keras.Model:
        model = densenet(images.shape[1:], classes, flags.layers, flags.growth, mode)
        rate = keras.optimizers.schedules.CosineDecay(1e-2, steps)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(rate), loss, metrics=["accuracy"])
        return model

    def step_in(mode: str) -> densenet_data.Step:
        return partial(compiled(mode).train_on_batch, images[: flags.batch], labels[: flags.batch])

    compare(step_in, flags.mode)

    keras.utils.set_random_seed(0)
    model = compiled(flags.mode)
    model.fit(images, labels, flags.batch, flags.epochs)
    print(f"held-out accuracy: {model.evaluate(*held_out, flags.batch, verbose=0)[1]:.1%}")


if __name__ == "__main__":
    main()
