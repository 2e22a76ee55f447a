"""Choose the labelled images to score on. Every command that scores does so here."""

from collections.abc import Iterable, Mapping, Sequence

from swin_det.choices import RunRecord
from swin_det.data.labels.annotations import Annotations
from swin_det.data.labels.formats import coco, format_of, role_of_file
from swin_det.data.labels.holdout import can_divide, fingerprint
from swin_det.data.labels.identity import Identity
from swin_det.data.labels.image_records import Leniency
from swin_det.data.labels.problems import refuse_errors
from swin_det.data.labels.source import Source
from swin_det.data.labels.splits import Location, Phase, Split, files_of, read_splits, warnings_of
from swin_det.log import Notes

_TITLES = dict(train="Training", val="Validation", test="Test data")


def select_split(
    source: Source, name: str | None, record: RunRecord | None, leniency: Leniency, notes: Notes
) -> Split:
    """Return the labels that the data flags and `--split` name. Of a file that training divided,
    those are the held-out ones, or the others for `--split train`.

    `record` is that of the weights. A results file has none, and needs no images.
    """
    location, is_only_split = source.for_testing(name)
    if location.part and not location.sets and record and record.hold_out:
        location = location._replace(covers_classes=record.hold_out.covers_classes)
    split = read_split(source, location, leniency, notes, needs_images=record is not None)
    if (
        name != "train"
        and not location.sets
        and (held_out := _held_out(split, record, is_only_split))
    ):
        counts = f"{len(held_out.annotations.images)} of its {len(split.whole_file.images)} images"
        notes.info(
            f"{location.file} is divided, so the {counts} that training holds out are scored."
        )
        return held_out
    if is_only_split:
        notes.warn(f"All images of {location.file} are scored, even any that were trained on.")
    return split


def read_split(
    source: Source, location: Location, leniency: Leniency, notes: Notes, needs_images: bool
) -> Split:
    """Read one of the source's splits, and say which of its files are unused."""
    names_all_it_has = format_of(location.file) is coco and not location.sets
    (split,) = read_splits([location], leniency, needs_images or not names_all_it_has)
    if not names_all_it_has:
        account_for_files(source, [split], notes)
    return split


def account_for_files(source: Source, splits: Iterable[Split], notes: Notes) -> None:
    """Say which of the source's files are unused, and refuse data whose labels would be lost."""
    accounts = source.accounts(files_of(splits))
    refuse_errors([problem for account in accounts for problem in account.problems])
    for account in accounts:
        notes.info(account.line, *account.notes)
        notes.warn(*(f"{problem.file}: {problem}" for problem in account.problems))


def describe_data(source: Source, splits: Mapping[Phase, Sequence[Split]], notes: Notes) -> None:
    """Say what is doubtful in the labels, and what each split holds."""
    notes.warn(*source.found.notes)
    notes.warn(*(f"{problem.file}: {problem}" for problem in warnings_of(splits)))
    for labels in files_of(split for each in splits.values() for split in each):
        notes.info(*(f"{labels.path}: {note}" for note in labels.notes))
    for phase, each in splits.items():
        notes.info(*(f"{_TITLES[phase]}: {split}." for split in each))


def describe_overlap(split: Split, record: RunRecord) -> str | None:
    if _was_trained_on(split.annotations, record):
        return f"The checkpoint was trained on the images of {split.location.file}."
    return None


def _held_out(split: Split, record: RunRecord | None, is_only_split: bool) -> Split | None:
    if record is None:  # a file that is named as a validation or test split stays whole
        is_named = role_of_file(split.location.file) in ("val", "test")
        is_divided = is_only_split and not is_named and can_divide(split.whole_file)
        return split.held_out(covers_classes=True) if is_divided else None
    if not record.hold_out or record.hold_out.fingerprint != fingerprint(split.whole_file):
        return None
    held_out = split.held_out(record.hold_out.covers_classes)
    if record.trained_on is None:
        return held_out
    # Another set may have the same names, such as 0001.jpg and so on.
    others = {image.id for image in split.annotations.images}
    others -= {image.id for image in held_out.annotations.images}
    return held_out if _was_trained_on(split.whole_file.only(others), record) else None


def _was_trained_on(labels: Annotations, record: RunRecord) -> bool:
    return bool(record.trained_on and record.trained_on.has_same_images(Identity.of([labels])))
