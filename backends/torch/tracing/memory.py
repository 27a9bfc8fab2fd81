"""An upper bound on a torch model's memory, from a run on fake tensors."""

import math
import re
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from slimskip.backends.structures import flatten
from slimskip.backends.torch.internals import is_fake
from slimskip.backends.torch.ops.reach import CONVOLUTIONS

_CONVOLUTION = re.compile(CONVOLUTIONS)
# Ops that may copy their input and their output to another layout or precision.
_COPYING = re.compile(
    r".*(pool|upsample|norm|linear|matmul|einsum|tensordot|shuffle|softmax|pad).*"
)


class MemoryCount:
    """Fake storages die when real ones would, so this follows the model's own references."""

    def __init__(self, image: torch.Tensor) -> None:
        self._storages = {id(image.untyped_storage())}
        self._in_use = nbytes_of(image)

    def during(self, op: str, arguments: dict[str, Any], outputs: Sequence[torch.Tensor]) -> int:
        """Count an op's outputs, and return the bytes in use while it runs."""
        for tensor in outputs:
            storage = tensor.untyped_storage()
            if is_fake(tensor) and id(storage) not in self._storages:
                self._storages.add(id(storage))
                self._in_use += storage.nbytes()
                weakref.finalize(storage, self._release, id(storage), storage.nbytes())
        return self._in_use + _scratch_bytes(op, arguments, outputs[0])

    def _release(self, key: int, nbytes: int) -> None:
        self._storages.discard(key)
        self._in_use -= nbytes


def nbytes_of(tensor: torch.Tensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def _scratch_bytes(op: str, arguments: dict[str, Any], output: torch.Tensor) -> int:
    """An upper bound on what the op's kernel takes while it runs."""
    if not _CONVOLUTION.fullmatch(op):
        operands = [leaf for leaf in flatten(arguments) if isinstance(leaf, torch.Tensor)]
        promoted = [x for x in operands if x.dtype != output.dtype and op != "_to_copy"]
        scratch = sum(x.numel() * output.dtype.itemsize for x in promoted)
        if _COPYING.fullmatch(op):
            indices = 8 * output.numel() if op.startswith("max_pool") else 0
            scratch += sum(map(nbytes_of, [*operands, output])) + indices
        return scratch
    x, weight = arguments["input"], arguments["weight"]
    rank, taps = weight.ndim - 2, math.prod(weight.shape[2:])
    # Vector units want channels in blocks, so a kernel copies both sides to a padded layout.
    channels = [each.shape[-rank - 1] for each in (x, output)]
    padding = [math.ceil(count / 16) * 16 / count for count in channels]
    scratch = int(nbytes_of(x) * padding[0] + nbytes_of(output) * padding[1])
    # The weight is first copied to the input's layout, and from there to the padded one.
    scratch += int(nbytes_of(weight) * (1 + padding[0] * padding[1]))
    if arguments["padding"] == "same" or max(arguments["stride"]) > 1:
        scratch += nbytes_of(x)  # a padded or a thinned copy
    is_transposed = "transpose" in op or arguments.get("transposed")
    direct = (
        x.dtype == torch.float32
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
        and math.prod(x.shape[:4]) > 20480
        and arguments["groups"] == 1
        and max(arguments["dilation"]) == 1
        and not is_transposed
    )
    if x.device.type != "cpu":
        return 2 * scratch
    if direct:
        return scratch
    # The other kernels unfold their input into a matrix.
    wide, narrow = (1, x) if is_transposed else (0, output)
    return int(scratch + nbytes_of(narrow) // channels[1 - wide] * channels[wide] * taps)
