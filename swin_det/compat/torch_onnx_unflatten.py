"""Export `Tensor.unflatten` as a reshape. In torch 2.6 to 2.14, the tracing exporter takes the
shape of its result for a constant, which freezes the image size."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class UnflattenAsReshape(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not Tensor.unflatten:
            return function(*args, **(kwargs or {}))
        tensor, axis, sizes = args
        axis %= tensor.ndim
        return tensor.reshape(*tensor.shape[:axis], *sizes, *tensor.shape[axis + 1 :])
