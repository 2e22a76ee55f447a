"""Read the labels that a command's flags and config name, once, and say what they hold."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, cast

from mmengine.config import Config

from swin_det.config.apply import apply
from swin_det.config.data import locations_of
from swin_det.config.pixels import takes_raw_files
from swin_det.data.labels.annotations import Annotations
from swin_det.data.labels.formats import coco, format_of
from swin_det.data.labels.formats.folders import on_disk
from swin_det.data.labels.holdout import fingerprint
from swin_det.data.labels.identity import Identity
from swin_det.data.labels.image_records import Leniency
from swin_det.data.labels.problems import refuse_errors
from swin_det.data.labels.source import Source
from swin_det.data.labels.splits import (
    Location,
    Phase,
    RunData,
    Split,
    files_of,
    read_splits,
    warnings_of,
)
from swin_det.data.media.images import find_range
from swin_det.errors import InputError, Notes
from swin_det.run_spec import RunSpec

_TITLES = dict(train="Training", val="Validation", test="Test data")


def read_training_data(
    cfg: Config, flags: RunSpec, source: Source, resumed: RunSpec | None = None
) -> RunData:
    """Read the training and validation labels. A resumed run divides a file as it did before."""
    locations: dict[Phase, Location] = {}
    if source:
        training, validation = source.for_training()
        if training.part and resumed and resumed.hold_out and not resumed.hold_out.covers_classes:
            training = training._replace(covers_classes=False)
            validation = validation._replace(covers_classes=False)
        locations = {"train": training, "val": validation, "test": validation}
    draft = apply(cfg, RunSpec(data=locations, overrides=flags.overrides))
    leniency = Leniency(source.skip_missing, takes_raw_files(draft))
    given = dict(zip(locations, read_splits(locations.values(), leniency), strict=True))
    notes = Notes()
    if given:
        _account_for(source, given.values(), notes)
    if given and not (labels := given["train"].whole_file).instances:
        raise InputError(f"{labels.path} has no annotations to train on. Export it with labels.")

    data = _read(draft, ("train", "val"), source, given, leniency, notes)
    if not (training_labels := data.training_labels):
        return data
    images = [image for labels in training_labels for image in labels.images]
    value_range = None if leniency.extra_bands else find_range(images)
    return replace(data, identity=Identity.of(training_labels), value_range=value_range)


def read_given_split(
    source: Source, name: str | None, trained: RunSpec, leniency: Leniency, notes: Notes
) -> Split:
    """Read the labels that the data flags and `--split` name. Of a file that training divided,
    those are the held-out ones, or the others for `--split train`."""
    location, is_only_split = source.for_testing(name)
    if location.part and not location.sets and trained.hold_out:
        location = location._replace(covers_classes=trained.hold_out.covers_classes)
    (split,) = read_splits([location], leniency)
    if location.sets or format_of(location.file) is not coco:  # else it names all it has
        _account_for(source, [split], notes)
    if name != "train" and (held_out := _held_out_of(split, trained)):
        notes.info("Training divided this file, so only the images that it held out count.")
        return held_out
    if is_only_split:
        notes.warn(f"All images of {location.file} are scored, even any that were trained on.")
    return split


def read_test_data(cfg: Config, flags: RunSpec, source: Source, trained: RunSpec) -> RunData:
    """Read the labels to score on: those of the flags, or else the config's."""
    notes, given = Notes(), dict[Phase, Split]()
    with_options = apply(cfg, RunSpec(overrides=flags.overrides))
    leniency = Leniency(source.skip_missing, takes_raw_files(with_options))
    if source:
        given["test"] = read_given_split(source, flags.split, trained, leniency, notes)
    elif "test" in flags.data:
        (given["test"],) = read_splits([flags.data["test"]], leniency)
    locations = {phase: split.location for phase, split in given.items()}
    draft = apply(cfg, RunSpec(data=locations, overrides=flags.overrides))
    data = _read(draft, ("test",), source, given, leniency, notes)
    notes.warn(*(describe_overlap(split, trained) for split in data.splits["test"]))
    return data


def describe_overlap(split: Split, trained: RunSpec) -> str | None:
    if _was_trained_on(split.annotations, trained):
        return f"The checkpoint was trained on the images of {split.location.file}."
    return None


def stated_split(config: Any, split: str) -> Location:
    """Return where a config, or a checkpoint's, has the data for `--split` without `--data`."""
    places = locations_of(config, cast(Phase, split))
    is_validation = split == "test" and places == locations_of(config, "val")
    if len(places) != 1 or is_validation:
        raise InputError(f"The config names no single {split} split. Give its set with --data DIR.")
    if not on_disk(places[0].file)[0].exists():
        raise InputError(
            f"The {split} split's labels, {places[0].file}, are gone. Give --data DIR."
        )
    return places[0]


def _account_for(source: Source, splits: Iterable[Split], notes: Notes) -> None:
    """Say which of the source's files are unused, and refuse data whose labels would be lost."""
    accounts = source.accounts(files_of(splits))
    refuse_errors([problem for account in accounts for problem in account.problems])
    for account in accounts:
        notes.info(account.line, *account.notes)
        notes.warn(*(f"{problem.file}: {problem}" for problem in account.problems))


def _read(
    draft: Config,
    phases: Iterable[Phase],
    source: Source,
    given: dict[Phase, Split],
    leniency: Leniency,
    notes: Notes,
) -> RunData:
    """Read what the draft names: the flags' data, unless `--cfg-options` names other files."""
    locations = {phase: locations_of(draft, phase) for phase in phases}
    for phase, places in locations.items():
        for file, image_folder, *_ in places:
            if not (on_disk(file)[0].exists() and image_folder.is_dir()):
                raise InputError(
                    f"No {phase} data: the config expects the annotations {file} and the images in "
                    f"{image_folder}/. Put them there, give another folder with --data DIR, or try "
                    "`swin-det demo` (`make demo`), which needs no data."
                )
    known = {split.location: split for split in given.values()}
    unread = [place for places in locations.values() for place in places if place not in known]
    known |= zip(unread, read_splits(unread, leniency), strict=True)
    splits = {phase: [known[place] for place in places] for phase, places in locations.items()}

    notes.warn(*source.found.notes)
    notes.warn(*(f"{problem.file}: {problem}" for problem in warnings_of(splits)))
    for labels in files_of(split for each in splits.values() for split in each):
        notes.info(*(f"{labels.path}: {note}" for note in labels.notes))
    for phase, each in splits.items():
        notes.info(*(f"{_TITLES[phase]}: {split}." for split in each))
    return RunData(splits, given, notes)


def _held_out_of(split: Split, trained: RunSpec) -> Split | None:
    if split.location.sets or not trained.hold_out:
        return None
    if trained.hold_out.fingerprint != fingerprint(split.whole_file):
        return None
    held_out = split.held_out(trained.hold_out.covers_classes)
    if trained.trained_on is None:
        return held_out
    # Another set may have the same names, such as 0001.jpg and so on.
    others = {image.id for image in split.annotations.images}
    others -= {image.id for image in held_out.annotations.images}
    return held_out if _was_trained_on(split.whole_file.only(others), trained) else None


def _was_trained_on(labels: Annotations, trained: RunSpec) -> bool:
    if trained.trained_on is None:
        return False
    return trained.trained_on.has_same_images(Identity.of([labels]))
