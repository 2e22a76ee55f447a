"""A run's data as a value: each file read and checked once, and divided once."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

from swin_det.data.labels.annotations import Annotations, inspect_annotations
from swin_det.data.labels.doubts import doubt_class_names
from swin_det.data.labels.earlier_holdout import Part
from swin_det.data.labels.identity import Identity
from swin_det.data.labels.image_records import STRICT, Leniency
from swin_det.data.labels.overlap import absent_classes
from swin_det.data.labels.problems import Problem, Problems, refuse_errors
from swin_det.data.labels.seen import Seen
from swin_det.data.media.bit_depth import ValueRange
from swin_det.errors import some_of
from swin_det.log import Notes

Phase = Literal["train", "val", "test"]
Files = dict[tuple[Path, Path], Annotations]  # by the label file and the image folder


class Location(NamedTuple):
    file: Path
    image_folder: Path
    part: Part | None = None  # set where one file, or one union of sets, serves for both
    covers_classes: bool = False  # see `earlier_holdout.divide`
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

    def __str__(self) -> str:
        labels = self.annotations
        counts = f"{len(labels.images)} images and {len(labels.instances)} objects"
        if self.location.sets:
            places = (pair[self.location.part == "val"] for pair in self.location.sets)
            names = (f"{place.file}{' (divided)' if place.part else ''}" for place in places)
            return f"{counts} of {some_of(names)}"
        if self.location.part == "val":
            return f"{counts} of {labels.path}, which are held out"
        return f"{counts} of {labels.path}"


@dataclass(frozen=True)
class RunData:
    """What a command has read before its choices are made."""

    splits: dict[Phase, list[Split]]  # what it uses
    given: dict[Phase, Split]  # what its data flags name; the same, unless --cfg-options differs
    notes: Notes
    folders: tuple[str, ...] = ()  # those of `--data`
    seen: Seen | None = None  # once it has trained; None under the rule of formats 1 and 2
    listing: Mapping[str, list[str]] | None = None  # the names on each side, if not the files' own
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


def read_files(
    locations: Iterable[Location], leniency: Leniency = STRICT, needs_images: bool = True
) -> Files:
    """Read each file once, and raise for the errors of all of them together."""
    members = (each for place in locations for each in [*chain(*place.sets)] or [place])
    files = {
        (file, folder): inspect_annotations(file, folder if needs_images else None, leniency)
        for file, folder in dict.fromkeys(each[:2] for each in members)
    }
    refuse_errors([problem for labels in files.values() for problem in labels.problems])
    return files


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
    return own + absent_classes(training, validation) + alike_class_names(files_of(every))


def alike_class_names(files: Sequence[Annotations]) -> list[Problem]:
    """Return a warning of the names that may be slips, in one file or from one to another."""
    if not files:
        return []
    counts = Counter(each.categories[item.category_id] for each in files for item in each.instances)
    doubt_class_names(counts, problems := Problems(files[0].path))
    return problems.found()
