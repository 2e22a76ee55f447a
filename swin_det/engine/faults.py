"""Faults in a run: lack of memory and corrupt images, and what the checks for faults share."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.dist import all_reduce
from torch import Tensor

from swin_det.data.media.images import ImageError
from swin_det.errors import InputError, RunError

_OUT_OF_MEMORY = re.compile(r"(out of|can't allocate|not enough|Insufficient) memory|bad_alloc")
TRAINING_REMEDY = (
    "Try --cfg-options model.backbone.with_cp=True, --amp, a smaller --image-size, or a smaller "
    "--batch-size with --accumulate."
)
PREDICTING_REMEDY = "Try a smaller --batch-size or --image-size."


@contextmanager
def explaining_faults(memory_remedy: str) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        # From a data worker, the message comes at the end of that worker's traceback.
        raise ImageError(str(error).rpartition("ImageError: ")[2].strip()) from error
    except Exception as error:
        is_memory_error = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if is_memory_error or _OUT_OF_MEMORY.search(str(error)):
            raise RunError(f"Out of memory. {memory_remedy}") from error
        if "selected index k out of range" in str(error):
            raise InputError(
                "An image has fewer places in its feature maps than the model has queries. Use a "
                "larger --image-size, or a model with a lower num_queries."
            ) from error
        if re.search(r"DataLoader worker .*(Killed|Bus error)", str(error)):
            raise RunError(
                "A data worker was killed, most likely for lack of memory or of shared memory. "
                "Try --cfg-options train_dataloader.num_workers=1, or Docker's --shm-size."
            ) from error
        raise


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
