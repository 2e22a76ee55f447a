"""What the checks for faults in a run share."""

from typing import Any

import torch
from mmengine.dist import all_reduce
from torch import Tensor


def in_any_process(*flags: int) -> list[int]:
    """Return the largest of each flag among the processes, which must all ask."""
    values = torch.tensor(flags)
    all_reduce(values, "max")
    return values.tolist()


@torch.no_grad()
def trial_loss(model: Any, batch: Any) -> Tensor:
    """Compute a batch's loss, and leave the model as it was."""
    buffers, was_training = [(each, each.clone()) for each in model.buffers()], model.training
    model.train()  # a distilling detector's returns nothing
    losses = model(**model.data_preprocessor(batch, True), mode="loss")
    for buffer, value in buffers:
        buffer.copy_(value)
    model.train(was_training)
    return model.parse_losses(losses)[0]
