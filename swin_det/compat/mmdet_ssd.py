"""mmdet 3.3's `SSDHead` cannot predict: its base class reads a `loss_cls` that it never sets."""

from torch import nn


def adapt(detector: nn.Module) -> None:
    head = getattr(detector, "bbox_head", None)
    if type(head).__name__.endswith("SSDHead") and not hasattr(head, "loss_cls"):
        vars(head)["loss_cls"] = None
