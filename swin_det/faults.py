"""Name the cause and the remedy when a model runs out of memory or meets a bad image."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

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
        is_memory_error = (
            isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
        )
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
