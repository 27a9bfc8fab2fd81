"""Proof that a tensor which backward reads is still what forward read, or an error that names it.

A version counter cannot give that. It misses writes through `.data` and NumPy, and those of fused
optimisers. So a seal is a checksum. A CPU compares it at once. An accelerator would have to be
waited for, so there all seals are compared together when the backward pass ends.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from slimskip.backends.torch import checksums, internals
from slimskip.backends.torch.lifetimes import StorageReference

Owners = Sequence[Callable[[], Any]]  # weak references to the modules in which to look for a name

_MODIFIED = (
    "One of the variables needed for gradient computation has been modified by an inplace "
    "operation. Change it after backward, or change a copy. Received: a change to "
)

_audits: dict[int, "weakref.ref[_Audit]"] = {}  # of each backward pass that is under way


class Seal:
    """`subject` says in an error what was changed, if no module has a name for it."""

    __slots__ = ("_address", "_source", "expected", "subject")

    def __init__(self, tensor: Tensor, subject: str = "") -> None:
        self.expected = checksums.checksum(tensor)
        self.subject = subject or described(tensor.shape, tensor.dtype)
        self._source = StorageReference(tensor.untyped_storage())
        self._address = internals.address_of(tensor)

    def covers(self, tensor: Tensor) -> bool:
        """Whether it is in the memory that was sealed. A hook's copy is not, and may be rounded."""
        return self._source() is not None and internals.address_of(tensor) == self._address

    def is_broken(self, tensor: Tensor) -> bool:
        return self._differs(checksums.checksum(tensor))

    def verify(self, tensor: Tensor, owners: Owners) -> None:
        self.compare(checksums.checksum(tensor), owners)

    def compare(self, found: Tensor, owners: Owners) -> None:
        if not can_compare_at_once(found):
            _audit_of_this_pass().add(self, found, owners)
        elif self._differs(found):
            raise self.error(owners)

    def _differs(self, found: Tensor) -> bool:
        with internals.without_dispatch():
            return not torch.equal(found, self.expected)

    def error(self, owners: Owners) -> RuntimeError:
        return modified(self._source(), self.subject, owners)


def can_seal(tensor: Tensor) -> bool:
    return not (tensor.is_meta or internals.is_fake(tensor))


def can_compare_at_once(tensor: Tensor) -> bool:
    return tensor.is_cpu or internals.backward_pass() == -1


class _Audit:
    """The checksums that one backward pass has found on accelerators."""

    def __init__(self) -> None:
        self._found: dict[Seal, tuple[Tensor, Owners]] = {}

    def add(self, seal: Seal, found: Tensor, owners: Owners) -> None:
        with internals.without_dispatch():
            if is_captured(found):  # no Python runs with the graph, so the card has to object
                internals.assert_on_device((found == seal.expected).all())
                return
            if seal in self._found:  # a difference stays, even if the tensor is changed back
                found = torch.where(found == seal.expected, self._found[seal][0], found)
        self._found[seal] = found, owners

    @internals.hide_from_compiler
    def finish(self) -> None:
        seals, found = list(self._found), [each for each, _ in self._found.values()]
        for at in checksums.differing([seal.expected for seal in seals], found):
            raise seals[at].error(self._found[seals[at]][1])


def is_captured(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _audit_of_this_pass() -> _Audit:
    """The engine holds it until the pass ends, in whichever way."""
    number = internals.backward_pass()
    if number in _audits and (audit := _audits[number]()) is not None:
        return audit
    audit = _Audit()
    _audits[number] = weakref.ref(audit, partial(_audits.pop, number))
    internals.after_backward(audit.finish)
    return audit


@functools.lru_cache(maxsize=1024)
def described(shape: Sequence[int], dtype: torch.dtype) -> str:
    return f"a tensor of shape {tuple(shape)} and dtype {dtype}"


def modified(storage: torch.UntypedStorage | None, subject: str, owners: Owners) -> RuntimeError:
    return RuntimeError(_MODIFIED + (name_of(storage, owners) or subject))


def name_of(storage: torch.UntypedStorage | None, owners: Owners) -> str | None:
    names = (f"`{name}`" for name, x in tensors_of(owners) if x.untyped_storage() is storage)
    return next(names, None)


def tensors_of(owners: Owners) -> Iterable[tuple[str, Tensor]]:
    for owner in (each for reference in owners if isinstance(each := reference(), nn.Module)):
        for path, module in owner.named_modules(prefix=type(owner).__name__):
            own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
            for name, each in [*own, *vars(module).items()]:
                if type(each) in (Tensor, nn.Parameter) and each.layout == torch.strided:
                    yield f"{path}.{name}", each
