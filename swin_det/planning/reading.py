"""Read the labels that a command's flags and config name, once, and say what they hold."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from mmengine.config import Config

from swin_det.choices import Plan, Request, RunRecord
from swin_det.config.apply import apply
from swin_det.config.data import locations_of
from swin_det.config.pixels import takes_raw_files
from swin_det.data.labels.annotations import Annotations, inspect_annotations
from swin_det.data.labels.division import Division, Rule
from swin_det.data.labels.earlier_holdout import too_few_images
from swin_det.data.labels.formats.folders import on_disk
from swin_det.data.labels.identity import Identity
from swin_det.data.labels.image_records import Leniency
from swin_det.data.labels.problems import describe
from swin_det.data.labels.seen import Seen
from swin_det.data.labels.source import Source
from swin_det.data.labels.splits import Files, Location, Phase, RunData, Split, read_files
from swin_det.data.media.images import find_range
from swin_det.errors import InputError
from swin_det.evaluation.selection import (
    account_for_files,
    as_divided,
    choose_images,
    describe_data,
    select_split,
    was_trained_on,
)
from swin_det.log import Notes
from swin_det.weights.checkpoint import Checkpoint


def read_training_data(
    cfg: Config,
    request: Request,
    source: Source,
    checkpoint: Checkpoint | None = None,
    resumes: bool = False,
) -> RunData:
    """Read the training and validation labels. The images that the checkpoint knows, which the run
    starts from or resumes, keep their sides."""
    record = checkpoint.record if checkpoint else RunRecord()
    given: dict[Phase, Location] = {}
    if source:
        training, validation = (
            as_divided(place, record if resumes else None) for place in source.for_training()
        )
        given = {"train": training, "val": validation, "test": validation}
    draft, notes = _draft(cfg, request, given), Notes()
    leniency = Leniency(source.skip_missing, takes_raw_files(draft))
    places = _places_in(draft, ("train", "val"))
    files = read_files([*given.values(), *places["train"], *places["val"]], leniency)
    if not places["train"]:  # the data is not ours to divide
        splits: dict[Phase, list[Split]] = {"train": []}
        splits["val"] = [
            choose_images(place, files, None, record, notes) for place in places["val"]
        ]
        describe_data(source, splits, notes)
        return RunData(splits, _as_given(given, files, source, notes, {}), notes, source.folders)

    validates = draft.get("val_dataloader") is not None
    seen = record.seen if resumes else _seen_by(checkpoint, given, leniency, notes)
    apart = list(_test_labels(source))
    division = Division(
        places["train"], places["val"], files, Rule(seen, resumes, validates), apart
    )
    splits = {phase: [division.split(place, phase) for place in places[phase]] for phase in places}
    known = {split.location: split for each in splits.values() for split in each}
    data = RunData(splits, _as_given(given, files, source, notes, known), notes, source.folders)
    for split in splits["val"]:
        labelled = {item.image_id for item in split.whole_file.instances}
        if split.location.part and len(labelled) < 2:
            raise too_few_images(split.whole_file)
    if not any(labels.images for labels in data.training_labels):
        raise InputError(f"No image is left to train on.\n{describe(division.problems)}")
    notes.warn(*map(str, division.problems))
    describe_data(source, splits, notes)

    images = [image for labels in data.training_labels for image in labels.images]
    return replace(
        data,
        seen=None if seen is None else division.seen_after_training(seen),
        listing=_listing(division, splits) if seen is not None else None,
        identity=Identity.of(data.training_labels),
        value_range=None if leniency.extra_bands else find_range(images),
    )


def _as_given(
    given: dict[Phase, Location],
    files: Files,
    source: Source,
    notes: Notes,
    known: dict[Location, Split],
) -> dict[Phase, Split]:
    """Return the splits that the flags name, which --cfg-options may have replaced with others."""
    splits = {
        phase: known.get(place)
        or Division([place], [], files, Rule(holds_out=False)).split(place, "train")
        for phase, place in given.items()
    }
    if splits:
        account_for_files(source, splits.values(), notes)
        if not (labels := splits["train"].whole_file).instances:
            raise InputError(
                f"{labels.path} has no annotations to train on. Export it with labels."
            )
    return splits


def _listing(division: Division, splits: dict[Phase, list[Split]]) -> dict[str, list[str]] | None:
    """Return the contents of `split.json`, unless the label files say it all."""
    listing = {f"left_out_of_{side}": division.left_out(side) for side in ("train", "val")}
    if not (any(listing.values()) or any(split.location.part for split in splits["train"])):
        return None
    for phase, each in splits.items():
        listing[phase] = [image.file_name for split in each for image in split.annotations.images]
    return listing


def _seen_by(
    start: Checkpoint | None, given: dict[Phase, Location], leniency: Leniency, notes: Notes
) -> Seen:
    """Return the images that the weights to start from know. For formats 1 and 2, those are worked
    out from their run's data, if that is still as it was."""
    record = start.record if start else RunRecord()
    if start is None or not record.is_of_earlier_format:
        return record.seen or Seen()
    pairs = list(
        zip(locations_of(start.config, "train"), locations_of(start.config, "val"), strict=False)
    )
    if given:
        pairs += [(given["train"], given["val"]), *given["train"].sets]
    for pair in pairs:
        with suppress(InputError):
            training, validation = (as_divided(place, record) for place in pair)
            files = read_files([training, validation], leniency)
            division = Division([training], [validation], files, Rule(seen=None))
            if was_trained_on(division.split(training, "train"), record):
                return division.seen_after_training(Seen())
    notes.warn(
        f"{start.source} is of a format that lists no images, and its data has changed or is not "
        "here. If any of the validation images were among its training images, the scores are "
        "too high."
    )
    return Seen()


