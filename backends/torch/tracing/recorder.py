"""Running torch code on fake tensors, and writing down each op at the level of its rule."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from slimskip.backends.algorithms.planning.graph import Graph, Op
from slimskip.backends.structures import flatten, map_leaves
from slimskip.backends.torch import internals
from slimskip.backends.torch.internals import is_fake
from slimskip.backends.torch.lifetimes import StorageFollower
from slimskip.backends.torch.ops import reach
from slimskip.backends.torch.ops.operation import Memory, Operation, Traced, traced_in
from slimskip.backends.torch.ops.traits import traits_of
from slimskip.backends.torch.tracing.constants import Constants, storage_or_self


class TracedRun(NamedTuple):
    """A run of a model. It holds no fake tensor. `graph` has one op for each of `operations`."""

    inputs: Sequence[Traced]
    operations: Sequence[Operation]
    results: Sequence[Traced]
    graph: Graph


class _Memories(StorageFollower[Memory]):
    """Fake storages die when real ones would, so this follows the model's own references."""

    def __init__(self) -> None:
        super().__init__()
        self._views: list[object] = []
        self._ops: list[Op] = []
        self._sizes: list[int] = []
        self._dropped: list[int | None] = []

    def __len__(self) -> int:
        return len(self._sizes)

    def of(self, tensor: Tensor) -> Memory:
        if (memory := self.known_entry(storage := storage_or_self(tensor))) is None:
            memory = Memory(self.follow(storage), len(self), not is_fake(tensor))
            self.entries[id(storage)] = memory
            self._sizes.append(0)
            self._dropped.append(None)
        if storage is not tensor:  # an op may have resized it
            self._sizes[memory.number] = max(self._sizes[memory.number], storage.nbytes())
        return memory

    def share(self, view: Tensor, base: Tensor) -> None:
        """A real tensor's view is a fake one. Its storage is held, so that its id stays its own."""
        if self.known_entry(storage := storage_or_self(view)) is None:
            self.entries[id(storage)] = self.of(base)
            self._views.append(storage)

    def forget(self, entry: Memory) -> None:
        super().forget(entry)
        self._dropped[entry.number] = len(self._ops)

    def add(self, op: Operation, first_new: int) -> None:
        self.forget_dead()
        reads = tuple(each.memory.number for each in traced_in(op.given))
        made = {each.memory.number for each in op.results if not each.memory.is_given}
        self._ops.append(Op(reads, tuple(x for x in sorted(made) if x >= first_new), 0))

    def graph(self) -> Graph:
        self.forget_dead()
        return Graph(self._ops, self._sizes, self._dropped)


@contextlib.contextmanager
def without_data() -> Iterator[None]:
    """The global settings for as long as a model holds fake tensors."""
    with contextlib.ExitStack() as stack:
        # A failed op is reported by its exception, and needs no traceback in the log as well.
        log = logging.getLogger(internals.FAKE_TENSORS)
        stack.callback(setattr, log, "disabled", log.disabled)
        log.disabled = True
        if internals.COMPILER in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # A kernel of the user's own would otherwise be launched on a null pointer, unseen.
        stack.enter_context(
            internals.patch_fake_config(fake_tensor_allow_unsafe_data_ptr_access=False)
        )
        yield


class _PastTheDispatcher(TorchFunctionMode):
    """Two uses of a real tensor are not ops. One would put a fake tensor in a weight's place."""

    def __init__(self, constants: Constants) -> None:
        super().__init__()
        self._constants = constants

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.tolist and not is_fake(args[0]):
            return func(self._constants.present_value(args[0]))
        if func == Tensor.data.__set__ and not is_fake(args[0]):  # type: ignore[attr-defined]
            old, new = args
            if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
                raise RuntimeError("it gives a weight another shape, dtype or device")
            with torch.no_grad():
                old.copy_(new)
            return None
        return func(*args, **(kwargs or {}))


