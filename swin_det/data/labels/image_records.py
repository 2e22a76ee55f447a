"""The `images` of a COCO file, checked against the images' headers."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from swin_det.data.geometry import masks
from swin_det.data.labels.problems import Problems
from swin_det.data.media.images import Header, ImageError, ImageRecord, read_header
from swin_det.data.media.paths import ImageFinder, role_of
from swin_det.data.values import (
    ById,
    Id,
    Position,
    Record,
    Records,
    as_id,
    as_number,
    as_numbers,
    as_whole,
)

_NAME_FIELDS = ("file_name", "filename", "path", "coco_url")
_ABSENT, _NOT_EXHAUSTIVE = "neg_category_ids", "not_exhaustive_category_ids"  # LVIS's
_MAX_STATED_PIXELS = 2**32 - 1  # RLE counts in 32 bits
_REACH_SLACK = 2  # pixels by which a label may cross the edge


class Leniency(NamedTuple):
    skip_missing: bool = False
    extra_bands: bool = False  # for a model that takes a file's channels as they are
    clips_boxes: bool = True  # not for detections


STRICT = Leniency()


def read_image_records(
    records: list[Record], categories: dict[Id, str], problems: Problems
) -> dict[Id, ImageRecord]:
    images: dict[Id, ImageRecord] = {}
    class_names = ById(categories)
    for position, record in enumerate(records, start=1):
        key = as_id(record.get("id"))
        if key is None:
            problems.error("images with no id", str(Position(position)), "Give each an id.")
            continue
        names = (record.get(field) for field in _NAME_FIELDS)
        image = ImageRecord(key, next((n for n in names if n and type(n) is str), ""))
        if _ABSENT in record:
            image.absent_classes = _named(record[_ABSENT], class_names)
            image.partly_labelled = _named(record.get(_NOT_EXHAUSTIVE), class_names)
        image.width = _read_side(record, "width", key, problems)
        image.height = _read_side(record, "height", key, problems)
        if (image.width or 1) * (image.height or 1) > _MAX_STATED_PIXELS:
            image.width = image.height = 0
            problems.error("images too large for COCO's masks", f"image {key!r}", "Tile them.")
        if images.setdefault(key, image) != image:
            remedy = "Give each image an id of its own, in its annotations too."
            problems.error("ids that several images share", repr(key), remedy)
    return images


def _named(ids: object, names: ById[str]) -> tuple[str, ...]:
    return tuple(filter(None, map(names.get, ids))) if isinstance(ids, list) else ()


def _read_side(record: Record, side: str, key: Id, problems: Problems) -> int:
    stated = record.get(side)
    pixels = max(as_whole(stated) or 0, 0)
    if stated and as_number(stated) != 0 and not pixels:
        remedy = "Give the size in pixels, as a whole number above 0."
        problems.error(f"images with an invalid {side}", f"image {key!r}", remedy)
    return pixels


def attach_files(
    images: list[ImageRecord],
    records: Records,
    root: Path,
    file: Path,
    problems: Problems,
    leniency: Leniency,
) -> list[Id]:
    """Find each image's file, and complete its record from the header. Return the ids to skip."""
    beside = file.parent if root == file.parent / "images" and file.suffix == ".json" else None
    finder = ImageFinder(root, role_of(file.name) or role_of(file.parent.name), beside)
    first_with: dict[str, ImageRecord] = {}  # by the path of an image or of a label file
    rotated: list[tuple[ImageRecord, Header]] = []
    skipped = []
    for image in images:
        image.label_file = records.label_files.get(image.id, "")
        if not image.file_name:
            problems.error("images with no file_name", f"image {image.id!r}", "Name each image.")
            continue
        is_embedded = image.id in records.embedded
        paths = [Path(image.label_file)] if is_embedded else finder.find(image.file_name)
        if not paths and leniency.skip_missing:
            skipped.append(image.id)
            problems.warn(f"images that are not in {root}", _label(image), "They are left out.")
            continue
        if not paths:
            remedy = "Put them there, name their folder with --images, or give --skip-missing."
            problems.error(f"images that are not in {root}", _label(image), remedy)
            continue
        if len(paths) > 1:
            remedy = "Name their folder with --images, or put it in each file_name."
            item = f"{_label(image)} fits {paths[0]} and {paths[1]}"
            problems.error("names that fit several images", item, remedy)
            continue
        _require_one_to_one(image, str(paths[0]), first_with, problems)
        try:
            header = read_header(paths[0], leniency.extra_bands)
        except ImageError as error:
            remedy = "Replace them, or remove their records."
            problems.error("images that cannot be used", f"{_label(image)}: {error.reason}", remedy)
            continue
        if header.is_drawn:
            remedy = "A model would learn the drawing. Use the originals, as `--save` copies them."
            if records.is_normalised and not image.label_file:  # it only lies in YOLO's folder
                skipped.append(image.id)
                problems.warn("copies that swin-det drew on", _label(image), "They are left out.")
            else:
                problems.error("labelled copies that swin-det drew on", _label(image), remedy)
            continue
        fitting = [size for size in (header.upright, header.stored) if _fits(image, size)]
        if not fitting:
            sizes = "is {}x{}, stated {}x{}".format(*header.upright, image.width, image.height)
            remedy = "Use the images that were labelled, or correct the sizes if the labels fit."
            problems.error("images of another size than stated", f"{_label(image)} {sizes}", remedy)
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
    _settle_rotations(rotated, records, problems)
    return skipped


