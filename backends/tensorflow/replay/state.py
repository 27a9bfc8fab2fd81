"""What a Keras layer's call depends on besides its inputs and variables, saved and put back.

Between forward and backward a program may freeze a layer, or set another rate or width on it. A
call may also count, or fill a list.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from slimskip.backends.algorithms import random_streams
from slimskip.backends.algorithms.contents import Contents, within
from slimskip.backends.keras.internals import BOOKKEEPING, flatten_layers


class Snapshot:
    """The attributes of `layers` and of those inside, and the host's generators, as of now."""

    def __init__(self, layers: Sequence[Any]) -> None:
        parts = [part for layer in layers for part in flatten_layers(layer) if part.built]
        attributes = [vars(part) for part in parts]
        held = within(x for each in attributes for name, x in each.items() if _is_users(name))
        self._contents = Contents([*attributes, *held])
        sources = (*random_streams.GLOBAL_GENERATORS, *filter(random_streams.is_generator, held))
        self._streams = [random_streams.stream_of(source) for source in sources]
        self._has_run = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surround each run. Only the first leaves its changes behind, and only if it succeeds."""
        if self._has_run:
            present = self._contents.now()
            try:
                self._contents.restore()
                with random_streams.rewound(self._streams):
                    yield
            finally:
                present.restore()
            return
        try:
            yield
        except Exception:
            self._contents.restore()
            for stream in random_streams.moved(self._streams):
                stream.put(stream.before)
            raise
        self._streams, self._has_run = random_streams.moved(self._streams), True


def _is_users(name: str) -> bool:
    return not name.startswith(BOOKKEEPING)
