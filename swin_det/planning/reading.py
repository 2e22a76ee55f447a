"""Read the labels that a command's flags and config name, once, and say what they hold."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, cast

from mmengine.config import Config

from swin_det.choices import Plan, Request, RunRecord
from swin_det.config.apply import apply
from swin_det.config.data import locations_of
from swin_det.config.pixels import takes_raw_files
from swin_det.data.labels.formats.folders import on_disk
from swin_det.data.labels.identity import Identity
from swin_det.data.labels.image_records import Leniency
from swin_det.data.labels.source import Source
from swin_det.data.labels.splits import (
    Location,
    Phase,
    RunData,
    Split,
    read_splits,
)
from swin_det.data.media.images import find_range
from swin_det.errors import InputError
from swin_det.evaluation.selection import (
    account_for_files,
    describe_data,
    describe_overlap,
    select_split,
)
from swin_det.log import Notes
from swin_det.weights.checkpoint import Checkpoint


def read_training_data(
    cfg: Config, request: Request, source: Source, resumed: RunRecord | None = None
) -> RunData:
    """Read the training and validation labels. A resumed run divides a file as it did before."""
    locations: dict[Phase, Location] = {}
    if source:
        training, validation = source.for_training()
        if training.part and resumed and resumed.hold_out and not resumed.hold_out.covers_classes:
            training = training._replace(covers_classes=False)
            validation = validation._replace(covers_classes=False)
        locations = {"train": training, "val": validation, "test": validation}
    draft = _draft(cfg, request, locations)
    leniency = Leniency(source.skip_missing, takes_raw_files(draft))
    given = dict(zip(locations, read_splits(locations.values(), leniency), strict=True))
    notes = Notes()
    if given:
        account_for_files(source, given.values(), notes)
    if given and not (labels := given["train"].whole_file).instances:
        raise InputError(f"{labels.path} has no annotations to train on. Export it with labels.")

    data = _read(draft, ("train", "val"), source, given, leniency, notes)
    if not (training_labels := data.training_labels):
        return data
    images = [image for labels in training_labels for image in labels.images]
    value_range = None if leniency.extra_bands else find_range(images)
    return replace(data, identity=Identity.of(training_labels), value_range=value_range)


def read_test_data(
    cfg: Config, request: Request, source: Source, checkpoint: Checkpoint, stated: Any
) -> RunData:
    """Read the labels to score on: those of the flags, or else the config's. `stated` is the config
    that says where `--split train` and `--split test` lie."""
    notes, given, record = Notes(), dict[Phase, Split](), checkpoint.record
    leniency = Leniency(source.skip_missing, takes_raw_files(_draft(cfg, request, {})))
    if source:
        given["test"] = select_split(source, request.split, record, leniency, notes)
    elif request.split in ("train", "test"):
        (given["test"],) = read_splits([_stated_split(stated, request.split)], leniency)
    draft = _draft(cfg, request, {phase: split.location for phase, split in given.items()})
    data = _read(draft, ("test",), source, given, leniency, notes)
    notes.warn(*(describe_overlap(split, record) for split in data.splits["test"]))
    return data


def _draft(cfg: Config, request: Request, locations: dict[Phase, Location]) -> Config:
    return apply(cfg, Plan(Request(overrides=request.overrides), data=locations))


def _stated_split(config: Any, split: str) -> Location:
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

    describe_data(source, splits, notes)
    return RunData(splits, given, notes, source.folders)
