"""Find the labels and the images in a data folder, however a tool laid it out."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path

from swin_det.data.labels.account import Account, account_for
from swin_det.data.labels.annotations import Annotations, inspect_annotations
from swin_det.data.labels.formats import (
    Found,
    coco,
    find_labels,
    format_of,
    instance_masks,
    nothing_found,
    role_of_file,
)
from swin_det.data.labels.formats.folders import on_disk
from swin_det.data.labels.formats.yolo_layout import SETTINGS_SUFFIXES
from swin_det.data.labels.problems import Problems
from swin_det.data.labels.splits import Location
from swin_det.errors import InputError, some_of

DataFlag = str | Path | Sequence[str | Path] | None  # `--data`, which may be repeated


@dataclass(frozen=True)
class DataSource:
    """The flags that say where one data set is."""

    data: str | Path | None = None
    train_file: str | Path | None = None
    val_file: str | Path | None = None
    images: str | Path | None = None
    val_images: str | Path | None = None
    skip_missing: bool = False

    def __bool__(self) -> bool:
        if (self.images or self.val_images) and not (self.data or self.train_file or self.val_file):
            raise InputError("--images needs --data, --train-file or --val-file.")
        return any(flag is not None for flag in (self.data, self.train_file, self.val_file))

    @property
    def folders(self) -> tuple[str, ...]:
        """The value of `--data`, as it holds from any current folder."""
        return () if self.data is None else (str(Path(self.data).expanduser().absolute()),)

    def for_training(self) -> tuple[Location, Location]:
        files = self.annotation_files()
        validation = self._named("val", self.val_file, files, optional=True)
        others = [file for file in files if file != validation] or files
        training = self._named("train", self.train_file, others, optional=False)
        assert training is not None
        location = self.location(training)
        if validation is None or (validation == training and self.val_file is None):
            location = location._replace(covers_classes=True)
            return location._replace(part="train"), location._replace(part="val")
        return location, self.location(validation, self.val_images)

    def for_testing(self, split: str | None = None) -> tuple[Location, bool]:
        """Return the labels to score on, and whether the file is one that training divides.
        With no `split`, those are the validation labels, or else the test labels."""
        if split in ("train", "test") and self.val_file is not None:
            raise InputError(f"--val-file names the labels to score, so leave out --split {split}.")
        if split == "train":
            return self.for_training()[0], False
        if split == "test":
            return self.location(self._test_file()), False
        files = self.annotation_files()
        file = self._named("val", self.val_file, files, optional=True)
        if file is None and self.train_file is None and split is None:
            file = self._named("test", None, files, optional=True)
        if file is not None:
            return self.location(file, self.val_images), self.val_file is None and len(files) == 1
        return self.for_training()[0]._replace(part=None), True

    def test_splits(self) -> list[Location]:
        """Return the test splits that training does not use."""
        return [
            self.location(file) for file in self._unused_splits() if role_of_file(file) == "test"
        ]

    def _test_file(self) -> Path:
        files = [file for file in self.annotation_files() if role_of_file(file) == "test"]
        files = files or coco.test_dev_files(on_disk(Path(self.data or "").expanduser())[0])
        if len(files) > 1:
            raise InputError(
                f"Several files could be the test split: {some_of(files, 10)}. Choose with "
                "--val-file FILE, in place of --split."
            )
        if not files:
            raise InputError(
                f"{self.data} has no labels for a test split. Name them with --val-file FILE, in "
                "place of --split. For images without labels, use `swin-det predict`."
            )
        return files[0]

    @property
    def may_mistake_class_maps(self) -> bool:
        """Whether any masks are read as instances without the user's having said so."""
        flags = [Path(flag) for flag in (self.data, self.train_file, self.val_file) if flag]
        return bool(flags) and all(on_disk(flag)[1] != instance_masks.NAME for flag in flags)

    def annotation_files(self) -> list[Path]:
        return self.found.labels

    @cached_property
    def found(self) -> Found:
        if self.data is None:
            return Found([], [])
        data = Path(self.data).expanduser().absolute()
        if not on_disk(data)[0].exists():
            raise InputError(f"The data folder {data} does not exist. Check --data.")
        found = find_labels(data, bool(self.images))
        if not found.labels:
            found = found._replace(labels=coco.test_dev_files(on_disk(data)[0]))
        if not (found.labels or self.train_file or self.val_file):
            raise nothing_found(on_disk(data)[0])
        return found

    def location(self, file: Path, images: str | Path | None = None) -> Location:
        if given := images or self.images:
            folder = Path(given).expanduser().absolute()
            if not folder.is_dir():
                raise InputError(f"The image folder {folder} does not exist. Check --images.")
            return Location(file, folder)
        return Location(file, format_of(file).image_folder(file))

    def accounts(self, read: Sequence[Annotations]) -> list[Account]:
        """Account for the set's files. Its splits that are not among `read` are opened for that,
        unless they are COCO files, which can be huge and name all their images themselves."""
        splits, problems = list(read), Problems(Path(self.data or read[0].path))
        for file in self.annotation_files():
            if format_of(file) is not coco and all(file != labels.path for labels in read):
                with suppress(InputError):  # its files are then named as unused
                    splits.append(inspect_annotations(*self.location(file)[:2]))
        root = on_disk(Path(self.data or read[0].path).expanduser().absolute())[0]
        is_whole_set = root.is_dir() or root.suffix.lower() in SETTINGS_SUFFIXES
        is_split_named = on_disk(Path(self.data or ""))[1] in ("train", "val", "test")
        is_selection = bool(self.train_file or self.val_file or is_split_named or not is_whole_set)
        account = account_for(root, splits, is_selection)
        for file in self._unused_splits():
            if role_of_file(file) == "test":
                problems.note(f"Training does not use {file}. `test --split test` scores it.")
            elif is_selection:
                problems.note(f"Training does not use {file}.")
            else:
                remedy = "Name them with --train-file or --val-file, or add them with --data."
                names = [i.file_name for each in splits if each.path == file for i in each.images]
                item = f"{file} (of {some_of(names, 3)})" if names else str(file)
                problems.warn("labels that training does not use", item, remedy)
        notes, found = account.notes + problems.notes, account.problems + problems.found()
        return [Account(account.line, notes, found)]

    def _unused_splits(self) -> list[Path]:
        try:
            chosen = [place.file for place in self.for_training()]
        except InputError:  # training will ask which to take
            return []
        return [file for file in self.annotation_files() if file not in chosen]

    def keep_out(self, work_dir: Path) -> None:
        """Refuse a default work folder, under the current one, that lies within the data."""
        for folder in filter(None, (self.data, self.images, self.val_images)):
            if work_dir.resolve().is_relative_to(on_disk(Path(folder).expanduser())[0].resolve()):
                raise InputError(
                    f"The work folder {work_dir.absolute()} would be inside the data folder, which "
                    "swin-det does not write to. Run from another folder, or give --work-dir DIR."
                )

    def _named(
        self, role: str, given: str | Path | None, files: list[Path], optional: bool
    ) -> Path | None:
        if given is not None:
            folder = on_disk(Path(self.data or "").expanduser())[0]
            places = [Path(given).expanduser().absolute(), (folder / given).absolute()]
            place = next((place for place in places if on_disk(place)[0].exists()), None)
            if place is None:
                raise InputError(f"There is no file {given}. Check --{role}-file.")
            files, optional = find_labels(place, bool(self.images)).labels, False
            if not files:
                raise nothing_found(on_disk(place)[0])
        fitting = [file for file in files if role_of_file(file) == role]
        if not fitting and optional:
            return None
        fitting = fitting or [file for file in files if role_of_file(file) is None] or files
        with_images = [
            file for file in fitting if format_of(file) is coco and coco.own_folder(file)
        ]
        if len(fitting) == 1:
            return fitting[0]
        if len(with_images) == 1 and role_of_file(with_images[0]) == role:
            return with_images[0]
        if not fitting:
            raise InputError("There is no training data. Give --data or --train-file.")
        raise InputError(
            f"Several files could be the {role} split: {some_of(fitting, 10)}. Choose with "
            "--train-file FILE and --val-file FILE."
        )