def _require_one_to_one(
    image: ImageRecord, path: str, first_with: dict[str, ImageRecord], problems: Problems
) -> None:
    if (other := first_with.setdefault(path, image)) is not image:
        item = f"{image.file_name!r} (image {image.id!r}) and {other.file_name!r}"
        if image.label_file and other.label_file and other.label_file != image.label_file:
            item = f"{image.file_name!r} has {other.label_file} and {image.label_file}"
            problems.error("images with several label files", item, "Keep one for each.")
        elif other.file_name != image.file_name:
            remedy = "Keep the folders that tell these images apart."
            problems.error("different names that lead to one image", item, remedy)
        else:
            remedy = "Each record is given the objects of both."
            problems.warn("images that are listed twice", item, remedy)
    elif (
        image.label_file and (other := first_with.setdefault(image.label_file, image)) is not image
    ):
        item = f"{image.label_file} fits {other.file_name!r} and {image.file_name!r}"
        remedy = "Remove or rename the image that was not labelled."
        problems.error("label files that fit several images", item, remedy)


def _label(image: ImageRecord) -> str:
    """Return an image's name in a message, with where to find its labels."""
    place = f"in {Path(image.label_file).name}" if image.label_file else f"image {image.id!r}"
    return f"{image.file_name!r} ({place})"


def _fits(image: ImageRecord, size: tuple[int, int]) -> bool:
    return image.width in (0, size[0]) and image.height in (0, size[1])


def _settle_rotations(
    rotated: list[tuple[ImageRecord, Header]], records: Records, problems: Problems
) -> None:
    """Decide which images were labelled without their EXIF rotation.

    An upright size settles that. A stored size does not, as some tools take it from the file and
    show the photo upright; then the labels' reach decides. A size tells nothing of a half turn or a
    square image, so those follow the others.
    """
    stated = {
        image.id: _fits(image, header.stored)
        for image, header in rotated
        if _fits(image, header.stored) != _fits(image, header.upright)
    }
    in_doubt = {image.id: header for image, header in rotated if stated.get(image.id)}
    evidence = dict(_labelled_as_stored(in_doubt, records)) if in_doubt else {}
    shown = set(evidence.values()) or ({False} if records.has_upright_labels else set())
    for key in in_doubt:
        stated[key] = evidence.get(key, shown != {False})
    conventions = set(stated.values())
    for image, header in rotated:
        image.as_stored = stated.get(image.id, conventions == {True})
        image.width, image.height = header.stored if image.as_stored else header.upright
        if image.id in in_doubt and image.id not in evidence and len(shown) != 1:
            problems.warn(
                "images with an EXIF rotation whose stated size is the stored one",
                _label(image),
                "They are read as stored, though some tools state that size beside upright labels. "
                "Look with `swin-det check --draw`; if the labels are off, swap width and height.",
            )
        elif image.id not in stated and len(conventions) != 1 and not records.has_upright_labels:
            problems.warn(
                "images with an EXIF rotation that their labels may or may not follow",
                _label(image),
                "They are read upright; look at them with `swin-det check --draw`.",
            )


def _labelled_as_stored(headers: dict[Id, Header], records: Records) -> Iterator[tuple[Id, bool]]:
    """Yield the images whose labels fit only one way round, and whether that is the stored one."""
    key_of = ById({key: key for key in headers})
    corners = defaultdict(list)
    for item in records.annotations:
        if (key := key_of.get(item.get("image_id"))) is not None:
            corners[key].append(_far_corner(item))
    for key, points in corners.items():
        right, bottom = (max(side) - _REACH_SLACK for side in zip(*points, strict=True))
        width, height = headers[key].stored
        fits_stored = right <= width and bottom <= height
        if fits_stored != (right <= height and bottom <= width):
            yield key, fits_stored


def _far_corner(item: Record) -> tuple[float, float]:
    """Return how far right and down a label reaches. An RLE mask spans its whole image."""
    try:
        mask = masks.read_mask(item.get("segmentation"))[0]
    except masks.MalformedMaskError:
        mask = None
    if isinstance(mask, dict):
        return mask["size"][1], mask["size"][0]
    box = as_numbers(item.get("bbox")) or (masks.box_of(mask) if mask else [])
    return (box[0] + box[2], box[1] + box[3]) if len(box) == 4 else (0, 0)
