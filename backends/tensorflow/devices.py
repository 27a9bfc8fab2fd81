"""Where an op runs, under one short name such as "GPU:0" for every way to spell it."""

import functools

import tensorflow as tf


@functools.cache
def short_name(device: str) -> str | None:
    """None if it names no kind of device."""
    spec = tf.DeviceSpec.from_string(device)
    return f"{spec.device_type}:{spec.device_index or 0}" if spec.device_type else None


def is_gpu(device: str | None) -> bool:
    """Any accelerator is taken for one."""
    return device is not None and not device.startswith("CPU")


def default_device() -> str:
    with tf.init_scope():
        return short_name(tf.identity(0.0).device) or "CPU:0"


class Placement:
    """For a graph. An op that names no device, or one that is not there, runs on the default."""

    def __init__(self) -> None:
        self._present = {short_name(each.name) for each in tf.config.list_logical_devices()}
        self._default = default_device()

    def of(self, requested: str) -> str:
        name = short_name(requested)
        return name if name and name in self._present else self._default
