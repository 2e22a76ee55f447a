"""The hold-out of checkpoints in formats 1 and 2, which follows from the images' names alone."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from hashlib import sha256
from itertools import islice
from typing import Literal

from swin_det.data.labels.annotations import Annotations
from swin_det.data.media.images import ImageRecord
from swin_det.data.values import Id
from swin_det.errors import InputError

Part = Literal["train", "val"]

HELD_OUT_FRACTION = 0.2
SPLIT_SEED = 0  # apart from --seed, so that all runs on a file are scored on the same images


def divide(annotations: Annotations, covers_classes: bool) -> dict[Part, Annotations]:
    """With `covers_classes`, each class gets a validation image where it can spare one. Runs whose
    config lacks that option were divided without it, and must stay so."""
    if not can_divide(annotations):
        raise too_few_images(annotations)
    held_out = _held_out(annotations, covers_classes)
    others = {image.id for image in annotations.images} - held_out
    return {"train": annotations.only(others), "val": annotations.only(held_out)}


def too_few_images(annotations: Annotations) -> InputError:
    return InputError(
        f"{annotations.path} has fewer than two labelled images, so none can be held out "
        "for validation. Label more, or give --val-file."
    )


def can_divide(annotations: Annotations) -> bool:
    """Return whether it has two labelled images that are not copies of one."""
    labelled = {item.image_id for item in annotations.instances}
    return len({source_name(image) for image in annotations.images if image.id in labelled}) > 1


def fingerprint(annotations: Annotations) -> str:
    """Return a digest that is the same for the same images, wherever the file lies."""
    return name_rank("\n".join(sorted(map(source_name, annotations.images))))


def _held_out(annotations: Annotations, covers_classes: bool) -> set[Id]:
    """Choose the validation images by name, so that ids and order do not matter."""
    labels = annotations.by_image()
    ids: dict[str, list[Id]] = defaultdict(list)
    classes: dict[str, set[Id]] = defaultdict(set)
    for image in annotations.images:
        ids[name := source_name(image)].append(image.id)
        classes[name].update(item.category_id for item in labels[image.id])
    order = sorted(ids, key=name_rank)
    labelled, empty = [s for s in order if classes[s]], [s for s in order if not classes[s]]
    left = Counter(category for source in labelled for category in classes[source])
    chosen: dict[str, None] = {}
    wanted = max(round(HELD_OUT_FRACTION * len(labelled)), 1)

    def choose(sources: Iterable[str], count: int) -> None:
        """Every class keeps a training image."""
        free = (s for s in sources if s not in chosen and all(left[c] > 1 for c in classes[s]))
        for source in islice(free, max(count, 0)):
            chosen[source] = None
            left.subtract(classes[source])

    for category in sorted(left, key=lambda c: (left[c], annotations.categories[c])):
        if covers_classes and not any(category in classes[source] for source in chosen):
            choose((source for source in labelled if category in classes[source]), 1)
    choose(labelled, wanted - len(chosen))
    sources = [*(chosen or labelled[:1]), *empty[: round(HELD_OUT_FRACTION * len(empty))]]
    return {key for source in sources for key in ids[source]}


def source_name(image: ImageRecord) -> str:
    """Roboflow's augmented copies of an image share the name before ".rf.", and stay together."""
    name = (image.file_name or str(image.id)).replace("\\", "/").rpartition("/")[2]
    return name.partition(".rf.")[0]


def name_rank(text: str) -> str:
    return sha256(f"{SPLIT_SEED} {text}".encode(errors="replace")).hexdigest()