class OpRecorder(internals.dispatch_mode.get()):  # type: ignore[misc]
    """Use it inside `without_data`. `layer()` names the layer that is running."""

    def __init__(self, layer: Callable[[], str]) -> None:
        super().__init__()
        self._layer, self._constants = layer, Constants()
        self._fakes = internals.fake_mode(allow_non_fake_inputs=True)
        self.draws = 0  # how many random ops it has seen
        self._inputs: list[Traced] = []
        self._operations: list[Operation] = []
        self._traced, self._memories = WeakIdKeyDictionary(), _Memories()

    def new_input(self, like: Tensor, device: torch.device) -> Tensor:
        with internals.without_dispatch_modes(), self._fakes:
            fake = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
            self._inputs.append(self._describe(fake.requires_grad_(like.requires_grad)))
        return fake

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Inside it, new tensors are fake and no real one changes. It may be entered many times."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)  # or a later step could be given a fake weight
            # Autograd would take `linear`, `pad` and the norms apart before they arrive.
            stack.enter_context(internals.below_autograd())
            with self._fakes, self, _PastTheDispatcher(self._constants):
                yield

    def finish(self, results: Sequence[Tensor]) -> TracedRun:
        described = list(map(self._describe, results))
        return TracedRun(self._inputs, self._operations, described, self._memories.graph())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if func is torch.ops.aten.repeat_interleave.self_Tensor and _is_known_number(args[1]):
            # Keras's upsampling before 3.16. Given a tensor, torch cannot tell the result's size.
            repeats = int(args[1])
            with self:
                return torch.repeat_interleave(args[0], repeats, *args[2:], **kwargs)
        if (rule := reach.rule_of(func)) is None and internals.can_decompose(func)():
            with self:
                return func.decompose(*args, **kwargs)
        if torch.Tag.data_dependent_output in func.tags:
            if (answer := self._constants.compute(func, args, kwargs)) is not None:
                return answer
            args = [x if is_fake(x) else self._constants.present_value(x) for x in args]
        return self._record(func, rule, args, kwargs)

    def _record(self, func: Any, rule: reach.Rule | None, args: Any, kwargs: Any) -> Any:
        traits, schema = traits_of(func), internals.schema(func).arguments
        passed = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
        operands = [leaf for leaf in flatten(passed) if torch.is_tensor(leaf)]
        written = flatten([passed.get(name) for _, name in traits.writes])
        given = map_leaves(lambda x: self._describe(x) if torch.is_tensor(x) else x, passed)
        # A real tensor is a counter or a running statistic, which must stay as it is.
        result = written[0] if written and not is_fake(written[0]) else func(*args, **kwargs)
        tensors = [leaf for leaf in flatten(result) if torch.is_tensor(leaf)]
        if written:  # an op need not return what it writes
            self._constants.write(func, args, kwargs, written)
            tensors += [x for x in written if not any(x is each for each in tensors)]
        elif not tensors or any(result is each for each in operands):  # as dropout in evaluation
            return result
        else:
            self._constants.follow(func, args, kwargs, tensors)
        if func.is_view and traits.name != "lift_fresh":
            for tensor in tensors:
                self._memories.share(tensor, operands[0])
        first_new = len(self._memories)
        results = list(map(self._describe, tensors))
        defaults = {each.name: each.default_value for each in schema}
        operation = Operation(
            func,
            traits,
            rule,
            given,
            defaults | {name: value for name, value in given.items() if value is not None},
            results,
            flatten([given.get(name) for _, name in traits.writes]),
            self._layer(),
            torch.is_grad_enabled(),
        )
        self._operations.append(operation)
        self._memories.add(operation, first_new)
        self.draws += operation.is_random
        # Fake tensors have no graph, but code that asks them gets plain code's answer.
        tracks = operation.passes_gradient and any(each.requires_grad for each in operands)
        for tensor in filter(is_fake, tensors) if tracks or traits.name == "detach_" else ():
            tensor.requires_grad = tracks and (tensor.is_floating_point() or tensor.is_complex())
        return result

    def _describe(self, tensor: Tensor) -> Traced:
        """An assignment to `.data` gives a tensor another memory and layout without any op."""
        is_real, is_dense = not is_fake(tensor), tensor.layout == torch.strided
        memory = self._memories.of(tensor)
        strides, offset = (tensor.stride(), tensor.storage_offset()) if is_dense else (None, 0)
        layout = tuple(tensor.shape), strides, int(offset), tensor.dtype
        known: Traced | None = self._traced.get(tensor)
        if known is None or known.memory is not memory or known.layout != layout:
            is_contiguous, real = is_dense and tensor.is_contiguous(), tensor if is_real else None
            known = Traced(*layout, tensor.device, is_contiguous, memory, real)
            self._traced[tensor] = known
        return known


def _is_known_number(tensor: Tensor) -> bool:
    return tensor.numel() == 1 and getattr(tensor, "constant", tensor) is not None
