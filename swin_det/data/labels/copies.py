"""The labelled images of a run, and which of them show the same picture."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby, islice, pairwise
from typing import Literal, NamedTuple

import numpy as np
from pycocotools import mask as rle

from swin_det.data.geometry.objects import Annotation
from swin_det.data.labels.annotations import Annotations
from swin_det.data.labels.earlier_holdout import source_name
from swin_det.data.labels.formats.folders import role_of_folder
from swin_det.data.labels.likeness import DIGEST, OBJECTS_UNIT, alike, compare
from swin_det.data.media.images import ImageError, ImageRecord
from swin_det.data.media.sketches import planes_of, short_digest, sketches_of, turned

Side = Literal["train", "val", "test", "unused"]

_WAVES = np.array([[11, 3], [-4, 11], [7, -8], [2, 1], [-1, 3]])  # cycles across and down an image
_MOST_TO_CONFIRM = 3  # for one image
_PIXELS_IN_A_CELL, _FEWEST_CELLS, _MOST_CELLS = 4, 8, 256  # along a side
_MOST_LEVELS_IN_A_CELL = {True: 48, False: 24}  # by whether the labels agree
_SAME_CLIP, _NEXT_FRAME, _SAME_OBJECT_IOU = 0.35, 0.25, 0.7  # the first two are of the contrast
_NUMBERED = re.compile(r"(.*?)(\d{1,12})\D*")


@dataclass(eq=False)
class Entry:
    """An image with its labels, on its way to one side of a split."""

    image: ImageRecord
    objects: list[Annotation]
    labels: Annotations  # the file that has it
    digest: np.void  # a `DIGEST`
    side: Side
    set_number: int = 0


class Copy(NamedTuple):
    entry: Entry
    original: Entry
    is_upright: bool  # and so neither mirrored nor rotated


def entries_of(labels: Annotations, side: Side, set_number: int = 0) -> list[Entry]:
    images, objects = labels.images, labels.by_image()
    digests = np.zeros(len(images), DIGEST)
    names = [short_digest(image.file_name.encode(errors="replace")) for image in images]
    digests["name"] = np.array(names, np.uint64) % 2**32
    if all(image.path for image in images):
        digests["sketch"] = sketches_of([image.path for image in images])
    else:  # with no files to look at, an image is known by its name
        keys = (f"{labels.path} {image.file_name or image.id}" for image in images)
        digests["sketch"]["file"] = [short_digest(key.encode(errors="replace")) for key in keys]
    digests["objects"] = _summed_objects(labels)
    pairs = zip(images, digests, strict=True)
    return [
        Entry(image, objects[image.id], labels, each, side, set_number) for image, each in pairs
    ]


def _summed_objects(labels: Annotations) -> np.ndarray:
    """Return [images, 10]. Each object adds waves, whose phases its place and its class set."""
    rows = {image.id: row for row, image in enumerate(labels.images)}
    phases = {
        k: short_digest(name.encode(errors="replace")) % 997 / 997
        for k, name in labels.categories.items()
    }
    owners = np.array([rows[item.image_id] for item in labels.instances], int)
    table = np.reshape(
        [(*item.bbox, phases[item.category_id]) for item in labels.instances], (-1, 5)
    )
    sizes = np.reshape([(i.width or 1, i.height or 1) for i in labels.images], (-1, 2))
    centres = (table[:, :2] + table[:, 2:4] / 2) / sizes[owners]
    sums = np.zeros((len(rows), len(_WAVES)), complex)
    np.add.at(sums, owners, np.exp(2j * np.pi * (centres @ _WAVES.T + table[:, 4:])))
    sums /= np.sqrt(np.bincount(owners, minlength=len(rows)).clip(1))[:, None]
    return (sums.view(float) * OBJECTS_UNIT).round().clip(-127, 127)


def digests_of(entries: Sequence[Entry]) -> np.ndarray:
    return np.frombuffer(b"".join(entry.digest.tobytes() for entry in entries), DIGEST)


def find_copies(entries: Sequence[Entry], originals: Sequence[Entry]) -> Iterator[Copy]:
    """Yield the entries that show the picture of an original: in the same bytes, as Roboflow's
    augmented copy, or saved again. An entry may come with a few originals, and never itself."""
    ours, theirs = digests_of(entries), digests_of(originals)
    files, their_files = (each["sketch"]["file"].tolist() for each in (ours, theirs))
    by_file = dict(zip(reversed(their_files), reversed(originals), strict=True))
    by_source = {
        source_name(e.image): e for e in reversed(originals) if ".rf." in e.image.file_name
    }
    for entry, file in zip(entries, files, strict=True):
        if (original := by_file.get(file, entry)) is not entry:
            yield Copy(entry, original, is_upright=True)
        elif (
            ".rf." in entry.image.file_name
            and (original := by_source.get(source_name(entry.image), entry)) is not entry
        ):
            yield Copy(entry, original, is_upright=False)

    planes = lru_cache(64)(planes_of)
    for _, likenesses in groupby(alike(ours, theirs), lambda each: each.query):
        for each in islice(likenesses, _MOST_TO_CONFIRM):
            entry, original = entries[each.query], originals[each.reference]
            shortest = min(
                side for e in (entry, original) for side in (e.image.width, e.image.height)
            )
            cells = min(max(shortest // _PIXELS_IN_A_CELL, _FEWEST_CELLS), _MOST_CELLS)
            with suppress(ImageError):
                one, other = planes(entry.image.path, cells), planes(original.image.path, cells)
                if (
                    np.abs(one - turned(other, each.turn)).max()
                    <= _MOST_LEVELS_IN_A_CELL[_have_same_objects(entry, original)]
                ):
                    yield Copy(entry, original, is_upright=each.turn == 0)


def frame_order(entry: Entry) -> tuple[str, int, str]:
    """Return what an image's name has before its last number, apart from a split's folder, that
    number, and the whole name."""
    name = entry.image.file_name
    stem = source_name(entry.image) if ".rf." in name else name.rpartition(".")[0]
    stem = "/".join(part for part in re.split(r"[/\\]", stem) if not role_of_folder(part))
    found = _NUMBERED.fullmatch(stem)
    return (found[1], int(found[2]), name) if found else (stem, -1, name)


def successive_frames(entries: Sequence[Entry]) -> Iterator[tuple[Entry, Entry, bool]]:
    """Yield the images that follow each other by the numbers in their names and show one scene,
    and whether they also show the same objects in about the same places."""
    clips = defaultdict(list)
    for order, entry in sorted(((frame_order(e), e) for e in entries), key=lambda each: each[0]):
        if order[1] >= 0:
            clips[entry.set_number, order[0]].append(entry)
    pairs = [pair for clip in clips.values() for pair in pairwise(clip)]
    sketches = (digests_of([pair[n] for pair in pairs])["sketch"] for n in (0, 1))
    distances, contrasts, turns = compare(*sketches)
    for index in np.flatnonzero((distances < _SAME_CLIP * contrasts) & (turns == 0)):
        is_near = distances[index] < _NEXT_FRAME * contrasts[index]
        yield *pairs[index], bool(is_near and _have_same_objects(*pairs[index]))


def _have_same_objects(one: Entry, other: Entry) -> bool:
    if not one.objects or not other.objects:
        return False
    names = [[e.labels.categories[item.category_id] for item in e.objects] for e in (one, other)]
    boxes = [
        np.divide([i.bbox for i in e.objects], [e.image.width, e.image.height] * 2)
        for e in (one, other)
    ]
    is_pair = rle.iou(*boxes, [0] * len(other.objects)) >= _SAME_OBJECT_IOU
    is_pair &= np.array(names[0])[:, None] == np.array(names[1])
    return min(is_pair.any(0).mean(), is_pair.any(1).mean()) >= 0.9


def too_alike(entries: Sequence[Entry], others: Sequence[Entry]) -> dict[Entry, Entry]:
    """Return the entries that are a copy of one of the others, or the next frame to it."""
    if not (entries and others):
        return {}
    found, own = {copy.entry: copy.original for copy in find_copies(entries, others)}, set(entries)
    for one, other, is_alike in successive_frames([*entries, *others]):
        if is_alike and (one in own) != (other in own):
            found.setdefault(*((one, other) if one in own else (other, one)))
    return found
