"""Account for a data folder: each image and label file is in a split, or is named as unused.

The readers guess a layout. This holds them to the folder's contents, so that a wrong guess is seen.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from swin_det.data.labels.annotations import Annotations
from swin_det.data.labels.formats import coco, format_of, labelme, role_of_file, voc, yolo
from swin_det.data.labels.formats.folders import (
    IMAGE_FOLDERS,
    on_disk,
    role_of_folder,
    starts_with,
    stem_of,
)
from swin_det.data.labels.identity import digest_of
from swin_det.data.labels.problems import Problem, Problems
from swin_det.data.media.files import IMAGE_SUFFIXES
from swin_det.data.media.images import ImageRecord
from swin_det.data.media.paths import walk_files
from swin_det.errors import printable, some_of

# Masks look like any image, and COCO's files are accounted for as splits.
_LABEL_FILES = {each.NAME: (each.SUFFIX, each.SIGN) for each in (yolo, voc, labelme)}
_NAMED_SINGLY = 5  # more files than this are named by their folders


class File(NamedTuple):
    folder: str
    name: str


class Account(NamedTuple):
    line: str
    notes: list[str]
    problems: list[Problem]


def account_for(root: Path, splits: Sequence[Annotations], is_selection: bool) -> Account:
    """Compare the splits with the files in their folders, and below `root` if it is a folder.

    With `is_selection`, the user has named the splits, so labelled images may well be left over.
    """
    problems, real = Problems(root), cache(os.path.realpath)
    images = [image for labels in splits for image in labels.images if image.path]
    opened = [str(on_disk(labels.path)[0]) for labels in splits]
    opened += [file for labels in splits for file in labels.opened_files]
    used = set(_files([*opened, *(image.path for image in images)], real))
    folders = [root] if root.is_dir() else []
    folders += [folder for labels in splits for folder in _folders_of(labels)]
    unused = [file for file in _listing(folders, real) if file not in used]

    kind = format_of(splits[0].path).NAME
    spare_images = [file for file in unused if file.name.lower().endswith(IMAGE_SUFFIXES)]
    spare_labels = list(_label_files(unused, kind))
    background = []
    if kind == yolo.NAME:
        background = list(_files((image.path for image in images if not image.label_file), real))
    names = _Names(real(root if root.is_dir() else root.parent))
    # VOC's lists leave many images out. With no validation list, one may have been lost.
    has_lists = sum(map(_is_list, used)) > 1
    left_out = _report_labels(spare_labels, spare_images, background, images, names, problems)
    if left_out and (is_selection or has_lists):
        problems.note(f"{len(left_out)} labelled images are in no split: {names.of(left_out)}.")
    else:
        for file in left_out:
            remedy = "They are left out. Put them in a split's folder or list."
            problems.warn("label files, with images, that are in no split", names.one(file), remedy)
    stems = {stem_of(file.name) for file in left_out}
    unlabelled = [file for file in spare_images if stem_of(file.name) not in stems]
    _report_images(unlabelled, background, used, is_selection, names, problems)
    if lists := [file for file in unused if _is_list(file)]:
        problems.note(f"These lists of images are not read: {names.of(lists)}.")
    for labels in splits:
        _report_copies(labels.images, problems)

    label_files = len({image.label_file for image in images if image.label_file})
    counts = ", ".join(
        f"{len(each.images)} {role_of_file(each.path) or 'other'}" for each in splits
    )
    read = _counted(sum(len(labels.images) for labels in splits), "image")
    read += f" ({counts})" if len(splits) > 1 else ""
    read += f" and {_counted(len(splits) if kind == coco.NAME else label_files, 'label file')}"
    left = f"{_counted(len(spare_images), 'image')} and {_counted(len(spare_labels), 'label file')}"
    line = (
        f"Files in {root}: read {read}; unused: {left if spare_images or spare_labels else 'none'}."
    )
    return Account(printable(line), problems.notes, problems.found())


def _counted(count: int, thing: str) -> str:
    return f"{count} {thing}" if count == 1 else f"{count} {thing}s"


def _is_list(file: File) -> bool:
    stem, _, suffix = file.name.rpartition(".")
    return suffix.lower() == "txt" and role_of_folder(stem) is not None


def _files(paths: Iterable[str], real: Callable[[str], str]) -> Iterator[File]:
    for path in paths:
        folder, separator, name = path.rpartition(os.sep)
        yield File(real(folder + separator), name)


def _folders_of(labels: Annotations) -> Iterator[Path]:
    """Yield the folders in which a split's files lie, or would if they had been misplaced."""
    if (images := labels.image_folder) is None:
        return
    yield images
    if format_of(labels.path) is yolo:  # its labels may be anywhere beside `images`
        near = (images, images.parent)
        yield from (each.parent for each in near if each.name.lower() in IMAGE_FOLDERS)
    yield from map(Path, {image.label_file.rpartition(os.sep)[0] for image in labels.images} - {""})


