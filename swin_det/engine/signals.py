"""Turn Ctrl-C and SIGTERM into a request to stop at the end of the step."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from swin_det.signal_handlers import handling

_REPEAT_SECONDS = 1  # launchers pass on a signal that the terminal has already delivered


class StopRequest:
    def __init__(self) -> None:
        self.signal_number = 0
        self._time = 0.0

    def listening(self) -> AbstractContextManager[None]:
        return handling(self._note, signal.SIGINT, signal.SIGTERM)

    def _note(self, number: int, frame: Any) -> None:
        if not self.signal_number:
            self.signal_number, self._time = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._time > _REPEAT_SECONDS:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait


def shield_workers(loader: DataLoader) -> None:
    """Terminals and schedulers signal every process of a job. A worker that died of it would
    raise in the main process, half way through the step that is to be saved."""
    loader.worker_init_fn = partial(_start_worker, loader.worker_init_fn)


def _start_worker(start: Callable[[int], None] | None, number: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_obey_only, args=[os.getppid()], daemon=True).start()
    if start is not None:
        start(number)


def _obey_only(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)
