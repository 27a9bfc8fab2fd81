"""Ways to change a tensor of floats. All but the first move no version counter."""

import ctypes

import torch


def through_a_view(x):
    x.detach()[..., :1].mul_(0.75)


def through_data(x):
    x.data.mul_(0.75)


def through_numpy(x):
    array = x.detach().numpy()
    array[...] = array[::-1].copy()  # the same values in other places


def one_element(x):
    x.data[(-1,) * x.ndim] += 0.5


def by_address(x):
    kind = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}[x.dtype]
    kind.from_address(x.data_ptr()).value += 0.5


WRITES = {
    write.__name__: write
    for write in (through_a_view, through_data, through_numpy, one_element, by_address)
}
