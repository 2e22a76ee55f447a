"""A few digests by which a checkpoint recognises the data that it was trained on."""

from collections.abc import Iterable, Sequence
from hashlib import sha256
from pathlib import PureWindowsPath
from typing import NamedTuple

from swin_det.data.labels.annotations import Annotations
from swin_det.data.media.images import ImageRecord

_SAMPLES, _DIGITS = 16, 16


class Identity(NamedTuple):
    """None of it depends on where the files lie, on their ids, or on their order."""

    names: str
    labels: str
    samples: list[str]  # of the bytes of some images

    @classmethod
    def of(cls, files: Sequence[Annotations]) -> "Identity":
        images = sorted((image for each in files for image in each.images), key=_name)
        boxes = (
            f"{each.categories[item.category_id]} {item.bbox}"
            for each in files
            for item in each.instances
        )
        chosen = images[:: max(len(images) // _SAMPLES, 1)][:_SAMPLES]
        samples = [digest_of(image)[:_DIGITS] for image in chosen]
        return cls(_digest(map(_name, images)), _digest(boxes), samples)

    def has_same_images(self, other: "Identity") -> bool:
        """A few may have been replaced, as a corrupt one must be."""
        same = sum(sample in other.samples for sample in self.samples)
        return self.names == other.names and 2 * same >= len(self.samples)


def _name(image: ImageRecord) -> str:
    return PureWindowsPath(image.file_name).name


def _digest(lines: Iterable[str]) -> str:
    return sha256("\n".join(sorted(lines)).encode(errors="replace")).hexdigest()[:_DIGITS]


def digest_of(image: ImageRecord) -> str:
    with open(image.path, "rb", buffering=0) as file:  # noqa: PTH123 (many times faster)
        return sha256(file.read()).hexdigest()
