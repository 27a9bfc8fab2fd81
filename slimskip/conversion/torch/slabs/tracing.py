"""Recording a training step on fake tensors, and refusing whatever a trace would silently lose."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from slimskip.backends.algorithms.contents import Contents, is_same, within
from slimskip.backends.algorithms.slabs.program import Node, Program
from slimskip.backends.algorithms.tracing.building import Unstageable
from slimskip.backends.libraries import is_keras_layer
from slimskip.backends.structures import flatten, rebuild
from slimskip.backends.torch import internals
from slimskip.backends.torch.internals import is_fake
from slimskip.backends.torch.slabs.calls import is_random
from slimskip.backends.torch.slabs.recorder import Recorder
from slimskip.backends.torch.tracing.following import Call
from slimskip.conversion.torch.slabs.rehearsal import Script

_OF_AUTOGRAD = (Tensor.register_hook, Tensor.retain_grad, Tensor.requires_grad_)
_OF_THE_GRAPH = (Tensor.grad_fn, Tensor.is_leaf)


class Step(NamedTuple):
    """`leaves` has the result's parts, with None for each tensor. `structure` numbers them.

    Attributes:
        inputs: what to call each argument in an error.
        shared: the numbers of the results whose memory is also another's, or a given tensor's.
    """

    program: Program
    given: dict[Node, Tensor]
    script: Script
    structure: Any
    leaves: Sequence[Any]
    model: weakref.ref[nn.Module]
    inputs: dict[Node, str]
    shared: Collection[int]

    @property
    def on_cpu(self) -> bool:
        return all(tensor.is_cpu for tensor in self.given.values())


class _StepRecorder(Recorder):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.script, self._seed = Script(), torch.get_rng_state()

    def follow(self, call: Call) -> None:
        if is_random(call):
            self.check_seed()
        super().follow(call)
        self.script.add(call)

    def shared_among(self, results: Sequence[Tensor]) -> list[int]:
        storages = [each.untyped_storage() for each in results]
        return [
            number
            for number, own in enumerate(storages)
            if storages.count(own) > 1 or own in self._borrowed or not is_fake(results[number])
        ]

    def check_seed(self) -> None:
        with internals.without_dispatch_modes():
            if not torch.equal(torch.get_rng_state(), self._seed):
                raise Unstageable("it seeds torch's generator itself")


class _AsIfTracked(TorchFunctionMode):
    """Fake tensors have no graph. Code that asks is told what it would be told of real ones."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and is_fake(args[0]):
            if func == Tensor.requires_grad.__get__:  # type: ignore[attr-defined]
                return self._recorder.node_of(args[0]).needs_gradient
            is_question = getattr(func, "__self__", None) in _OF_THE_GRAPH
            if is_question and self._recorder.node_of(args[0]).needs_gradient:
                raise Unstageable(f"{self._recorder.layers.current} looks at autograd's graph")
            if func in _OF_AUTOGRAD:
                raise Unstageable(f"{self._recorder.layers.current} calls `{func.__name__}`")
        return func(*args, **(kwargs or {}))


