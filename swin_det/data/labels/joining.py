"""Join several data sets into one. Classes are matched by name, and no image changes its side."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count, groupby
from pathlib import Path

from swin_det.data.labels.annotations import Annotations
from swin_det.data.labels.copies import Copy, Entry, find_copies
from swin_det.data.labels.instance_records import WITHOUT_MASK
from swin_det.data.labels.problems import Problems
from swin_det.data.values import Id

_READ_ONCE = (
    "Each is read once, in the first set's split, with the later set's labels of the classes that "
    "it lists."
)


def merge_corrections(
    entries: list[Entry], problems: Problems, by_bytes: bool
) -> dict[Entry, Entry]:
    """Return the entries that count, each with the one whose image and labels it now has.

    A picture that a later set has again keeps its first side, and is taken as corrected there: the
    later labels replace those of the classes that their set lists. Unedited predictions replace
    none. `by_bytes` is the rule of checkpoint formats 1 and 2, which replaced all labels of a file.
    """
    merged: dict[Entry, Entry] = {}
    for _, members in groupby(entries, lambda entry: entry.set_number):
        later, earlier = list(members), list(merged)
        copies = _same_files(later, earlier) if by_bytes else find_copies(later, earlier)
        first_of = {copy.entry: copy for copy in reversed(list(copies))}
        for entry in later:
            if entry not in first_of:
                merged[entry] = entry
                continue
            _, original, is_upright = first_of[entry]
            entry.side, item = original.side, f"{entry.image.path} repeats {original.image.path}"
            if entry.image.is_predicted and not by_bytes:
                problems.warn(
                    "unedited predictions for labelled images", item, "They are left out."
                )
            elif is_upright and (
                both := entry if by_bytes else _corrected(merged[original], entry)
            ):
                merged[original] = both
                problems.warn("images that are in several sets", item, _READ_ONCE)
            else:
                merged[entry] = entry
    return merged


def _same_files(later: list[Entry], earlier: list[Entry]) -> list[Copy]:
    by_file = {entry.digest["sketch"]["file"]: entry for entry in reversed(earlier)}
    originals = (by_file.get(entry.digest["sketch"]["file"]) for entry in later)
    return [
        Copy(e, original, True) for e, original in zip(later, originals, strict=True) if original
    ]


def _corrected(first: Entry, later: Entry) -> Entry | None:
    """Return the later entry with the first's objects of other classes, or None if those would not
    lie right on its image."""
    listed = set(later.labels.classes)
    kept = [
        item for item in first.objects if first.labels.categories[item.category_id] not in listed
    ]
    if not kept or first.image.is_predicted:
        return later
    frames = {
        (e.image.width, e.image.height, e.image.as_stored and e.image.is_rotated)
        for e in (first, later)
    }
    if len(frames) > 1:
        return None
    # The two files' ids may clash, so the names serve as ids.
    pairs = [(first, item) for item in kept] + [(later, item) for item in later.objects]
    objects = [
        replace(item, category_id=e.labels.categories[item.category_id]) for e, item in pairs
    ]
    names: dict[Id, str] = {item.category_id: str(item.category_id) for item in objects}
    return replace(later, objects=objects, labels=replace(later.labels, categories=names))


def union_of(
    entries: Sequence[Entry], files: Sequence[Annotations], problems: Problems
) -> Annotations:
    """Return the labels as one set, whose images count from 1 in this order."""
    ids, images, instances = _category_ids(files), [], []
    of_boxes = {labels.path for labels in files if labels.instances and not labels.has_masks}
    if any(labels.has_masks for labels in files):
        for path in sorted(of_boxes):
            problems.warn("sets with no masks, beside sets with masks", str(path), WITHOUT_MASK)
    else:
        of_boxes.clear()
    for key, entry in enumerate(entries, start=1):
        image = entry.image
        # Sets may share names, so each becomes a whole path.
        name = Path(image.path).with_name(Path(image.file_name.replace("\\", "/")).name)
        images.append(replace(image, id=key, file_name=name.as_posix()))
        for item in entry.objects:
            category = ids[entry.labels.categories[item.category_id]]
            mask = None if entry.labels.path in of_boxes else item.segmentation
            instances.append(replace(item, image_id=key, category_id=category, segmentation=mask))
    categories = {key: name for name, key in ids.items()}
    return Annotations(files[0].path, images, instances, categories, categories, problems.found())


def _category_ids(files: Sequence[Annotations]) -> dict[str, Id]:
    """The first set's classes keep their ids, and the others follow."""
    ids = {name: key for key, name in files[0].categories.items()}
    unused = count(max((k for k in files[0].all_categories if isinstance(k, int)), default=0) + 1)
    for name in (name for labels in files for name in labels.classes):
        if name not in ids:
            ids[name] = next(unused)
    return ids
