"""Find the annotation files and the photos in a data folder, however a tool laid it out."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from swin_det.data.holdout import Part
from swin_det.data.photo_paths import role_of, walk_files
from swin_det.errors import InputError, some_of

_DEEPEST = 2  # folders below the one given; unzipping often adds one
_USUAL_NAMES = ("instances", "_annotations", "result.json")
_OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info", "labels_")


class Split(NamedTuple):
    annotations: Path
    photos: Path
    part: Part | None = None  # set where one file serves for training and validation


@dataclass(frozen=True)
class DataSource:
    """The flags that say where the data is."""

    data: str | Path | None = None
    train_file: str | Path | None = None
    val_file: str | Path | None = None
    images: str | Path | None = None
    val_images: str | Path | None = None

    def __bool__(self) -> bool:
        if (self.images or self.val_images) and not (self.data or self.train_file or self.val_file):
            raise InputError("--images needs --data, --train-file or --val-file.")
        return any(flag is not None for flag in (self.data, self.train_file, self.val_file))

    def for_training(self) -> tuple[Split, Split]:
        files = self.annotation_files()
        validation = self._named("val", self.val_file, files, may_lack=True)
        others = [file for file in files if file != validation] or files
        training = self._named("train", self.train_file, others, may_lack=False)
        assert training is not None
        split = self.split(training)
        if validation is None or (validation == training and self.val_file is None):
            return split._replace(part="train"), split._replace(part="val")
        return split, self.split(validation, self.val_images)

    def for_testing(self) -> tuple[Split, bool]:
        """Also whether the file is one that training would have held photos out of."""
        files = self.annotation_files()
        file = self._named("val", self.val_file, files, may_lack=True)
        if file is None and self.train_file is None:
            file = self._named("test", None, files, may_lack=True)
        if file is not None:
            return self.split(file, self.val_images), self.val_file is None and len(files) == 1
        return self.for_training()[0]._replace(part=None), True

    def annotation_files(self) -> list[Path]:
        if self.data is None:
            return []
        folder = Path(self.data).expanduser().absolute()
        if folder.is_file():
            return [folder]
        if not folder.is_dir():
            raise InputError(f"The data folder {folder} does not exist. Check --data.")
        files = [
            Path(inner, name)
            for inner, names in walk_files(folder, _DEEPEST)
            for name in names
            if name.lower().endswith(".json") and _holds_instances(Path(inner, name))
        ]
        if not (files or self.train_file or self.val_file):
            raise InputError(
                f"{folder} has no COCO annotation file, such as annotations/instances_train.json, "
                "train/_annotations.coco.json or result.json. Export the labels as COCO JSON, or "
                "name the file with --train-file."
            )
        return files

    def split(self, file: Path, photos: str | Path | None = None) -> Split:
        if given := photos or self.images:
            folder = Path(given).expanduser().absolute()
            if not folder.is_dir():
                raise InputError(f"The photo folder {folder} does not exist. Check --images.")
            return Split(file, folder)
        base = _base_of(file)
        return Split(
            file, _own_folder(file) or next(f for f in (base / "images", base) if f.is_dir())
        )

    def _named(
        self, role: str, given: str | Path | None, files: list[Path], may_lack: bool
    ) -> Path | None:
        if given is not None:
            places = [Path(given).expanduser(), Path(self.data or "").expanduser() / given]
            if found := next((place.absolute() for place in places if place.is_file()), None):
                return found
            raise InputError(f"There is no file {given}. Check --{role}-file.")
        fitting = [file for file in files if _role_of_file(file) == role]
        if not fitting and may_lack:
            return None
        fitting = fitting or [file for file in files if _role_of_file(file) is None] or files
        with_photos = [file for file in fitting if _own_folder(file)]
        if len(fitting) == 1:
            return fitting[0]
        if len(with_photos) == 1 and _role_of_file(with_photos[0]) == role:
            return with_photos[0]
        if not fitting:
            raise InputError("There is no training data. Give --data or --train-file.")
        raise InputError(
            f"Several files could be the {role} split: {some_of(fitting, 10)}. Choose with "
            "--train-file FILE and --val-file FILE."
        )


def _holds_instances(file: Path) -> bool:
    name = file.name.lower()
    if name.startswith(_USUAL_NAMES):
        return True
    if name.startswith(_OTHER_TASKS) and file.parent.name == "annotations":
        return False
    try:
        text = file.read_bytes().replace(b"\0", b"")  # UTF-16 too
    except OSError:
        return True  # the reader will say what is wrong with it
    return b'"images"' in text and b'"annotations"' in text


def _role_of_file(file: Path) -> str | None:
    # A folder counts only by its whole name: "my_test_project" is no test split.
    folder = _base_of(file).name
    return role_of(file.stem) or (
        role_of(folder) if folder.rstrip("0123456789").isalpha() else None
    )


def _base_of(file: Path) -> Path:
    return file.parents[1] if file.parent.name.lower() == "annotations" else file.parent


def _own_folder(file: Path) -> Path | None:
    """`train2017/` or `images/train2017/` for `instances_train2017.json`, else the only folder
    of the same role."""
    base, name = _base_of(file), file.stem.removeprefix("instances_")
    folders = [
        f for parent in (base, base / "images") for f in sorted(parent.glob("*/")) if f.is_dir()
    ]
    if named := [folder for folder in folders if folder.name == name != "annotations"]:
        return named[0]
    role = role_of(name) if not name[-1:].isdigit() else None
    alike = [folder for folder in folders if role and role_of(folder.name) == role]
    return alike[0] if len(alike) == 1 else None
