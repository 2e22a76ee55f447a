"""Choose the labelled images to score on. Every command that scores does so here."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from swin_det.choices import RunRecord
from swin_det.data.labels.annotations import Annotations
from swin_det.data.labels.division import Division, Rule
from swin_det.data.labels.earlier_holdout import Part, fingerprint
from swin_det.data.labels.formats import coco, format_of, role_of_file
from swin_det.data.labels.formats.instance_masks import LIKE_CLASS_MAPS
from swin_det.data.labels.identity import Identity
from swin_det.data.labels.image_records import Leniency
from swin_det.data.labels.problems import refuse_errors
from swin_det.data.labels.seen import Seen
from swin_det.data.labels.source import Source
from swin_det.data.labels.splits import (
    Files,
    Location,
    Phase,
    Split,
    files_of,
    read_files,
    warnings_of,
)
from swin_det.data.media.bit_depth import ValueRange, fits
from swin_det.data.media.images import find_range
from swin_det.errors import InputError
from swin_det.log import Notes

_TITLES = dict(train="Training", val="Validation", test="Test data")


def select_split(
    source: Source, name: str | None, record: RunRecord | None, leniency: Leniency, notes: Notes
) -> Split:
    """Return the images to score of those that the data flags and `--split` name.

    `record` is that of the weights. It is None for a results file whose model is not known, which
    is scored on what a new run would validate on.
    """
    place, is_only_split = source.for_testing(name)
    files = read_labels(place, leniency, needs_images=record is not None)
    split = choose_images(place, files, name, record, notes, is_only_split)
    if place.sets or format_of(place.file) is not coco:  # else it names all that it has
        account_for_files(source, [split], notes)
    return split


def read_labels(place: Location, leniency: Leniency, needs_images: bool) -> Files:
    """Read a place's files. Without `needs_images`, a COCO file may lack them."""
    try:
        return read_files([place], leniency)
    except InputError:
        if needs_images or place.sets:
            raise
        return read_files([place], leniency, needs_images=False)


def choose_images(
    place: Location,
    files: Files,
    name: str | None,
    record: RunRecord | None,
    notes: Notes,
    is_only_split: bool = False,
) -> Split:
    """Return a place's images that the weights have not seen, or for `--split train` the training
    images. A set's only file is divided if training divided it, and else scored whole."""
    if record and record.is_of_earlier_format:
        return _as_in_earlier_formats(place, files, name, record, notes, is_only_split)
    rule = Rule(seen := (record and record.seen) or Seen())
    if name == "train":
        return Division([place], [], files, rule).split(place, "train")
    if record and record.seen is None:
        notes.info("The weights do not record their training images, so none can be left out.")
    division = Division([], [place], files, rule)
    split = division.split(place, "val")
    is_named = role_of_file(place.file) in ("val", "test")
    if is_only_split and (division.knows_both_sides or (record is None and not is_named)):
        parts = Division([], [held := place._replace(part="val", covers_classes=True)], files, rule)
        if (held_out := parts.split(held, "val")).annotations.images:
            division, split = parts, held_out
            notes.info(_describe_hold_out(split))
    if is_only_split and not (split.location.part or seen.contents):
        notes.warn(f"All images of {place.file} are scored, even any that were trained on.")
    notes.warn(*map(str, division.problems))
    if not split.annotations.images:
        raise InputError(
            f"No image of {place.file} is left to score: the weights were trained on them, or "
            "their labels are unedited predictions. Give other data, or --split train to score "
            "training images."
        )
    return split


def _describe_hold_out(split: Split) -> str:
    counts = f"{len(split.annotations.images)} of its {len(split.whole_file.images)} images"
    return f"{split.location.file} is divided, so the {counts} that training holds out are scored."


def as_divided(place: Location, record: RunRecord | None) -> Location:
    """Return the place as a run of format 1 or 2 divided it."""
    if record and record.hold_out and place.part and not place.sets:
        return place._replace(covers_classes=record.hold_out.covers_classes)
    return place


def was_trained_on(training: Split, record: RunRecord) -> bool:
    """Return whether these are the training images of a run of format 1 or 2."""
    if record.trained_on:
        return record.trained_on.has_same_images(Identity.of([training.annotations]))
    return bool(record.hold_out and record.hold_out.fingerprint == fingerprint(training.whole_file))


def _as_in_earlier_formats(
    place: Location,
    files: Files,
    name: str | None,
    record: RunRecord,
    notes: Notes,
    is_only_split: bool,
) -> Split:
    def part_of(place: Location, side: Part) -> Split:
        place = as_divided(place, record)
        roles = ([place], []) if side == "train" else ([], [place])
        return Division(*roles, files, Rule(seen=None)).split(place, side)

    if name == "train":
        return part_of(place, "train")
    if record.hold_out and not place.sets:
        is_same_file = record.hold_out.fingerprint == fingerprint(files[place[:2]])
        # Another set may have the same names, such as 0001.jpg and so on.
        if is_same_file and was_trained_on(part_of(place._replace(part="train"), "train"), record):
            notes.info(_describe_hold_out(split := part_of(place._replace(part="val"), "val")))
            return split
        if place.part and not is_same_file:
            raise InputError(
                f"{place.file} has changed since training, and this checkpoint's format does not "
                "list the images that were held out. Give unseen images with --data DIR."
            )
    if is_only_split:
        notes.warn(f"All images of {place.file} are scored, even any that were trained on.")
    split = part_of(place, "val")
    if record.trained_on and was_trained_on(split, record):
        notes.warn(f"The checkpoint was trained on the images of {place.file}.")
    return split


def require_fitting_range(scored: Sequence[Annotations], value_range: ValueRange | None) -> None:
    """Refuse to score images that the model's range of values would clip, or leave nearly black."""
    found = value_range and find_range([image for labels in scored for image in labels.images])
    if value_range and found and not fits(found, value_range):
        raise InputError(
            "The images to score have values from {:g} to {:g}, and the model's range is {:g} to "
            "{:g}. ".format(*found, *value_range)
            + "Say which values become black and white, with --cfg-options "
            "'value_range=(LOW,HIGH)', or convert the images to 8 bits."
        )


def account_for_files(source: Source, splits: Iterable[Split], notes: Notes) -> None:
    """Say which of the source's files are unused, and refuse data whose labels would be lost."""
    accounts = source.accounts(files_of(splits))
    refuse_errors([problem for account in accounts for problem in account.problems])
    for account in accounts:
        notes.info(account.line, *account.notes)
        notes.warn(*(f"{problem.file}: {problem}" for problem in account.problems))


def describe_data(source: Source, splits: Mapping[Phase, Sequence[Split]], notes: Notes) -> None:
    """Say what is doubtful in the labels, and what each split holds."""
    warnings = warnings_of(splits)
    if (
        doubts := [each for each in warnings if each.kind == LIKE_CLASS_MAPS]
    ) and source.may_mistake_class_maps:
        refuse_errors([replace(each, severity="error") for each in doubts])
    notes.warn(*source.found.notes)
    notes.warn(*(f"{problem.file}: {problem}" for problem in warnings))
    for labels in files_of(split for each in splits.values() for split in each):
        notes.info(*(f"{labels.path}: {note}" for note in labels.notes))
    for phase, each in splits.items():
        notes.info(*(f"{_TITLES[phase]}: {split}." for split in each))
