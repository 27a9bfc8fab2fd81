"""The model that a step runs, and trials without data of what the advice would do to it.

Nothing here keeps a model or a tensor alive.
"""

import contextlib
import copy
import math
import sys
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from slimskip.backends.algorithms.planning.planner import Planner
from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.algorithms.planning.summary import Summary
from slimskip.backends.algorithms.tracing.building import Unstageable
from slimskip.backends.frameworks import dtype_name, framework_of
from slimskip.backends.layer_calls import LayerCall
from slimskip.backends.libraries import is_keras_layer
from slimskip.backends.runners import choose_runners, default_axes
from slimskip.backends.structures import flatten, rebuild
from slimskip.tiling.cover_search import CoverSearch, Inexact
from slimskip.tiling.stages import Stages

_TILE_SIZES = (256, 128, 64, 32, 16)
_WORTHWHILE = 0.7  # advice must bring the peak below this share of the measured one


@dataclass(frozen=True)
class _Blank:
    """A tensor's description, without its data."""

    shape: tuple[int, ...]
    dtype: Any
    strides: tuple[int, ...] = ()
    device: Any = None  # in torch


class Tiles(NamedTuple):
    size: int | None
    obstacle: str = ""


class Subject:
    """A model is a layer with weights that is called from outside any other."""

    def __init__(self) -> None:
        self._latest: Any = lambda: None
        self._depth = 0
        self._arguments: Any = None
        self._leaves: list[Any] = []
        self._casts: dict[str, Any] = {}
        self.is_one_model, self.chunks_loss = True, False
        self.goal: Goal | None = None  # of the latest plan

    def note_goal(self, goal: Goal, plan: Summary) -> None:
        self.goal = goal
        self.chunks_loss |= bool(plan.rows)

    @contextlib.contextmanager
    def around(self, call: LayerCall) -> Iterator[None]:
        layer = call.layer
        is_ours = type(layer).__module__.startswith("slimskip.")
        self.chunks_loss |= is_ours and hasattr(layer, "head") and layer.mode != "plain"
        if not self._depth and _runs_a_model(call):
            earlier = self._latest()
            self.is_one_model &= earlier is None or earlier is layer
            self._latest, self._arguments = weakref.ref(layer), None
            with contextlib.suppress(Exception):  # then there is no trial
                self._note(call)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def _note(self, call: LayerCall) -> None:
        self._leaves = list(map(_blank, leaves := flatten(call.arguments)))
        self._arguments = rebuild(call.arguments, iter(range(len(leaves))))
        if torch := sys.modules.get("torch"):
            casting = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
            self._casts = {kind: torch.get_autocast_dtype(kind) for kind in casting}

    def _model(self) -> Any:
        """None if a trial would not be faithful, or would show its tensors to the user's hooks."""
        model = self._latest()
        if model is None or self._arguments is None or not self.is_one_model:
            return None
        if hasattr(model, "modules"):
            from slimskip.backends.torch.internals import has_global_hooks, has_hooks

            if has_global_hooks() or any(map(has_hooks, model.modules())):
                return None
        return model

    def tiles(self, peak: int) -> Tiles | None:
        """A size with which `tiled` saves memory, or what stands in the way. None if unknown."""
        if (model := self._model()) is None:
            return None
        if len(images := [leaf for leaf in self._leaves if isinstance(leaf, _Blank)]) != 1:
            return Tiles(None, "the model takes several tensors")
        try:
            with warnings.catch_warnings(action="ignore"):
                return _find_tiles(model, images[0], peak)
        except (ValueError, Unstageable) as error:
            return Tiles(None, str(error).rpartition("Received: ")[2])
        except Exception:
            return None

    def planned_peaks(self) -> tuple[int, int] | None:
        """The peaks that the planner expects for a torch model, converted and plain."""
        if (model := self._model()) is None or is_keras_layer(model):
            return None
        try:
            with warnings.catch_warnings(action="ignore"):
                return self._plan(model)
        except Exception:  # it branches on data, or has ops that need it
            return None

    def _plan(self, model: Any) -> tuple[int, int] | None:
        from slimskip.backends.torch import internals
        from slimskip.backends.torch.replay.planned import PlannedTape

        torch = sys.modules["torch"]
        # A copy is run, and any op on a real tensor raises, so the user's model cannot change.
        fakes = internals.fake_mode()
        held = (x for m in model.modules() for x in flatten(vars(m)) if torch.is_tensor(x))
        twin = copy.deepcopy(model, {id(tensor): fakes.from_tensor(tensor) for tensor in held})
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            for kind, dtype in self._casts.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            stack.enter_context(fakes)
            leaves = (
                torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=x.device)
                if isinstance(x, _Blank)
                else x
                for x in self._leaves
            )
            args, kwargs = rebuild(self._arguments, leaves)
            plans = []
            with PlannedTape(Planner(Goal()), None, lambda plan, _: plans.append(plan)):
                result = twin(*args, **kwargs)
            del result  # not before the plan, which must see what outlives the pass
        return next(((plan.peak_bytes, plan.plain_peak_bytes) for plan in plans), None)


def _runs_a_model(call: LayerCall) -> bool:
    if not is_keras_layer(call.layer):
        return any(True for _ in call.layer.parameters())
    keras = sys.modules["keras"]
    is_built_on = any(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten(call.arguments))
    return not is_built_on and (isinstance(call.layer, keras.Model) or bool(call.layer.weights))


def _blank(leaf: Any) -> Any:
    if isinstance(leaf, int | float | str):
        return leaf
    batch, *sizes = leaf.shape or (None,)
    shape = (batch or 1, *map(int, sizes)) if len(leaf.shape) else ()
    if framework_of(leaf) != "torch":
        return _Blank(shape, dtype_name(leaf))
    return _Blank(shape, leaf.dtype, leaf.stride(), leaf.device)


def _find_tiles(model: Any, image: _Blank, peak: int) -> Tiles:
    if image.device is None:
        x = np.broadcast_to(np.zeros((), image.dtype), image.shape)
    else:
        x = sys.modules["torch"].zeros((), dtype=image.dtype, device="cpu").expand(image.shape)
    runner = choose_runners(model, x, None)[0]
    axes = list(default_axes(runner.channels_last, model, len(image.shape)))
    with contextlib.suppress(Inexact):
        search = CoverSearch(runner, image.shape, axes, None)
        for size in _TILE_SIZES:
            tile = search.by_size(dict.fromkeys(axes, size)).tile_shape
            if math.prod(tile) <= math.prod(image.shape) / 2:
                return Tiles(size)
        return Tiles(None, "with its halo, even a small tile covers most of the input")
    stages = Stages(model, [runner], axes)
    results = sum(output.nbytes for output in stages.outputs)
    for size in _TILE_SIZES:
        if results + stages.by_size(dict.fromkeys(axes, size)).peak <= _WORTHWHILE * peak:
            return Tiles(size)
    return Tiles(None, "the result, and what its norms and pools need whole, are most of the peak")
