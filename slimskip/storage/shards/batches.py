"""Filling batches in the background, in buffers that are reused only once nobody holds them."""

import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from slimskip.backends.buffers import Bytes, aligned_bytes

Result = TypeVar("Result")


class BufferPool:
    """Buffers for batches. Faulting in new pages takes longer than filling them from the cache."""

    def __init__(self, nbytes: int, spares: int) -> None:
        self._nbytes, self._spares = nbytes, spares
        self._free: deque[Bytes] = deque(maxlen=spares)

    def __reduce__(self) -> tuple[object, ...]:
        return BufferPool, (self._nbytes, self._spares)

    def lease(self, nbytes: int) -> Bytes:
        try:
            buffer = self._free.pop()
        except IndexError:
            buffer = aligned_bytes(self._nbytes)
        # NumPy points a view at the outermost array behind it. The memoryview ends that chain
        # here, so every view, tensor or export of the lease keeps the lease itself alive.
        lease = np.frombuffer(buffer[:nbytes].data, np.uint8)
        weakref.finalize(lease, self._free.append, buffer)
        return lease


def prefetched(
    read: Callable[[int], Result], numbers: Iterable[int], ahead: int
) -> Generator[Result, None, None]:
    """`read` of each number, in order, with up to `ahead` more under way in threads."""
    if not ahead:
        yield from map(read, numbers)
        return
    threads = ThreadPoolExecutor(ahead, thread_name_prefix="slimskip-prefetch")
    pending: deque[Future[Result]] = deque()
    try:
        for number in numbers:
            pending.append(threads.submit(read, number))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
