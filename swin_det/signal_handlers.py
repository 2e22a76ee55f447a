"""Handle signals for a while, in this process alone."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_replaced: dict[int, Any] = {}  # the handlers from before ours
_forking = threading.local()


@contextmanager
def handling(handler: Callable[[int, Any], object], *numbers: int) -> Iterator[None]:
    """Give these signals a handler. In any thread but the main one, this does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = {number: signal.signal(number, handler) or signal.SIG_DFL for number in numbers}
    added = earlier.keys() - _replaced.keys()
    _replaced.update({number: earlier[number] for number in added})
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, earlier[number])
        for number in added:
            _replaced.pop(number, None)


def _hold_back() -> None:
    """Python drops a signal that reaches a new process before its handlers are restored."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_replaced))


def _let_through() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _restore_in_child() -> None:
    """A pool ends its processes with SIGTERM, and would wait for ever on one that only noted it."""
    while _replaced:
        signal.signal(*_replaced.popitem())
    _let_through()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_back, after_in_parent=_let_through, after_in_child=_restore_in_child
    )
