"""A run's data as a value: each file read and checked once, and divided once."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from swin_det.data.labels.annotations import Annotations, inspect_annotations
from swin_det.data.labels.holdout import SPLIT_SEED, Part, divide
from swin_det.data.labels.identity import Identity
from swin_det.data.labels.image_records import STRICT, Leniency
from swin_det.data.labels.overlap import compare_splits
from swin_det.data.labels.problems import Problem, refuse_errors
from swin_det.data.media.bit_depth import ValueRange
from swin_det.errors import Notes

Phase = Literal["train", "val", "test"]


class Location(NamedTuple):
    file: Path
    image_folder: Path
    part: Part | None = None  # set where one file serves for training and validation
    covers_classes: bool = False  # see `divide`


@dataclass(frozen=True)
class Split:
    location: Location
    whole_file: Annotations
    annotations: Annotations  # of the location's part

    def held_out(self, covers_classes: bool) -> "Split":
        location = self.location._replace(part="val", covers_classes=covers_classes)
        return Split(location, self.whole_file, divide(self.whole_file, covers_classes)["val"])

    def __str__(self) -> str:
        labels = self.annotations
        counts = f"{len(labels.images)} images and {len(labels.instances)} objects of {labels.path}"
        if self.location.part == "val":
            return f"{counts}, held out by a split with seed {SPLIT_SEED}"
        return counts


@dataclass(frozen=True)
class RunData:
    """What a command has read before its choices are made."""

    splits: dict[Phase, list[Split]]  # what it uses
    given: dict[Phase, Split]  # what its data flags name; the same, unless --cfg-options differs
    notes: Notes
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


def read_splits(locations: Iterable[Location], leniency: Leniency = STRICT) -> list[Split]:
    """Read and divide each file once, and raise for the errors of all of them together."""
    locations = list(locations)
    files = {
        key: inspect_annotations(key[0], key[1], leniency)
        for key in dict.fromkeys(place[:2] for place in locations)
    }
    refuse_errors(_problems(files.values()))
    divided = {place._replace(part=None) for place in locations if place.part}
    parts = {place: divide(files[place[:2]], place.covers_classes) for place in divided}
    splits = []
    for place in locations:
        whole = files[place[:2]]
        labels = parts[place._replace(part=None)][place.part] if place.part else whole
        splits.append(Split(place, whole, labels))
    return splits


def warnings_of(splits: Mapping[Phase, Sequence[Split]]) -> list[Problem]:
    files = {split.location[:2]: split.whole_file for each in splits.values() for split in each}
    training = [split.annotations for split in splits.get("train", ())]
    validation = [split.annotations for split in splits.get("val", ())]
    return _problems(files.values()) + compare_splits(training, validation)


def _problems(files: Iterable[Annotations]) -> list[Problem]:
    return [problem for file in files for problem in file.problems]