def _listing(folders: Iterable[Path], real: Callable[[str], str]) -> Iterator[File]:
    """Yield each file below these folders, once."""
    seen = set()
    for top in sorted(set(folders), key=lambda folder: len(folder.parts)):
        for folder, names in walk_files(top) if real(str(top)) not in seen else ():
            if (folder := real(folder)) not in seen:
                seen.add(folder)
                yield from (File(folder, name) for name in names)


def _label_files(files: Iterable[File], kind: str) -> Iterator[File]:
    if kind in _LABEL_FILES:
        suffix, sign = _LABEL_FILES[kind]
        for file in files:
            if file.name.lower().endswith(suffix) and starts_with(Path(*file), sign):
                yield file


class _Names:
    """Names files for messages, from the data folder."""

    def __init__(self, root: str) -> None:
        self._root = root

    def one(self, file: File) -> str:
        path = Path(*file)
        return str(path.relative_to(self._root) if path.is_relative_to(self._root) else path)

    def of(self, files: Sequence[File]) -> str:
        if len(files) <= _NAMED_SINGLY:
            return some_of(map(self.one, files))
        counts, first = Counter(file.folder for file in files), {f.folder: f for f in files[::-1]}
        return some_of(
            self.one(first[folder]) + (f" and {count - 1} beside it" if count > 1 else "")
            for folder, count in counts.items()
        )


def _report_labels(
    spare_labels: list[File],
    spare_images: list[File],
    background: list[File],
    images: list[ImageRecord],
    names: _Names,
    problems: Problems,
) -> list[File]:
    """Report the unused label files, and return those that have an unused image of their own."""
    if not spare_labels:
        return []
    of_background = {stem_of(file.name) for file in background}
    of_spare, of_labels = (
        Counter(stem_of(f.name) for f in each) for each in (spare_images, spare_labels)
    )
    of_labelled = {stem_of(Path(image.path).name) for image in images if image.label_file}
    advice = (
        f"These images have no label file, and would be background: {names.of(background)}. Give "
        "each label file its image's name and put it with the others, as in labels/train for "
        "images/train, or take it out of the data folder."
    )
    left_out = []
    for file in spare_labels:
        stem = stem_of(file.name)
        # Splits may share names, so a background image may be only a namesake.
        if of_spare[stem] >= (of_labels[stem] if stem in of_background else 1):
            left_out.append(file)
        elif stem in of_background or (background and stem not in of_labelled):
            problems.error("unused label files beside unlabelled images", names.one(file), advice)
        else:
            remedy = "No image is paired with them, so they are left out."
            problems.warn("unused label files", names.one(file), remedy)
    return left_out


def _report_images(
    unlabelled: list[File],
    background: list[File],
    used: set[File],
    is_selection: bool,
    names: _Names,
    problems: Problems,
) -> None:
    if background:
        problems.note(
            f"{len(background)} images have no label file, and are background: "
            f"{names.of(background)}."
        )
    if unlabelled:
        problems.note(
            f"{len(unlabelled)} images have no labels that are read, and are left out: "
            f"{names.of(unlabelled)}."
        )
    if not is_selection:
        for folder in sorted({f.folder for f in unlabelled} - {f.folder for f in used}):
            if role_of_folder(Path(folder).name) in ("train", "val"):
                remedy = "Their images are left out. Check that their labels are there."
                item = names.one(File(folder, ""))
                problems.warn("folders of a split that has no labels", item, remedy)


def _report_copies(images: list[ImageRecord], problems: Problems) -> None:
    """Only images of one name are compared, as when a folder is copied, so few files are read."""
    names = [image.path.rpartition(os.sep)[2] for image in images]
    counts = Counter(filter(None, names))
    first: dict[tuple[str, str], ImageRecord] = {}
    for name, image in zip(names, images, strict=True):
        if counts[name] > 1:
            original = first.setdefault((name, digest_of(image)), image)
            if original.path != image.path:
                item = f"{image.file_name!r} and {original.file_name!r}"
                remedy = "Both are read, so their objects count twice; remove one."
                problems.warn("images that are copies of each other", item, remedy)