@dataclass(frozen=True)
class JoinedSources:
    """Several data sets, each with the splits that it would have alone."""

    sources: tuple[DataSource, ...]
    skip_missing: bool

    @property
    def folders(self) -> tuple[str, ...]:
        return tuple(folder for source in self.sources for folder in source.folders)

    def for_training(self) -> tuple[Location, Location]:
        sets = tuple(source.for_training() for source in self.sources)
        first = Location(*sets[0][0][:2], sets=sets)
        return first._replace(part="train"), first._replace(part="val")

    def for_testing(self, split: str | None = None) -> tuple[Location, bool]:
        training, validation = self.for_training()
        if split != "test":
            return training if split == "train" else validation, False
        tests = [source.for_testing(split)[0] for source in self.sources]
        return validation._replace(sets=tuple(zip(tests, tests, strict=True))), False

    def test_splits(self) -> list[Location]:
        return [place for source in self.sources for place in source.test_splits()]

    @property
    def may_mistake_class_maps(self) -> bool:
        of_masks = (s for s in self.sources if instance_masks in map(format_of, s.found.labels))
        return any(source.may_mistake_class_maps for source in of_masks)

    @property
    def found(self) -> Found:
        labels = [file for source in self.sources for file in source.found.labels]
        return Found(labels, [note for source in self.sources for note in source.found.notes])

    def accounts(self, read: Sequence[Annotations]) -> list[Account]:
        return [
            account
            for source in self.sources
            for account in source.accounts([f for f in read if f.path in source.found.labels])
        ]

    def keep_out(self, work_dir: Path) -> None:
        for source in self.sources:
            source.keep_out(work_dir)


Source = DataSource | JoinedSources


def source_of(data: DataFlag, others: DataSource) -> Source:
    """Return the source that `--data` names, with the other data flags from `others`."""
    if data is None or isinstance(data, str | PathLike):
        return replace(others, data=data)
    folders = list({Path(each).expanduser().resolve(): each for each in data}.values())
    if len(folders) <= 1:
        return replace(others, data=folders[0] if folders else None)
    if others.train_file or others.val_file or others.images or others.val_images:
        raise InputError(
            "With several --data, each set has its own splits and images, so --train-file, "
            "--val-file, --images and --val-images cannot be given."
        )
    return JoinedSources(tuple(replace(others, data=each) for each in folders), others.skip_missing)
