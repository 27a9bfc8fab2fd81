"""A Functional model that runs its own graph lean.

The graph and the layers are the original's, untouched. So the weights' order, their files and the
config are the original's too. The stored format adds only this class's name and the options.
"""

from typing import Any, cast

from slimskip.backends.algorithms.planning.search import Goal
from slimskip.backends.keras import internals
from slimskip.conversion.goals import check_goal
from slimskip.conversion.keras.conversion import Conversion
from slimskip.conversion.keras.graph import Functional, functional_of
from slimskip.layers.checks import Mode
from slimskip.layers.keras.dispatch import keras


@keras.saving.register_keras_serializable(package="slimskip")
class ConvertedModel(Functional):
    """What `slimskip.convert` makes of a graph. Its options are read on every call."""

    # With no other signature does every version of Keras save and load a subclass as a graph.
    def __init__(
        self,
        *args: Any,
        mode: Mode = "lean",
        max_bytes: int | str | None = None,
        bitwise: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        goal = check_goal(mode, max_bytes, bitwise)
        self.mode, self.max_bytes, self.bitwise = goal.mode, goal.given_bytes, goal.bitwise
        self._slimskip_state = Conversion(goal)

    @classmethod
    def over(cls, model: Any, goal: Goal) -> "ConvertedModel":
        """A model with the graph and the layers of `model`."""
        graph = functional_of(model)
        lean = cls(
            graph.input,
            graph.output,
            model.name,
            mode=cast(Mode, goal.mode),
            max_bytes=goal.given_bytes,
            bitwise=goal.bitwise,
        )
        # The setters would reach into the layers, which are the original's too.
        internals.own_trainable.set(lean, model.trainable)
        internals.own_policy.set(lean, model.dtype_policy)
        return lean

    def _slimskip_conversion(self) -> Conversion:
        self._slimskip_state.goal = check_goal(self.mode, self.max_bytes, self.bitwise)
        return self._slimskip_state

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        return self._slimskip_conversion().call(self, Functional.call, inputs, training, mask)

    def train_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._slimskip_conversion().step(
            self, "train_step", Functional.train_step, *args, **kwargs
        )

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._slimskip_conversion().step(
            self, "test_step", Functional.test_step, *args, **kwargs
        )

    def make_train_function(self, force: bool = False) -> None:
        self._slimskip_conversion().make_train_function(self, Functional.make_train_function, force)

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        return self._slimskip_conversion().fit(self, Functional.fit, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        budget = {} if self.max_bytes is None else {"max_bytes": self.max_bytes}
        bitwise = {"bitwise": True} if self.bitwise else {}
        return {**super().get_config(), "mode": self.mode, **budget, **bitwise}


# An `.h5` file names its outermost model by the bare name of its class.
keras.saving.get_custom_objects().setdefault(ConvertedModel.__name__, ConvertedModel)
