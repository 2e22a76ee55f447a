"""A run's data as a value: each file read and checked once, and divided once."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from swin_det.data.labels.annotations import Annotations, inspect_annotations
from swin_det.data.labels.doubts import doubt_class_names
from swin_det.data.labels.holdout import SPLIT_SEED, Part, can_divide, divide
from swin_det.data.labels.identity import Identity
from swin_det.data.labels.image_records import STRICT, Leniency
from swin_det.data.labels.joining import join
from swin_det.data.labels.overlap import compare_splits
from swin_det.data.labels.problems import Problem, Problems, refuse_errors
from swin_det.data.media.bit_depth import ValueRange
from swin_det.errors import some_of
from swin_det.log import Notes

Phase = Literal["train", "val", "test"]


class Location(NamedTuple):
    file: Path
    image_folder: Path
    part: Part | None = None  # set where one file, or one union of sets, serves for both
    covers_classes: bool = False  # see `divide`
    sets: "Sets" = ()  # where several are joined; `file` and `image_folder` are then the first's


Sets = tuple[tuple[Location, Location], ...]  # each one's training and validation labels


def sets_as_config(sets: Sets) -> list[list[list[Any]]]:
    """Return them as plain values, as a config and a checkpoint hold them."""
    return [[[str(p.file), str(p.image_folder), p.part] for p in pair] for pair in sets]


def sets_in_config(sets: Sequence[Sequence[Sequence[Any]]] | None) -> Sets:
    def location(file: str, image_folder: str, part: Part | None) -> Location:
        return Location(Path(file), Path(image_folder), part, covers_classes=part is not None)

    return tuple(
        (location(*training), location(*validation)) for training, validation in sets or ()
    )


@dataclass(frozen=True)
class Split:
    location: Location
    whole_file: Annotations  # or the union of several sets
    annotations: Annotations  # of the location's part
    joined_files: tuple[Annotations, ...] = ()  # those in that union

    def held_out(self, covers_classes: bool) -> "Split":
        location = self.location._replace(part="val", covers_classes=covers_classes)
        return Split(location, self.whole_file, divide(self.whole_file, covers_classes)["val"])

    def __str__(self) -> str:
        labels = self.annotations
        counts = f"{len(labels.images)} images and {len(labels.instances)} objects"
        if self.location.sets:
            places = (pair[self.location.part == "val"] for pair in self.location.sets)
            names = (f"{place.file}{' (divided)' if place.part else ''}" for place in places)
            return f"{counts} of {some_of(names)}"
        if self.location.part == "val":
            return f"{counts} of {labels.path}, held out by a split with seed {SPLIT_SEED}"
        return f"{counts} of {labels.path}"


@dataclass(frozen=True)
class RunData:
    """What a command has read before its choices are made."""

    splits: dict[Phase, list[Split]]  # what it uses
    given: dict[Phase, Split]  # what its data flags name; the same, unless --cfg-options differs
    notes: Notes
    folders: tuple[str, ...] = ()  # those of `--data`
    identity: Identity | None = None  # of the training images
    value_range: ValueRange | None = None  # found in them, if they have over 8 bits

    @property
    def locations(self) -> dict[Phase, Location]:
        return {phase: split.location for phase, split in self.given.items()}

    @property
    def training_labels(self) -> list[Annotations]:
        return [split.annotations for split in self.splits["train"]]

    def samples_in_epoch(self, tile: int | None) -> int:
        if tile is None:
            return sum(len(labels.images) for labels in self.training_labels)
        return sum(1 for labels in self.training_labels for _ in labels.training_crops(tile))


def read_splits(
    locations: Iterable[Location], leniency: Leniency = STRICT, needs_images: bool = True
) -> list[Split]:
    """Read and divide each file once, and raise for the errors of all of them together."""
    locations = list(locations)
    files = {
        key: inspect_annotations(key[0], key[1] if needs_images else None, leniency)
        for key in dict.fromkeys(each[:2] for place in locations for each in _members(place))
    }
    refuse_errors([problem for labels in files.values() for problem in labels.problems])

    @cache
    def divided(key: tuple[Path, Path], covers_classes: bool) -> dict[Part, Annotations]:
        return divide(files[key], covers_classes)

    def parts_of(training: Location, validation: Location) -> dict[Part, Annotations]:
        whole = files[training[:2]]
        if training.part is None:
            return {"train": whole, "val": files[validation[:2]]}
        if can_divide(whole):
            return divided(training[:2], training.covers_classes)
        return {"train": whole}

    @cache
    def joined(sets: Sets) -> tuple[Annotations, dict[Part, Annotations]]:
        parts = [parts_of(*pair) for pair in sets]
        if not any("val" in each for each in parts):
            divided(sets[0][0][:2], True)  # which says that there are too few images
        return join(parts)

    def split_at(place: Location) -> Split:
        if place.sets:
            whole, parts = joined(place.sets)
            members = tuple({each[:2]: files[each[:2]] for each in _members(place)}.values())
            return Split(place, whole, parts[place.part] if place.part else whole, members)
        whole = files[place[:2]]
        labels = divided(place[:2], place.covers_classes)[place.part] if place.part else whole
        return Split(place, whole, labels)

    return list(map(split_at, locations))


def read_joined(sets: Sequence[Any], part: Part | None = None) -> Annotations:
    """Read the union of the sets that a config names, or one part of it."""
    joined = sets_in_config(sets)
    return read_splits([Location(*joined[0][0][:2], part, sets=joined)])[0].annotations


def _members(place: Location) -> list[Location]:
    return [each for pair in place.sets for each in pair] or [place]


def files_of(splits: Iterable[Split]) -> list[Annotations]:
    """Return the label files that these were read from, each once."""
    files = (file for split in splits for file in split.joined_files or [split.whole_file])
    return list({(file.path, file.image_folder): file for file in files}.values())


def warnings_of(splits: Mapping[Phase, Sequence[Split]]) -> list[Problem]:
    every = [split for each in splits.values() for split in each]
    unions = {split.location.sets: split.whole_file for split in every if split.location.sets}
    training = [split.annotations for split in splits.get("train", ())]
    validation = [split.annotations for split in splits.get("val", ())]
    own = [problem for file in (*files_of(every), *unions.values()) for problem in file.problems]
    return own + compare_splits(training, validation) + alike_class_names(files_of(every))


def alike_class_names(files: Sequence[Annotations]) -> list[Problem]:
    """Return a warning of the names that may be slips, in one file or from one to another."""
    if not files:
        return []
    counts = Counter(each.categories[item.category_id] for each in files for item in each.instances)
    doubt_class_names(counts, problems := Problems(files[0].path))
    return problems.found()
