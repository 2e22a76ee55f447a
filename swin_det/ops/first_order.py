"""Backward passes that are written by hand give first derivatives only."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch

from swin_det.errors import RunError


def first_order_only(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Refuse a second derivative, and run the pass in its own dtypes even within autocast.

    torch's `once_differentiable` lets `autograd.grad` return a wrong second derivative.
    """

    @wraps(backward)
    def checked(*arguments: Any) -> Any:
        if torch.is_grad_enabled():  # as it is in a backward pass with create_graph=True
            raise RunError(
                "The fast path has no second derivatives, which create_graph=True asks for. "
                'Build the backbone with attention="reference".'
            )
        with ExitStack() as stack:
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(device, enabled=False))
            return backward(*arguments)

    return checked
