"""Find the labels and the images in a data folder, however a tool laid it out."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from swin_det.data.labels.formats import Found, coco, find_labels, format_of, nothing_found
from swin_det.data.labels.formats.folders import on_disk, role_of_folder
from swin_det.data.labels.splits import Location
from swin_det.data.media.paths import role_of
from swin_det.errors import InputError, some_of


@dataclass(frozen=True)
class DataSource:
    """The flags that say where the data is."""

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

    def for_testing(self) -> tuple[Location, bool]:
        """Return the labels to score on, and whether the file is one that training divides."""
        files = self.annotation_files()
        file = self._named("val", self.val_file, files, optional=True)
        if file is None and self.train_file is None:
            file = self._named("test", None, files, optional=True)
        if file is not None:
            return self.location(file, self.val_images), self.val_file is None and len(files) == 1
        return self.for_training()[0]._replace(part=None), True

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


def role_of_file(labels: Path) -> str | None:
    path, selector = on_disk(labels)
    if path.is_dir():
        return role_of_folder(path.name) or role_of_folder(path.parent.name)
    name = path.stem.replace("trainval", "train") if path.suffix == ".txt" else path.stem
    return role_of(selector or "") or role_of(name) or role_of_folder(coco.base_of(path).name)
