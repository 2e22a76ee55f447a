"""mmengine's store of logged values, which reads a tensor only when its value is asked for."""

from collections import OrderedDict
from typing import Any

import torch
from mmengine.logging import HistoryBuffer, MessageHub
from torch import Tensor

_MAX_UNREAD = 1000  # of one name, in a run that never logs


class DeferringHub(MessageHub):
    """mmengine's own reads each loss as it comes, so the host would wait at every step."""

    def __init__(self, name: str, **options: Any) -> None:
        super().__init__(name, **options)
        self._unread: dict[str, list[tuple[Tensor, int, bool]]] = {}

    def update_scalar(self, key: str, value: Any, count: int = 1, resumed: bool = True) -> None:
        if not isinstance(value, Tensor):
            self._read(key)
            super().update_scalar(key, value, count, resumed)
            return
        unread = self._unread.setdefault(key, [])
        unread.append((value.detach().reshape(()).clone(), count, resumed))
        if len(unread) == _MAX_UNREAD:
            self._read(key)

    def get_scalar(self, key: str) -> HistoryBuffer:
        self._read(key)
        return self._log_scalars.get(key) or super().get_scalar(key)

    @property
    def log_scalars(self) -> OrderedDict[str, HistoryBuffer]:
        self._read(*self._unread)
        return super().log_scalars

    def state_dict(self) -> dict[str, Any]:
        self._read(*self._unread)
        return super().state_dict()

    def _read(self, *keys: str) -> None:
        for key in keys:
            if unread := self._unread.pop(key, None):
                values = torch.stack([value for value, *_ in unread]).tolist()
                for value, (_, count, resumed) in zip(values, unread, strict=True):
                    super().update_scalar(key, value, count, resumed)


# mmengine keeps each class's instances apart, and others ask `MessageHub` for the current one.
DeferringHub._instance_dict = MessageHub._instance_dict
