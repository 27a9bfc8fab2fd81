"""Prints how far each layer's training lies from plain mode's, on two logical devices."""

import json

import tensorflow as tf

WITH_NORMS = ("SkipConcat", "SkipSum", "SkipGraph", "Recompute")


def main():
    devices = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], devices)
    from tests.support.on_keras.every_layer import BUILDERS, build, distance, fit

    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    cases = [(name, {}) for name in BUILDERS]
    cases += [(name, {"synchronized": True}) for name in WITH_NORMS]
    distances = {}
    for name, norm in cases:
        with strategy.scope():
            changes = [fit(build(name, mode, **norm)) for mode in ("lean", "plain")]
        distances[f"{name} {norm}"] = float(distance(*changes))
    print(json.dumps(distances))


if __name__ == "__main__":
    main()
