"""What a Keras layer's call depends on besides its inputs and variables, saved and put back.

Between forward and backward a program may freeze a layer, or set another rate or width on it.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from slimskip.backends.algorithms import random_streams
from slimskip.backends.keras.internals import flatten_layers

Attributes = list[tuple[Any, dict[str, Any]]]


class Snapshot:
    """The attributes of `layers` and of those inside, and the host's generators, as of now."""

    def __init__(self, layers: Sequence[Any]) -> None:
        parts = [part for layer in layers for part in flatten_layers(layer) if part.built]
        self._attributes = _attributes_of(parts)
        held = [value for _, attributes in self._attributes for value in attributes.values()]
        sources = (*random_streams.GLOBAL_GENERATORS, *filter(random_streams.is_generator, held))
        self._streams = [random_streams.stream_of(source) for source in sources]
        self._has_run = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surround each run. Only the first leaves its changes behind, and only if it succeeds."""
        if self._has_run:
            present = _attributes_of([part for part, _ in self._attributes])
            try:
                _put(self._attributes)
                with random_streams.rewound(self._streams):
                    yield
            finally:
                _put(present)
            return
        try:
            yield
        except Exception:
            _put(self._attributes)
            for stream in random_streams.moved(self._streams):
                stream.put(stream.before)
            raise
        self._streams, self._has_run = random_streams.moved(self._streams), True


def _attributes_of(parts: Sequence[Any]) -> Attributes:
    return [(part, dict(vars(part))) for part in parts]


def _put(saved: Attributes) -> None:
    for part, attributes in saved:
        part.__dict__.update(attributes)
