"""A copy of a model whose own class matters, as an instance of a subclass with the same name.

It shares the original's layers and variables, and its files are those of the original class.
"""

import copy
import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.keras import internals
from slimskip.conversion.goals import check_goal
from slimskip.conversion.keras.conversion import Conversion
from slimskip.layers.checks import Mode
from slimskip.layers.keras.dispatch import keras

_STATE = "_slimskip_state"
_TRACES = ("train_function", "test_function", "predict_function")


def converted_copy(model: Any, goal: Goal) -> Any:
    original = vars(type(model)).get("_slimskip_original", type(model))
    lean = keras.Layer.__new__(_converted_class(original, goal))
    # Keras does this in `__setattr__`, which a class may bypass, as KerasHub's do on torch.
    internals.start_tracking(lean)
    # Keras has just made a tracker with its lists, and wrappers that are bound to the new object.
    stores = [store for _, store in internals.tracker(lean).config.values()]
    own = {
        name: value
        for name, value in vars(lean).items()
        if inspect.isfunction(value) or any(value is x for x in (internals.tracker(lean), *stores))
    }
    for name, value in vars(model).items():
        if name not in (*own, _STATE):
            is_plain_container = type(value) in (list, dict, set, OrderedDict)
            vars(lean)[name] = copy.copy(value) if is_plain_container else value
    vars(lean).update(dict.fromkeys(_TRACES))
    internals.track_the_same(lean, model)
    return lean


def unpickle(
    load: Callable[..., Any],
    given: Any,
    mode: Mode,
    max_bytes: int | str | None,
    bitwise: bool = False,
) -> Any:
    """Stored pickles call this function, so a new argument needs a default."""
    return converted_copy(load(*given), check_goal(mode, max_bytes, bitwise))


unpickle.__module__ = "slimskip.layers.keras.converted.subclassed"  # where pickles look for it


@functools.cache
def _converted_class(original: Any, goal: Goal) -> type:
    def conversion(self: Any) -> Conversion:
        return vars(self).setdefault(_STATE, Conversion(goal))  # type: ignore[no-any-return]

    @functools.wraps(original.call, ("__doc__",), ())
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return conversion(self).call(self, _bound(original, "call"), *args, **kwargs)

    @functools.wraps(original.fit, ("__doc__",), ())
    def fit(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return conversion(self).fit(self, original.fit, *args, **kwargs)

    def make_train_function(self: Any, force: bool = False) -> None:
        conversion(self).make_train_function(self, original.make_train_function, force)

    @functools.wraps(original.train_step, ("__doc__",), ())
    def train_step(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = conversion(self).step(self, "train_step", stock_train_step, *args, **kwargs)
        conversion(self).warn_if_nothing_was_planned(self)
        return result

    @functools.wraps(original.test_step, ("__doc__",), ())
    def test_step(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return conversion(self).step(
            self, "test_step", _bound(original, "test_step"), *args, **kwargs
        )

    def with_lean_parts(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(original, name), ("__doc__",), ())
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            with conversion(self).inside(self):
                return _bound(original, name)(self, *args, **kwargs)

        return method

    stock_train_step = with_lean_parts("train_step")

    def reduce(self: Any) -> tuple[Any, ...]:
        load, given = original.__reduce__(self)
        if getattr(load, "__self__", None) is converted:  # pickle cannot find that class by name
            load = getattr(original, load.__name__)
        return unpickle, (load, given, goal.mode, goal.given_bytes, *[True] * goal.bitwise)

    is_own = original.make_train_function is not keras.Model.make_train_function
    members = {
        **{name: with_lean_parts(name) for name in _added_methods(original)},
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
        "__reduce__": reduce,
        "_slimskip_original": original,
        "_slimskip_conversion": conversion,
        "call": call,
        "fit": fit,
        **({} if is_own else {"make_train_function": make_train_function}),
        "train_step": train_step,
        "test_step": test_step,
    }
    converted: type = type(original)(original.__name__, (original,), members)
    package, _, name = (registered := keras.saving.get_registered_name(original)).rpartition(">")
    if package:  # files get the original's registered name, which goes on meaning the original
        meant = keras.saving.get_custom_objects().get(registered, original)
        keras.saving.register_keras_serializable(package, name)(converted)
        keras.saving.get_custom_objects()[registered] = meant
    return converted


def _bound(original: Any, name: str) -> Callable[..., Any]:
    """A `tf.function` has traces for each instance, but only if it is reached through one."""
    method = inspect.getattr_static(original, name)
    if inspect.isfunction(method):
        return method
    return lambda self, *args, **kwargs: method.__get__(self, original)(*args, **kwargs)


def _added_methods(original: Any) -> list[str]:
    """The class's own public methods, such as `encode`. A user's loop may train with them."""
    added = [name for name in dir(original) if name[0] != "_" and not hasattr(keras.Model, name)]
    return [name for name in added if inspect.isfunction(inspect.getattr_static(original, name))]
