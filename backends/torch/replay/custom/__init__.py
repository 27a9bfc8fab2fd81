"""Replaying code that is not torch's own, without trusting it.

- `functions`: a custom autograd function whose ops are visible. Those ops are replayed, and
  never its Python.
- `kernels`: an op of another library, or a function that the user has registered. It runs again as
  a whole, and `purity` tries that out first.
"""
