"""Workarounds for torch 2.6 to 2.14."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader


class UnflattenAsReshape(TorchFunctionMode):
    """Exports `Tensor.unflatten` as a reshape. The tracing exporter takes the shape of its result
    for a constant, which freezes the image size."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not Tensor.unflatten:
            return function(*args, **(kwargs or {}))
        tensor, axis, sizes = args
        axis %= tensor.ndim
        return tensor.reshape(*tensor.shape[:axis], *sizes, *tensor.shape[axis + 1 :])


def end_workers(loader: DataLoader) -> None:
    """End a loader's persistent workers. torch has no call for it, and leaves it to the cycle
    collector, which then stalls the program for five seconds a worker."""
    if shut_down := getattr(loader._iterator, "_shutdown_workers", None):
        shut_down()
        loader._iterator = None
