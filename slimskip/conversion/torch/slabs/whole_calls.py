"""Lean layers, compiled modules and scripted functions, each as a single call of a script.

On real tensors such a part runs as it is, and shows no calls that a script could hold. On fake ones
it runs plain and uncompiled. So its Python may run again, from the state that it first found.
"""

import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from slimskip.backends.algorithms.contents import Contents
from slimskip.backends.algorithms.loss.python_state import PythonState
from slimskip.backends.algorithms.tracing.building import Unstageable
from slimskip.backends.layers_seen import is_lean_layer
from slimskip.backends.libraries import is_keras_layer
from slimskip.backends.structures import flatten
from slimskip.backends.torch import guards, internals
from slimskip.conversion.torch.slabs.trial import OWN_BACKWARD, TrialTape

Checked = Callable[[Any, Any, dict[str, Any]], Any]

_thread = threading.local()


class WholeCalls:
    """`checked(func, args, kwargs)` makes each call inside a part. It is None on real tensors."""

    __slots__ = ("checked", "tape")  # so that no `PythonState` looks inside

    def __init__(self, tape: TrialTape) -> None:
        self.tape = tape
        self.checked: Checked | None = None

    @contextlib.contextmanager
    def within(self, model: nn.Module) -> Iterator[None]:
        """Meanwhile each part is one call for the innermost `TorchFunctionMode`."""
        _wrap_scripted_functions()
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, _thread, "calls", getattr(_thread, "calls", None))
            _thread.calls = self
            for module in _modules_in(model):
                if module is not model and (name := _entry_of(module)):
                    own = vars(module)
                    if name in own:
                        undo.callback(own.__setitem__, name, own[name])
                    else:
                        undo.callback(own.pop, name)
                    own[name] = functools.partial(self.call, module, getattr(module, name))
            yield

    def call(self, module: nn.Module | None, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self.tape.is_in_a_call or not has_torch_function([run]):
            return run(*args, **kwargs)
        return handle_torch_function(WholeCall(self, module, run), (), *args, **kwargs)


class WholeCall:
    """Each repeat finds Python's state as the first run did, and leaves it unchanged."""

    def __init__(self, calls: WholeCalls, module: nn.Module | None, run: Any) -> None:
        self._calls, self._run = calls, run
        self._modules = [] if module is None else _modules_in(module)
        self._go_back: list[Callable[[], None]] = []

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        state, checked = PythonState(self._modules), self._calls.checked
        scopes = Contents(self._keras_scopes(flatten((args, kwargs))))
        if state.names_an_iterator:
            self._calls.tape.refuse("a lean or compiled part uses an iterator")
        if checked is None:
            self._calls.tape.note_buffers(self._modules)
        with contextlib.ExitStack() as undo:
            go_back = [undo.callback(each) for each in (state.snapshot(), scopes.restore)]
            for each in self._go_back:
                each()
            if checked is None:
                result = self._run(*args, **kwargs)
            else:
                result = _OnFakes(checked).run(self._modules, self._run, args, kwargs)
            if not self._go_back:
                self._go_back = go_back
                undo.pop_all()
        return result

    def _keras_scopes(self, given: list[Any]) -> list[Any]:
        if not any(map(is_keras_layer, self._modules)):
            return []
        from slimskip.backends.keras.internals import mask_of, open_scopes

        if any(mask_of(each) is not None for each in given):  # a stand-in would have none
            self._calls.tape.refuse("a lean or compiled part is given a mask")
        return open_scopes()


class _OnFakes(TorchFunctionMode):
    def __init__(self, checked: Checked) -> None:
        super().__init__()
        self._checked, self._made = checked, list[weakref.ref[Tensor]]()
        self._node_number = internals.next_node_number()

    def run(self, modules: list[nn.Module], run: Any, args: Any, kwargs: Any) -> Any:
        """Raises `Unstageable` if the part does what a recording would lose."""
        with contextlib.ExitStack() as undo, self:
            for each in filter(is_lean_part, modules):
                undo.callback(vars(each).update, mode=each.mode)
                vars(each)["mode"] = "plain"
            result = run(*args, **kwargs)
        self._check_graph()
        if self._has_kept(known := flatten((args, kwargs, result))):
            gc.collect()
        if self._has_kept(known):
            raise Unstageable("it keeps a tensor that is not part of its result")
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._check_graph()
        result = self._checked(func, args, kwargs or {})
        made = filter(internals.is_fake, filter(torch.is_tensor, flatten(result)))
        self._made += map(weakref.ref, made)
        return result

    def _check_graph(self) -> None:
        if internals.next_node_number() != self._node_number:
            raise Unstageable(OWN_BACKWARD)

    def _has_kept(self, known: list[Any]) -> bool:
        """A view also keeps its base alive."""
        bases = [internals.base(each) for each in known if torch.is_tensor(each)]
        return bool({id(each()) for each in self._made} - set(map(id, (None, *known, *bases))))


def is_lean_part(module: nn.Module) -> bool:
    """A converted Keras model has a mode too, but only follows a plan."""
    return is_lean_layer(module) and not hasattr(module, "_slimskip_conversion")


def _modules_in(model: nn.Module) -> list[nn.Module]:
    """torch does not know of the layers that Keras holds in lists."""
    found, waiting = dict[int, nn.Module](), [model]
    while waiting:
        if id(module := waiting.pop()) not in found:
            found[id(module)] = module
            waiting += module.children()
            if is_keras_layer(module):
                from slimskip.backends.keras.internals import sublayers

                waiting += sublayers(module)
    return list(found.values())


def _entry_of(module: nn.Module) -> str:
    """The attribute through which a part is called. It is empty for any other module."""
    if internals.compiled_call(module):
        return internals.compiled_call.name
    return "forward" if guards.is_compiled(module) or is_lean_part(module) else ""


@functools.cache
def _wrap_scripted_functions() -> None:
    """They stay wrapped, and are left alone on a thread with no `WholeCalls`."""
    kind: Any = torch.jit.ScriptFunction
    original = kind.__call__

    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (calls := getattr(_thread, "calls", None)) is None:
            return original(function, *args, **kwargs)

        def run(*args: Any, **kwargs: Any) -> Any:
            if calls.checked is None:
                return original(function, *args, **kwargs)
            # Once the function has warmed up, it is fused and has an autograd node of its own.
            fresh = internals.function_from_graph(function.name, function.inlined_graph)
            rest = function.schema.arguments[len(args) :]
            # Its ops come from C++, so a function mode would see only the recorder's own calls.
            with internals.without_functions(), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
                return original(fresh, *args, *(kwargs.get(x.name, x.default_value) for x in rest))

        return calls.call(None, run, *args, **kwargs)

    kind.__call__ = call
