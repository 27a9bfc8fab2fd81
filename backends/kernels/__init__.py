"""Triton kernels over pointers and strides. Nothing here imports torch or TensorFlow.

`launch`, `selection` and `dispatch` do not import Triton either, so any module may import them.

- Triton's own launch path is not used: it takes torch's stream, and its alignment rule misses
  widths such as 12.
- In TensorFlow, a launch is an XLA custom call with in-place aliases. Its handler knows version 0.4
  of XLA's interface, and falls back with a warning on any other.
- Panel sizes come from the compiler's register counts, not from timings.
- Triton is not imported after a TensorFlow older than 2.22, which can crash the process.
"""