def read_test_data(
    cfg: Config, request: Request, source: Source, checkpoint: Checkpoint, stated: Any
) -> RunData:
    """Read the labels to score on: those of the flags, or else the config's. `stated` is the config
    that says where `--split train` and `--split test` lie."""
    notes, given, record = Notes(), dict[Phase, Split](), checkpoint.record
    leniency = Leniency(source.skip_missing, takes_raw_files(_draft(cfg, request, {})))

    def chosen(place: Location) -> Split:
        return choose_images(place, read_files([place], leniency), request.split, record, notes)

    if source:
        given["test"] = select_split(source, request.split, record, leniency, notes)
    elif request.split in ("train", "test"):
        given["test"] = chosen(_stated_split(stated, request.split))
    known = {split.location: split for split in given.values()}
    draft = _draft(cfg, request, {phase: split.location for phase, split in given.items()})
    splits = [known.get(place) or chosen(place) for place in _places_in(draft, ["test"])["test"]]
    describe_data(source, {"test": splits}, notes)
    return RunData({"test": splits}, given, notes)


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


def _places_in(draft: Config, phases: Iterable[Phase]) -> dict[Phase, list[Location]]:
    """Return what the draft names: the flags' data, unless `--cfg-options` names other files."""
    locations = {phase: locations_of(draft, phase) for phase in phases}
    for phase, places in locations.items():
        for file, image_folder, *_ in places:
            if not (on_disk(file)[0].exists() and image_folder.is_dir()):
                raise InputError(
                    f"No {phase} data: the config expects the annotations {file} and the images in "
                    f"{image_folder}/. Put them there, give another folder with --data DIR, or try "
                    "`swin-det demo` (`make demo`), which needs no data."
                )
    return locations


def _test_labels(source: Source) -> Iterator[Annotations]:
    """Yield what can be read of the sets' test splits. Their faults are for `test` to name."""
    for place in source.test_splits():
        with suppress(InputError):
            labels = inspect_annotations(*place[:2], Leniency(skip_missing=True, extra_bands=True))
            yield labels.only({image.id for image in labels.images if image.path})
