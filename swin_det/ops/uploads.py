"""Let library code copy its small tensors to a GPU without making the host wait.

A plain copy from the host first waits for all the work that is queued, and so does reading a size
back that was only just sent. mmdet's transformers do both hundreds of times in a step.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only


def without_waiting(device: torch.device) -> AbstractContextManager[Any]:
    """Within it, tensors made from the host's values are sent without blocking, and those that hold
    a shape stay on the host as `HostSizes`."""
    return nullcontext() if device.type == "cpu" else _NonBlocking()


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Send numbers, an array or a host tensor to the device."""
    plain = values.as_subclass(Tensor) if isinstance(values, Tensor) else torch.tensor(values)
    return plain.to(device, dtype, non_blocking=True)


class HostSizes(Tensor):
    """Integers that stay on the host when asked to move, until they meet a tensor on a device."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.to and isinstance(args[-1], torch.device):
            return args[0]
        given = args, kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            tensors = [each for each in tree_leaves(given) if isinstance(each, Tensor)]
            if device := next((each.device for each in tensors if not each.is_cpu), None):
                # A single number needs no copy: torch passes it to the kernel.
                given = tree_map_only(cls, lambda t: upload(t, device) if t.ndim else t, given)
            return tree_map_only(Tensor, _kept_if_sizes, function(*given[0], **given[1]))


def _kept_if_sizes(tensor: Tensor) -> Tensor:
    is_sizes = tensor.is_cpu and tensor.dtype == torch.int64
    return tensor.as_subclass(HostSizes) if is_sizes else tensor


class _NonBlocking(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch._shape_as_tensor:
            return torch.tensor(args[0].shape).as_subclass(HostSizes)
        if function is Tensor.new_tensor and isinstance(args[1], list | tuple):
            kwargs = dict(dtype=args[0].dtype, device=args[0].device) | kwargs
            function, args = torch.tensor, args[1:]
        if function is torch.tensor and kwargs.keys() == {"dtype", "device"}:
            values = torch.tensor(args[0], dtype=kwargs["dtype"])
            return values.to(kwargs["device"], non_blocking=True)
        if function is Tensor.to and type(args[0]) is Tensor and args[0].is_cpu:
            # From ordinary memory, the values are read before the call returns.
            kwargs = kwargs | dict(non_blocking=True)
        if function is Tensor.__getitem__ and _starts_with_list(args[1]):
            args = args[0], (upload(args[1][0], args[0].device), *args[1][1:])
        return function(*args, **kwargs)


def _starts_with_list(index: Any) -> bool:
    return (
        isinstance(index, tuple) and bool(index) and isinstance(index[0], list) and bool(index[0])
    )