def record(model: nn.Module, run: Callable[..., Any], arguments: Any, axes: range) -> Step:
    """`axes` are those of each input that has the first one's rank."""
    recorder, leaves = _StepRecorder(model), flatten(arguments)
    tensors = {id(leaf): leaf for leaf in leaves if torch.is_tensor(leaf)}
    rank = next(x.ndim for x in tensors.values() if is_image(x))
    first_node, inputs = internals.next_node_number(), {}
    with _unchanged(model), recorder.recording():
        fakes = {
            key: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
            for key, x in tensors.items()
        }
        for key, x in tensors.items():
            own = axes if x.ndim == rank else ()
            inputs[recorder.add_input(fakes[key], own, x.requires_grad)] = x
            recorder.script.stand_for(fakes[key], x)
        args, kwargs = rebuild(arguments, (fakes.get(id(leaf), leaf) for leaf in leaves))
        with _unchanged_arguments(args, kwargs), recorder.following(), _AsIfTracked(recorder):
            result = run(*args, **kwargs)
    if internals.next_node_number() != first_node:
        raise Unstageable("it uses a custom autograd function, a fused block or `checkpoint`")
    recorder.check_seed()
    parts = flatten(result)
    if is_keras_layer(model):
        from slimskip.backends.keras.internals import mask_of

        if any(mask_of(part) is not None for part in parts):
            raise Unstageable("its result has a mask")
    results = [part for part in parts if torch.is_tensor(part)]
    program, shared = recorder.finish(results), recorder.shared_among(results)
    structure = rebuild(result, iter(range(len(parts))))
    others = [None if torch.is_tensor(part) else part for part in parts]
    recorder.script.end()
    del result, results, parts, args, kwargs, fakes
    _refuse_leaks([weakref.ref(x) for x in recorder.known if is_fake(x)])
    names = {node: f"the model's input {number}" for number, node in enumerate(inputs)}
    given, owner = inputs | recorder.stores(), weakref.ref(model)
    return Step(program, given, recorder.script, structure, others, owner, names, shared)


def is_image(tensor: Any) -> bool:
    return torch.is_tensor(tensor) and tensor.ndim > 2 and tensor.layout == torch.strided


def obstacle_in(model: nn.Module, arguments: Any) -> str | None:
    """Why it cannot run in slabs, as far as that shows before it runs."""
    if internals.has_global_hooks():
        return "hooks are registered for all modules, and would be skipped"
    for name, module in model.named_modules():
        if module is not model and internals.has_hooks(module):
            return f"`{name}` has a hook, which would be skipped"
        if isinstance(module, torch.jit.ScriptModule):
            return "it has a scripted part"
    tensors = [*filter(torch.is_tensor, flatten(arguments)), *model.parameters(), *model.buffers()]
    if any(map(is_lazy, tensors)):
        return "its weights do not exist yet. Call it once on a small input"
    if any(internals.has_own_ops(type(each)) for each in tensors):
        return "it has sharded or quantised tensors"
    return None


@contextlib.contextmanager
def _unchanged(model: nn.Module) -> Iterator[None]:
    """A step in slabs could not make the same changes, so they are undone and refused."""
    before = {name: (module, dict(vars(module))) for name, module in model.named_modules()}
    own = within(value for _, attributes in before.values() for value in attributes.values())
    contents = Contents([*map(vars, model.modules()), *own])
    try:
        yield
        changed = set(map(id, contents.changed()))
        for name, (module, attributes) in before.items():
            if changed and (attribute := _changed_attribute(module, attributes, changed)):
                raise Unstageable(f"it keeps state in `{name}{'.' * bool(name)}{attribute}`")
    finally:
        contents.restore()


def _changed_attribute(module: nn.Module, old: dict[str, Any], changed: set[int]) -> str | None:
    for name, value in vars(module).items():
        # Keras makes notes of its own on each call. Only what `add_loss` was given matters.
        if is_keras_layer(module) and name.startswith("_") and not (name == "_losses" and value):
            continue
        if not is_same(old.get(name, old), value) or changed.intersection(map(id, within([value]))):
            return name
    return None


@contextlib.contextmanager
def _unchanged_arguments(args: Any, kwargs: Any) -> Iterator[None]:
    """The model is given copies of the containers, so the caller would not see a change."""
    contents = Contents(within([*args, *kwargs.values()], through_objects=True))
    yield
    if contents.changed():
        raise Unstageable("it changes a list, a dict or an object that it is given")


def _refuse_leaks(fakes: Sequence[weakref.ref[Tensor]]) -> None:
    if any(each() is not None for each in fakes):
        gc.collect()
        if any(each() is not None for each in fakes):
            raise Unstageable("it keeps a tensor that is not part of its result")
