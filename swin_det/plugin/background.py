"""Write files in a thread of their own, one after another, while training goes on."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

_MAX_UNFINISHED = 2  # such as last.pth and best.pth. Each holds a copy of the weights.


class BackgroundWriter:
    """A write that fails raises its error at the caller's next call."""

    def __init__(self) -> None:
        self._thread: ThreadPoolExecutor | None = None  # Python waits for it before it exits
        self._unfinished: deque[Future[None]] = deque()

    def make_room(self) -> None:
        """Wait, if need be, so that one more write may be prepared."""
        self._wait_for_all_but(_MAX_UNFINISHED - 1)

    def submit(self, write: Callable[[], None]) -> None:
        self._thread = self._thread or ThreadPoolExecutor(1, "checkpoints")
        self._unfinished.append(self._thread.submit(write))

    def raise_if_failed(self) -> None:
        while self._unfinished and self._unfinished[0].done():
            self._unfinished.popleft().result()

    def finish(self) -> None:
        """Wait until everything is on disk."""
        thread, self._thread = self._thread, None
        try:
            self._wait_for_all_but(0)
        finally:
            if thread:
                thread.shutdown()
            self._unfinished.clear()

    def _wait_for_all_but(self, count: int) -> None:
        while len(self._unfinished) > count:
            self._unfinished.popleft().result()
