"""A second opinion from the C library, to notice memory that no framework accounts for."""

import ctypes
import sys
import threading
import time

from slimskip.backends.allocator import HeapInfo


class HeapSampler:
    """Samples the bytes that `malloc` has handed out. Without glibc it sees nothing."""

    def __init__(self) -> None:
        self._growth = 0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)
        library = ctypes.CDLL(None) if sys.platform == "linux" else None
        if library is not None and hasattr(library, "mallinfo2"):
            self._read = library.mallinfo2
            self._read.restype = HeapInfo
            self._before = self._in_use()
            self._thread.start()

    def _in_use(self) -> int:
        info = self._read()
        return int(info.uordblks + info.hblkhd)

    def _sample(self) -> None:
        pause = 0.002
        while not self._done.wait(pause):
            started = time.thread_time()
            self._growth = max(self._growth, self._in_use() - self._before)
            # A reading locks the heap and walks its free lists: keep that to a 20th of the time.
            pause = max(0.002, 20 * (time.thread_time() - started))

    def stop(self) -> int:
        """The most that the heap was seen to grow."""
        self._done.set()
        if self._thread.is_alive():
            self._thread.join()
        return self._growth
