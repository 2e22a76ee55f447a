"""Stop a run whose pipeline cuts every label away. It would end well, having learnt nothing."""

from collections.abc import Sequence
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from swin_det.data.labels.annotations import Annotations
from swin_det.errors import InputError

_FEWEST_IMAGES = 100
_MOST_LABELLED_IMAGES = 1000


class LabelWatchHook(Hook):
    def __init__(self, labels: Sequence[Annotations]) -> None:
        images = sum(len(each.images) for each in labels)
        labelled = sum(len({item.image_id for item in each.instances}) for each in labels)
        # Two epochs hold every image, however few have objects. A large set is judged sooner.
        sooner = _MOST_LABELLED_IMAGES * images / max(labelled, 1)
        self._patience = max(min(2 * images, sooner), _FEWEST_IMAGES)
        self._images, self._streak, self._has_seen_labels = images, 0, False

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        samples = data_batch.get("data_samples", ()) if isinstance(data_batch, dict) else ()
        truths = [getattr(sample, "gt_instances", None) for sample in samples]
        if not truths or any(truth is None or len(truth) for truth in truths):
            self._streak, self._has_seen_labels = 0, True
            return
        self._streak += len(truths)
        is_in_vain = not self._has_seen_labels and self._streak >= self._images
        if self._streak >= self._patience or (is_in_vain and self.is_last_train_iter(runner)):
            raise InputError(
                f"The last {self._streak} training images reached the model with no labels, though "
                "the data has some. The training pipeline cuts or filters them away: check its "
                "crops, RandomAffine's border and FilterAnnotations against the image size."
            )
