"""Keep torch's attention away from cuDNN, which builds a plan for each new shape."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

import torch


class _CudnnSwitch:
    """The choice is a flag of the whole process. Of threads that overlap, the first one in clears
    it and the last one out puts it back."""

    def __init__(self) -> None:
        self._lock, self._users, self._was_on = Lock(), 0, False

    @contextmanager
    def off(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._was_on = torch.backends.cuda.cudnn_sdp_enabled()
                torch.backends.cuda.enable_cudnn_sdp(False)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    torch.backends.cuda.enable_cudnn_sdp(self._was_on)


without_cudnn_attention = _CudnnSwitch().off
