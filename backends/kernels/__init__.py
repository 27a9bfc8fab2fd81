"""Triton kernels over pointers and strides. Nothing here imports torch or TensorFlow.

`launch`, `selection` and `dispatch` do not import Triton either, so any module may import them.
"""
