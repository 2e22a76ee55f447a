"""Join several data sets into one. Classes are matched by name, and no image changes its split."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from swin_det.data.labels.annotations import Annotations
from swin_det.data.labels.holdout import Part
from swin_det.data.labels.overlap import digest_of
from swin_det.data.labels.problems import Problems
from swin_det.data.media.images import ImageRecord
from swin_det.data.values import Id


class _Entry(NamedTuple):
    image: ImageRecord
    labels: Annotations  # which has it
    part: Part
    set_number: int


def join(sets: Sequence[dict[Part, Annotations]]) -> tuple[Annotations, dict[Part, Annotations]]:
    """Return all the labels as one, with new image ids, and its two parts.

    An image that a later set has again, byte for byte, is taken as corrected there: it gets the
    later labels, and keeps its first split.
    """
    first = sets[0]["train"]
    problems = Problems(first.path)
    entries = _without_corrected(
        [
            _Entry(image, labels, part, number)
            for number, parts in enumerate(sets)
            for part, labels in parts.items()
            for image in labels.images
        ],
        problems,
    )
    files = [labels for parts in sets for labels in parts.values()]
    ids, objects_of = _category_ids(files), {id(labels): labels.by_image() for labels in files}
    images, instances = [], []
    in_part: dict[Part, set[Id]] = {"train": set(), "val": set()}
    for key, (image, labels, part, _) in enumerate(entries, start=1):
        in_part[part].add(key)
        # Sets may share names, so each becomes a whole path.
        name = Path(image.path).with_name(Path(image.file_name.replace("\\", "/")).name)
        images.append(replace(image, id=key, file_name=name.as_posix()))
        for item in objects_of[id(labels)][image.id]:
            category = ids[labels.categories[item.category_id]]
            instances.append(replace(item, image_id=key, category_id=category))
    categories = {key: name for name, key in ids.items()}
    whole = Annotations(first.path, images, instances, categories, categories, problems.found())
    return whole, {part: whole.only(keys) for part, keys in in_part.items()}


def _category_ids(files: Sequence[Annotations]) -> dict[str, Id]:
    """The first set's classes keep their ids, and the others follow."""
    ids = {name: key for key, name in files[0].categories.items()}
    unused = count(max((k for k in files[0].all_categories if isinstance(k, int)), default=0) + 1)
    for name in (name for labels in files for name in labels.classes):
        if name not in ids:
            ids[name] = next(unused)
    return ids


def _without_corrected(entries: list[_Entry], problems: Problems) -> list[_Entry]:
    sizes = [Path(entry.image.path).stat().st_size for entry in entries]
    sets_with = Counter(
        size for size, _ in {(s, e.set_number) for s, e in zip(sizes, entries, strict=True)}
    )
    kept: list[_Entry] = []
    places: dict[str, list[int]] = {}  # in `kept`, by digest
    for entry, size in zip(entries, sizes, strict=True):
        earlier = places.setdefault(digest_of(entry.image), []) if sets_with[size] > 1 else []
        replaced = [place for place in earlier if kept[place].set_number < entry.set_number]
        if replaced:
            original = kept[replaced[0]]
            item = f"{entry.image.path} repeats {original.image.path}"
            remedy = "Each is read once, with the later set's labels, in the first set's split."
            problems.warn("images that are in several sets", item, remedy)
            kept[replaced[0]] = entry._replace(part=original.part)
        else:
            earlier.append(len(kept))
            kept.append(entry)
    return kept
