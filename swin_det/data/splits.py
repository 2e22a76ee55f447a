"""A run's data as a value: each file read and checked once, and divided once."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from swin_det.data.annotations import Annotations, inspect_annotations
from swin_det.data.holdout import SPLIT_SEED, Part, divide
from swin_det.data.image_records import STRICT, Leniency
from swin_det.data.overlap import compare_splits
from swin_det.data.problems import Problem, refuse_errors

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
        labels, is_held_out = self.annotations, self.location.part == "val"
        counts = f"{len(labels.images)} images and {len(labels.instances)} objects of {labels.path}"
        return counts + f", held out by a split with seed {SPLIT_SEED}" * is_held_out


RunData = dict[Phase, list[Split]]


def read_data(
    locations: Mapping[Phase, Sequence[Location]], known: RunData, leniency: Leniency = STRICT
) -> RunData:
    """Reads those that `known` lacks, and raises for the errors of all their files at once."""
    splits = {split.location: split for each in known.values() for split in each}
    unread = [place for each in locations.values() for place in each if place not in splits]
    files = {
        key: inspect_annotations(key[0], key[1], leniency)
        for key in dict.fromkeys(p[:2] for p in unread)
    }
    refuse_errors(_problems(files.values()))
    divided = {place._replace(part=None) for place in unread if place.part}
    parts = {place: divide(files[place[:2]], place.covers_classes) for place in divided}
    for place in unread:
        whole = files[place[:2]]
        labels = parts[place._replace(part=None)][place.part] if place.part else whole
        splits[place] = Split(place, whole, labels)
    return {phase: [splits[place] for place in each] for phase, each in locations.items()}


def warnings_of(data: RunData) -> list[Problem]:
    files = {split.location[:2]: split.whole_file for each in data.values() for split in each}
    training = [split.annotations for split in data.get("train", ())]
    validation = [split.annotations for split in data.get("val", ())]
    return _problems(files.values()) + compare_splits(training, validation)


def _problems(files: Iterable[Annotations]) -> list[Problem]:
    return [problem for file in files for problem in file.problems]
