"""Running a model's Python once, whether its step turns out to recompute or to run in slabs.

The step starts on real tensors under a plan, and a script of its calls is kept. If it would break
the budget, its ops are taken back. The script is then performed on fake tensors for the recorder,
and the model carries on with those. If it then does what a recording would lose, the script is
performed on real tensors again. The step then recomputes, or its `BudgetError` can at least name
the least budget.
"""

import contextlib
import gc
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from slimskip.backends.algorithms.contents import Contents, within
from slimskip.backends.algorithms.planning import fit
from slimskip.backends.algorithms.planning.planner import Planner
from slimskip.backends.algorithms.tracing.building import Unstageable
from slimskip.backends.layer_calls import LayerCall
from slimskip.backends.layers_seen import LayersSeen, is_built
from slimskip.backends.libraries import is_keras_layer
from slimskip.backends.structures import flatten, rebuild
from slimskip.backends.torch import guards, internals
from slimskip.backends.torch.internals import is_fake
from slimskip.backends.torch.replay.watching.tape import active_tape
from slimskip.backends.torch.rows.tape import DeferringTape
from slimskip.backends.torch.tracing.recorder import OpRecorder, TracedRun, without_data
from slimskip.conversion.torch.slabs.hidden_state import HiddenState
from slimskip.conversion.torch.slabs.script import Script, substituted
from slimskip.conversion.torch.slabs.trial import OWN_BACKWARD, OutOfRoom, TrialTape
from slimskip.conversion.torch.slabs.whole_calls import WholeCalls, is_lean_part

