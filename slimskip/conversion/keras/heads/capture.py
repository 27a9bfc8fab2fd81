"""Running a model up to its heads.

The model's own code runs once, as always. But a head gets none of the samples. So it costs
nothing, and its result still shows the output's dtype and mask.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from slimskip.backends.frameworks import dtype_name
from slimskip.backends.keras import scope
from slimskip.conversion.keras.graph import LayerNode
from slimskip.conversion.keras.heads.search import Head
from slimskip.conversion.keras.stand_ins import StandIns, own_method
from slimskip.layers.keras.dispatch import keras

_thread = threading.local()


def around(call: LayerNode) -> contextlib.AbstractContextManager[None]:
    """The context in which a graph is to run `call`."""
    capture: Capture | None = getattr(_thread, "capture", None)
    return capture.around(call) if capture else contextlib.nullcontext()


class Stopped(NamedTuple):
    """A head's features. If a layer makes its product, also that call and the result's dtype."""

    features: Any
    product: Any = None
    dtype: str | None = None


class Capture:
    """`stopped` gets each head that was stopped, under its key in `heads`.

    `is_large(features, head)` says whether to stop it.
    """

    def __init__(self, heads: Mapping[int, Head], is_large: Callable[[Any, Head], bool]) -> None:
        self._heads, self._is_large = heads, is_large
        self._path: list[int] = []
        self.stopped: dict[int, Stopped] = {}

    def run(self, function: Callable[[], Any]) -> Any:
        outer, _thread.capture = getattr(_thread, "capture", None), self
        try:
            return function()
        finally:
            _thread.capture = outer

    @contextlib.contextmanager
    def around(self, call: LayerNode) -> Iterator[None]:
        self._path.append(call.position)
        with contextlib.ExitStack() as stack:
            stack.callback(self._path.pop)
            for key, head in self._heads.items():
                if head.path == tuple(self._path):
                    method = "quantized_call" if head.layer.quantization_mode else "call"
                    stop = self._before if head.ops[0].kind == "layer" else self._after
                    stand_in = partial(stop, key, own_method(head.layer, method))
                    stack.enter_context(StandIns({head.layer: stand_in}, method, prevails=True))
            yield

    def _before(self, key: int, call: Any, inputs: Any, **kwargs: Any) -> Any:
        if not self._is_large(inputs, self._heads[key]):
            return call(inputs, **kwargs)
        kwargs.pop("mask", None)  # only `TimeDistributed` takes one, and its `Dense` does not
        autocast = scope.current_autocast()

        def product(features: Any) -> Any:
            with scope.autocast_as(autocast):
                return call(features, **kwargs)

        empty = product(keras.ops.stop_gradient(inputs)[:0])
        self._note(key, Stopped(inputs, product, dtype_name(empty)))
        return empty

    def _after(self, key: int, call: Any, *args: Any, **kwargs: Any) -> Any:
        features = call(*args, **kwargs)
        if not keras.ops.is_tensor(features) or not self._is_large(features, self._heads[key]):
            return features
        self._note(key, Stopped(features))
        return keras.ops.stop_gradient(features)[:0]

    def _note(self, key: int, stopped: Stopped) -> None:
        if key in self.stopped:  # the search cannot see a call whose result is never used
            raise ValueError(
                "A chunked head must run once in a step. Remove the call whose result is unused, "
                f"or pass `bitwise=True`. Received: two calls of `{self._heads[key].layer.name}`"
            )
        self.stopped[key] = stopped
