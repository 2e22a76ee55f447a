"""The `images` of a COCO file, checked against the images' headers."""

from pathlib import Path
from typing import NamedTuple

from swin_det.data.labels.problems import Problems
from swin_det.data.media.images import Header, ImageError, ImageRecord, read_header
from swin_det.data.media.paths import ImageFinder, role_of
from swin_det.data.values import Id, Position, Record, as_id, as_number, as_whole

_NAME_FIELDS = ("file_name", "filename", "path", "coco_url")
_MAX_STATED_PIXELS = 2**32 - 1  # RLE counts in 32 bits


class Leniency(NamedTuple):
    skip_missing: bool = False
    extra_bands: bool = False  # for a model that takes a file's channels as they are


STRICT = Leniency()


def read_image_records(records: list[Record], problems: Problems) -> dict[Id, ImageRecord]:
    images: dict[Id, ImageRecord] = {}
    for position, record in enumerate(records, start=1):
        key = as_id(record.get("id"))
        if key is None:
            problems.error("images with no id", str(Position(position)), "Give each an id.")
            continue
        names = (record.get(field) for field in _NAME_FIELDS)
        image = ImageRecord(key, next((n for n in names if n and type(n) is str), ""))
        image.width = _read_side(record, "width", key, problems)
        image.height = _read_side(record, "height", key, problems)
        if (image.width or 1) * (image.height or 1) > _MAX_STATED_PIXELS:
            image.width = image.height = 0
            problems.error("images too large for COCO's masks", f"image {key!r}", "Tile them.")
        if images.setdefault(key, image) != image:
            remedy = "Give each image an id of its own, in its annotations too."
            problems.error("ids that several images share", repr(key), remedy)
    return images


def _read_side(record: Record, side: str, key: Id, problems: Problems) -> int:
    stated = record.get(side)
    pixels = max(as_whole(stated) or 0, 0)
    if stated and as_number(stated) != 0 and not pixels:
        remedy = "Give the size in pixels, as a whole number above 0."
        problems.error(f"images with an invalid {side}", f"image {key!r}", remedy)
    return pixels


def attach_files(
    images: list[ImageRecord], root: Path, file: Path, problems: Problems, leniency: Leniency
) -> list[Id]:
    """Find each image's file, and complete its record from the header. Return the ids to skip."""
    finder = ImageFinder(root, role_of(file.name) or role_of(file.parent.name))
    name_of_path: dict[Path, str] = {}
    rotated: list[tuple[ImageRecord, Header]] = []
    skipped = []
    for image in images:
        label = f"{image.file_name!r} (image {image.id!r})"
        if not image.file_name:
            problems.error("images with no file_name", f"image {image.id!r}", "Name each image.")
            continue
        paths = finder.find(image.file_name)
        if not paths and leniency.skip_missing:
            skipped.append(image.id)
            problems.warn(f"images that are not in {root}", label, "They are left out.")
            continue
        if not paths:
            remedy = "Put them there, name their folder with --images, or give --skip-missing."
            problems.error(f"images that are not in {root}", label, remedy)
            continue
        if len(paths) > 1:
            remedy = "Name their folder with --images, or put it in each file_name."
            item = f"{label} fits {paths[0]} and {paths[1]}"
            problems.error("names that fit several images", item, remedy)
            continue
        if (other := name_of_path.setdefault(paths[0], image.file_name)) != image.file_name:
            remedy = "Keep the folders that tell these images apart."
            item = f"{label} and {other!r}"
            problems.error("different names that lead to one image", item, remedy)
        try:
            header = read_header(paths[0], leniency.extra_bands)
        except ImageError as error:
            remedy = "Replace them, or remove their records."
            problems.error("images that cannot be used", f"{label}: {error.reason}", remedy)
            continue
        fitting = [size for size in (header.upright, header.stored) if _fits(image, size)]
        if not fitting:
            sizes = "is {}x{}, stated {}x{}".format(*header.upright, image.width, image.height)
            remedy = "Use the images that were labelled, or correct the sizes if the labels fit."
            problems.error("images of another size than stated", f"{label} {sizes}", remedy)
            image.width = image.height = 0  # or each of its labels would echo this
            continue
        image.path = str(paths[0])
        image.has_high_bit_depth, image.is_rotated = header.has_high_bit_depth, header.is_rotated
        if header.is_rotated:
            rotated.append((image, header))
        else:
            image.width, image.height = header.stored
    if skipped and len(skipped) == len(images):
        problems.error("data with no image left", f"none is in {root}", "Give --images.")
    _settle_rotations(rotated, problems)
    return skipped


def _fits(image: ImageRecord, size: tuple[int, int]) -> bool:
    return image.width in (0, size[0]) and image.height in (0, size[1])


def _settle_rotations(rotated: list[tuple[ImageRecord, Header]], problems: Problems) -> None:
    """A size tells nothing of a half turn or a square image, so those follow the others."""
    decisive = {
        image.id: _fits(image, header.stored)
        for image, header in rotated
        if _fits(image, header.stored) != _fits(image, header.upright)
    }
    conventions = set(decisive.values())
    for image, header in rotated:
        image.as_stored = decisive.get(image.id, conventions == {True})
        image.width, image.height = header.stored if image.as_stored else header.upright
        if image.id not in decisive and len(conventions) != 1:
            problems.warn(
                "images with an EXIF rotation that their labels may or may not follow",
                f"{image.file_name!r} (image {image.id!r})",
                "They are read upright; look at them with `swin-det check --draw`.",
            )