# A fake tensor answers these as a real one would.
_OF_THE_LAYOUT = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point),
    torch.ops.prim.device.default,
}
_LOST = "it makes a tensor outside torch's functions, as compiled code does"
_OF_THE_GRAPH = (Tensor.grad_fn, Tensor.is_leaf)
# These change autograd's graph, or give other code a tensor's memory.
_BEYOND_A_SCRIPT = {
    *("register_hook", "retain_grad", "requires_grad_", "backward", "grad", "__set__"),
    *("numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "apply_"),
}


class Outline(NamedTuple):
    """A model's result without its tensors, for which `leaves` has None."""

    structure: Any
    leaves: Sequence[Any]

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        waiting = iter(tensors)
        return rebuild(self.structure, (next(waiting) if x is None else x for x in self.leaves))


class _Layers(LayersSeen):
    def __init__(self, model: nn.Module, tape: TrialTape) -> None:
        super().__init__(model)
        self._tape = tape

    def entered(self, call: LayerCall) -> None:
        if not is_built(call.layer):
            self._tape.refuse("its weights do not exist yet. Call it once on a small input")


class ForwardPass(TorchFunctionMode):
    """One forward pass. With `at_once` it starts on fake tensors.

    Attributes:
        inputs: the tensors among the arguments.
        has_gone_fake: whether the model was given fake tensors, or would have been at its end.
        outline: of the result, if `run` did not give that.
    """

    def __init__(
        self, planner: Planner, model: nn.Module, arguments: Any, at_once: bool = False
    ) -> None:
        super().__init__()
        self._planner, self._model, self._arguments = planner, model, arguments
        self.inputs = list({id(x): x for x in flatten(arguments) if torch.is_tensor(x)}.values())
        device = max(self.inputs, key=Tensor.dim).device
        self.tape, self._script = TrialTape(planner, model, not at_once), Script(device)
        self._hidden = HiddenState(device, self.tape.first_states)
        self._at_once, self.has_gone_fake = at_once, False
        self._recorder: OpRecorder | None = None  # while the model's tensors are fake
        self._while_fake, self._layers = contextlib.ExitStack(), _Layers(model, self.tape)
        self._node_number = internals.next_node_number()
        self._run: TracedRun | None = None
        self._whole = WholeCalls(self.tape)
        self._need_of_data = ""  # the obstacle, if it is only that a call failed on fake tensors
        self._real_results: list[Tensor] | None = None

    def run(self, call: Callable[..., Any]) -> list[Any]:
        """The result in a list if the pass is over. Otherwise ask for `recorded` or `for_real`."""
        (args, kwargs), tape = self._arguments, self.tape
        own = [vars(each) for each in self._model.modules()]
        attributes = Contents([*own, *within(x for each in own for x in each.values())])
        if is_lean_part(self._model):
            call = partial(self._whole.call, self._model, call)
        with self._while_fake, self._ending(attributes):
            with tape, self._layers.watching(), self._whole.within(self._model):
                self._hooks = internals.saved_tensor_hooks(False)
                if self._at_once:
                    self._go_fake()
                with self:
                    result = call(*args, **kwargs)
                self._check_since_last_call()
                tape.is_in_a_call = True
                tape.refuse(self._hidden.find_change())
                tape.check_unseen_writes()
                self._catch_up_if_refused()
            peak = max((x.least_if_held or x.peak_bytes for x, _ in tape.plans), default=0)
            fits = fit.fits(peak, self._planner.goal.max_bytes)
            if not self.has_gone_fake and (fits or tape.obstacle):
                return [result]
            self._note_result(result)
            del result
        self._hidden.forget_arrays()
        if tape.obstacles != {self._need_of_data}:
            self._real_results = None
        if self._script.held_by_model():
            gc.collect()
        if self._script.held_by_model():
            tape.refuse("it keeps a tensor that is not part of its result")
            self._real_results = None
            _drop_fakes(self._script, attributes)
        return []

    def recorded(self) -> TracedRun:
        if self.tape.obstacle or self._run is None:
            raise Unstageable(self.tape.obstacle)
        return self._run

    def for_real(self) -> list[Any]:
        """Recompute after all, and find the plan. The list has the result, unless that is lost."""
        if not self.tape.is_idle:
            return [] if self._real_results is None else [self.outline.filled(self._real_results)]
        (plans := self.tape.plans).clear()
        with DeferringTape(self._planner, self._model, lambda *plan: plans.append(plan)):
            results, _ = self._script.perform(wanted=self._outliving)
        if any(map(is_fake, results)):
            self.tape.refuse(_LOST)
        return [] if self.tape.obstacle else [self.outline.filled(results)]

    @contextlib.contextmanager
    def _ending(self, attributes: Contents) -> Iterator[None]:
        outside, self.tape.with_data = self.tape.with_data, self._with_data
        try:
            yield
        except BaseException as error:
            if _drop_fakes(self._script, attributes):
                error.add_note("To meet `max_bytes`, the model was given tensors without data.")
            raise
        finally:
            self.tape.with_data = outside  # or the two would keep each other alive
            if self.tape.is_idle:
                self._hidden.put_generators_back()
            self._script.end()

    def _note_result(self, result: Any) -> None:
        self._script.end()
        leaves = flatten(result)
        tensors = list(filter(torch.is_tensor, leaves))
        self._outliving = self._script.named((tensors, self._script.held_by_model()))
        others = [None if torch.is_tensor(leaf) else leaf for leaf in leaves]
        self.outline = Outline(rebuild(result, itertools.count()), others)
        if is_keras_layer(self._model):
            from slimskip.backends.keras.internals import mask_of

            if any(mask_of(each) is not None for each in tensors):
                self.tape.refuse("its result has a mask")
        if self._need_of_data:
            self._real_results = [self._script.stand_in(self._unless_lost(x)) for x in tensors]
        if not self.has_gone_fake and not self.tape.obstacle:
            self._go_fake()
        if self._recorder is not None and not self.tape.obstacle:
            self._run = self._recorder.finish(list(map(self._script.stand_in, tensors)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or (self.tape.obstacle and not self.has_gone_fake):
            return func(*args, **kwargs)
        if not all(issubclass(kind, Tensor) for kind in types):
            return NotImplemented  # such as a Keras variable, which calls again with its tensor
        if func in _OF_THE_LAYOUT and args:
            return func(self._script.stand_in(args[0]), *args[1:], **kwargs)
        given = flatten((args, kwargs))
        self._check_since_last_call()
        self._check_call(func, args)
        self.tape.is_in_a_call = True
        self.tape.refuse(self._hidden.find_change(given))
        try:
            return self._call(func, args, kwargs, given)
        finally:
            self._hidden.note(given)
            self.tape.is_in_a_call, self._node_number = False, internals.next_node_number()

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any], given: list[Any]) -> Any:
        tape, script = self.tape, self._script
        if not tape.obstacle and not self.has_gone_fake:
            with contextlib.suppress(OutOfRoom):
                script.layer = self._layers.current
                return script.add(func, args, kwargs)
            self._hidden.note(given)  # the call may have drawn
            self._go_fake()
        if not tape.obstacle:
            with self._recording():
                script.layer = self._layers.current
                return script.add(func, args, kwargs)
        self._catch_up_if_refused()
        args, kwargs = substituted(self._unless_lost, (args, kwargs))
        return script.call(func, args, kwargs)

    def _call_in_part(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = flatten((args, kwargs))
        self._check_call(func, args)
        self.tape.refuse(self._hidden.find_change(given))
        if self.tape.obstacle:
            raise Unstageable(self.tape.obstacle)
        with self._moving_generators():
            result = func(*args, **kwargs)
        self._hidden.note(given)
        return result

    def _go_fake(self) -> None:
        self._take_back()
        self.has_gone_fake = self.tape.is_idle = True
        self._while_fake.enter_context(without_data())
        script = self._script
        self._recorder = recorder = OpRecorder(lambda: script.layer)
        fakes = [(each, recorder.new_input(each, each.device)) for each in self.inputs]
        with self._recording():
            script.perform(fakes)

    def _take_back(self) -> None:
        self.tape.refuse(self._hidden.find_change())
        self.tape.take_back()
        self._hidden.put_generators_back()
        self._hidden.note()

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        """A failure inside it becomes the obstacle."""
        assert self._recorder is not None
        with self._moving_generators():
            try:
                self._whole.checked = self._call_in_part
                with internals.without_dispatch_modes(), self._recorder.recording():
                    yield
                self.tape.refuse(self._hidden.find_change(()))  # a whole call may seed
            except Unstageable as error:
                self.tape.refuse(str(error))
            except Exception as error:
                self._need_of_data = str(self._layers.failure(error, self._script.layer))
                self.tape.refuse(self._need_of_data)
            finally:
                self._whole.checked = None

    @contextlib.contextmanager
    def _moving_generators(self) -> Iterator[None]:
        recorder = self._recorder
        assert recorder is not None
        draws = recorder.draws
        yield
        if recorder.draws > draws:
            self._hidden.move_generators()

    def _catch_up_if_refused(self) -> None:
        if self.tape.obstacle and self.tape.is_idle:
            self._recorder, self.tape.is_idle = None, False
            self._while_fake.close()
            self._take_back()
            with torch.autograd.graph.saved_tensors_hooks(*self._hooks):
                self._script.perform()
            # A custom function that is given a fake tensor does not keep its stand-in's graph.
            held = self._script.held_by_model()
            self._graphs = [self._script.stand_in(each).grad_fn for each in held]
            self._hidden.note()

    def _with_data(self, tensor: Tensor) -> Any:
        self.tape.is_in_a_call = True
        with internals.without_functions():
            self._catch_up_if_refused()
        self.tape.is_in_a_call = False
        return self._script.stand_in(tensor)

    def _unless_lost(self, leaf: Any) -> Any:
        """No script has what compiled code made of fake tensors. Only the plan matters by now."""
        if not is_fake(self._script.stand_in(leaf)):
            return leaf
        self.tape.refuse(_LOST)
        like = {"dtype": leaf.dtype, "device": leaf.device, "requires_grad": leaf.requires_grad}
        return torch.zeros(leaf.shape, **like).clone()

    def _check_since_last_call(self) -> None:
        if internals.next_node_number() != self._node_number or active_tape() is not self.tape:
            self.tape.refuse(OWN_BACKWARD)

    def _check_call(self, func: Any, args: Any) -> None:
        name, attribute = getattr(func, "__name__", ""), getattr(func, "__self__", func)
        if guards.transformed():
            self.tape.refuse(f"{self._layers.current} uses `torch.func`")
        elif attribute is Tensor.data and name == "__set__":
            if not self.has_gone_fake:
                self.tape.note_assignment(args[0])
        elif name in _BEYOND_A_SCRIPT:
            called = f"sets `{attribute.__name__}`" if name == "__set__" else f"calls `{name}`"
            self.tape.refuse(f"{self._layers.current} {called}")
        elif any(attribute is each for each in _OF_THE_GRAPH) and _is_tracked_activation(args[0]):
            self.tape.refuse(f"{self._layers.current} looks at autograd's graph")


internals.hide_from_compiler(ForwardPass.__torch_function__)


def _is_tracked_activation(tensor: Tensor) -> bool:
    return tensor.requires_grad and not isinstance(tensor, nn.Parameter)


def _drop_fakes(script: Script, attributes: Contents) -> bool:
    """The step has failed, and must leave no tensor without data on the model."""
    if has_fakes := any(map(is_fake, script.held_by_model())):
        attributes.restore()
    return has_fakes
