"""Hold a fifth of a set's pictures out for validation, with their copies and the next frames."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from swin_det.data.labels.copies import Entry, Side, find_copies, frame_order, successive_frames
from swin_det.data.labels.earlier_holdout import HELD_OUT_FRACTION, name_rank, source_name

Picture = list[Entry]  # an image and its copies


class _Unit(NamedTuple):
    """What is held out together: one picture, or a run of frames."""

    entries: list[Entry]
    pictures: int
    classes: set[str]


def hold_out(entries: Sequence[Entry], known: Mapping[Entry, Side]) -> set[Entry]:
    """Return the entries to validate on. Those with a known side keep it, and so do their copies.

    The others are chosen by their names, so that ids, order and `--seed` do not matter. Every class
    keeps a training image, and gets a validation image if it can spare one.
    """
    held_out = {entry for entry in entries if known.get(entry) == "val"}
    if all(entry in known or entry.image.is_predicted for entry in entries):
        return held_out
    new_clips, kept = [], []
    for clip in _clips(sorted(entries, key=frame_order)):
        new_clips.append(new := list[Picture]())
        for picture in clip:
            sides = {known[entry] for entry in picture if entry in known}
            if "val" in sides and "train" not in sides:
                held_out.update(entry for entry in picture if known.get(entry) != "unused")
            elif sides or all(entry.image.is_predicted for entry in picture):
                kept += picture
            else:
                new.append(picture)
    labelled = sum(any(e.objects for e in picture) for clip in new_clips for picture in clip)
    has_validation = any(entry.objects for entry in held_out)
    wanted = max(round(HELD_OUT_FRACTION * labelled), not has_validation)
    longest = max(round(HELD_OUT_FRACTION * sum(map(len, new_clips))), 1)
    units = [
        _unit(clip[n : n + longest]) for clip in new_clips for n in range(0, len(clip), longest)
    ]
    units.sort(
        key=lambda unit: (
            name_rank(source_name(unit.entries[0].image)),
            frame_order(unit.entries[0]),
        )
    )
    chosen = _choose(
        [unit for unit in units if unit.classes], wanted, _classes(held_out), _classes(kept)
    )
    empty = [unit for unit in units if not unit.classes]
    if chosen or has_validation:
        chosen += _first(empty, round(HELD_OUT_FRACTION * sum(unit.pictures for unit in empty)))
    return held_out.union(*(unit.entries for unit in chosen))


def _clips(entries: list[Entry]) -> list[list[Picture]]:
    """Group entries that are in the order of their frames. Most pictures are a clip of one."""
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    clips, copies = DisjointSet(entries), {entry: set[Entry]() for entry in entries}
    for entry, original, _ in find_copies(entries, entries):
        clips.merge(entry, original)
        copies[entry].add(original)
        copies[original].add(entry)
    for one, other, _ in successive_frames(entries):
        clips.merge(one, other)
    # A copy of a copy is not one, or a slow video would be a single picture.
    by_clip: dict[Entry, list[Picture]] = {}
    place, taken = {entry: n for n, entry in enumerate(entries)}, set[Entry]()
    for entry in entries:
        if entry not in taken:
            picture = [entry, *sorted(copies[entry] - taken, key=place.__getitem__)]
            taken.update(picture)
            by_clip.setdefault(clips[entry], []).append(picture)
    return list(by_clip.values())


def _classes(entries: Iterable[Entry]) -> set[str]:
    return {e.labels.categories[item.category_id] for e in entries for item in e.objects}


def _unit(pictures: list[Picture]) -> _Unit:
    entries = [entry for picture in pictures for entry in picture]
    return _Unit(entries, len(pictures), _classes(entries))


def _choose(units: list[_Unit], wanted: int, validated: set[str], trained: set[str]) -> list[_Unit]:
    """Choose about `wanted` pictures. The two sets are the classes that each side has already."""
    left = Counter(name for unit in units for name in unit.classes) + Counter(trained)
    chosen: dict[int, _Unit] = {}

    def take(index: int) -> bool:
        can_be_spared = index not in chosen and all(left[name] > 1 for name in units[index].classes)
        if can_be_spared:
            chosen[index] = units[index]
            left.subtract(units[index].classes)
            validated.update(units[index].classes)
        return can_be_spared

    for name in sorted(left, key=lambda name: (left[name], name)):
        having = (index for index, unit in enumerate(units) if name in unit.classes)
        if name not in validated:
            next(filter(take, having), None)
    wanted -= sum(unit.pictures for unit in chosen.values())
    for index, unit in enumerate(units):
        if 2 * wanted >= unit.pictures and take(index):
            wanted -= unit.pictures
    if not (chosen or validated) and len(units) + bool(trained) > 1:
        return units[:1]
    return list(chosen.values())


def _first(units: list[_Unit], pictures: int) -> list[_Unit]:
    chosen = []
    for unit in units:
        if 2 * pictures >= unit.pictures:
            chosen.append(unit)
            pictures -= unit.pictures
    return chosen
