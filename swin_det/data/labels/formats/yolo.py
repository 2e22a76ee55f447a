"""YOLO: a text file for each image. The splits are folders, or lists of images."""

import os
import re
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path

from swin_det.data.labels.formats import folders, image_sets, marks
from swin_det.data.labels.formats import yolo_layout as layout
from swin_det.data.labels.formats.yolo_lines import Line, objects_in
from swin_det.data.labels.problems import Problems
from swin_det.data.media.files import IMAGE_SUFFIXES
from swin_det.data.media.paths import NameIndex, role_of
from swin_det.data.values import Id, Records
from swin_det.errors import InputError

NAME, TITLE = "yolo", "YOLO"
SUFFIX, SIGN = ".txt", rb"^\W*\d+(\.0*)?([ \t]+[-+.\de]+){4}"
_LAST_IMAGES = re.compile("^(.*/|)images/", re.IGNORECASE)

Pair = tuple[str, str | None]  # an image's name, and its label file if it has one


def find(root: Path, tree: folders.Tree) -> list[Path]:
    for files in layout.settings_files(tree):
        if splits := [split for file in files for split in splits_of(file)]:
            return splits
    named = [folder for folder in tree if _is_named_for_labels(folder, tree[folder])]
    found = dict.fromkeys(folders.folders_with(tree, SUFFIX, SIGN) + named)
    sources = folders.split_roots(root, found)
    if len(sources) == 1:
        sources = _lists_of_splits(tree) or sources
    return [folders.selected(source, NAME) for source in sources]


def _is_named_for_labels(folder: Path, files: list[str]) -> bool:
    """All its files may be empty."""
    owner = folder.parent if folders.role_of_folder(folder.name) else folder
    return owner.name.lower() == "labels" and any(name.endswith(SUFFIX) for name in files)


def _lists_of_splits(tree: folders.Tree) -> list[Path]:
    """Return Darknet's `train.txt` and `valid.txt`, which may come with no `obj.data`."""
    for folder in sorted(tree, key=lambda folder: len(folder.parts)):
        if any(name.lower().startswith("train") and name.endswith(SUFFIX) for name in tree[folder]):
            lists = [file for file in image_sets.lists_in(folder) if _is_a_list(file)]
            if len(lists) > 1:
                return lists
    return []


def _is_a_list(file: Path) -> bool:
    return folders.starts_with(file, rb"\w") and not folders.starts_with(file, SIGN)


def splits_of(settings: Path) -> list[Path]:
    """Return the splits of a settings file whose images are there, each once."""
    by_places = {tuple(_places(settings, split)): split for split in reversed(layout.SPLITS)}
    present = {split for places, split in by_places.items() if places}
    return [folders.selected(settings, split) for split in layout.SPLITS if split in present]


def _places(file: Path, split: str | None) -> list[Path]:
    """Return a split's image folders and lists."""
    if split == NAME:
        return [file]
    settings = layout.read_settings(file)
    stated = layout.stated_paths(settings, str(split))
    places = [layout.locate(entry, file.parent, settings.get("path")) for entry in stated]
    if any(places) and not all(places):
        raise InputError(f"{file} names {stated[places.index(None)]!r}, which is not there.")
    return [place for place in places if place]


def image_folder(labels: Path) -> Path:
    source, split = folders.on_disk(labels)
    if source.is_dir():
        return folders.image_folder_for(source)
    places = [_root_of(each, source) if each.is_file() else each for each in _places(source, split)]
    return Path(os.path.commonpath(places or [source.parent]))


def _root_of(image_list: Path, settings: Path) -> Path:
    """Return the folder in which to look for a list's images."""
    root = image_sets.root_of(image_list)
    is_bare = not any(folders.files_below(root, IMAGE_SUFFIXES, whole=True))
    return settings.parent if is_bare and settings.parent in root.parents else root


def read(labels: Path, images: Path | None, problems: Problems) -> Records:
    source, split = folders.on_disk(labels)
    names, root = layout.class_names(source, problems), images or image_folder(labels)
    places = [] if source.is_dir() else _places(source, split)
    if source.is_dir():
        pairs = list(_in_folders(root, source, ""))
    elif places:
        pairs = [pair for place in places for pair in _in_place(place, root, source)]
    else:
        raise InputError(f"{source} has no {split} images at the path that it gives.")
    if split in layout.SPLITS:
        _tell_of_absent_splits(source, str(split), problems)

    records, lines = [], []
    label_files: dict[Id, str] = {}
    for number, (image, file) in enumerate(dict.fromkeys(pairs), start=1):
        records.append(dict(id=number, file_name=image))
        if file is None:
            continue
        label_files[number], name = file, file.rpartition(os.sep)[2]
        try:
            lines += [Line.of(number, f"{name}:{n}", text) for n, text in folders.read_lines(file)]
        except InputError as error:
            problems.error("label files that cannot be read", str(error).rstrip("."), "")
    return Records(
        records,
        [dict(id=number, name=name) for number, name in names.items()],
        list(objects_in(lines, names, problems)),
        is_normalised=True,
        label_files=label_files,
        predicted=_unedited(label_files),
        opened_files=[*label_files.values(), *map(str, places)],
    )


def _unedited(label_files: dict[Id, str]) -> set[Id]:
    """Return the images whose labels are as `predict --save` wrote them."""

    @cache
    def marks_near(folder: str) -> set[str]:
        file = Path(folder).with_name(marks.YOLO_MARKS) if Path(folder).name else Path()
        return set(file.read_text("utf-8", "replace").split()) if file.is_file() else set()

    unedited = set()
    for key, file in label_files.items():
        folder, _, name = file.rpartition(os.sep)
        if (known := marks_near(folder)) and marks.mark_of_text(
            name, Path(file).read_text("utf-8-sig", "replace")
        ) in known:
            unedited.add(key)
    return unedited


def _in_place(place: Path, root: Path, settings: Path) -> Iterator[Pair]:
    if place.is_file():
        return _ListedImages(place, root, _root_of(place, settings)).pairs()
    if not place.is_relative_to(root):  # --images names another folder
        return _in_folders(root, layout.label_folder_for(place), "")
    prefix = "".join(f"{part}/" for part in place.relative_to(root).parts)
    return _in_folders(place, layout.label_folder_for(place), prefix)


def _tell_of_absent_splits(file: Path, split: str, problems: Problems) -> None:
    present, settings = splits_of(file), layout.read_settings(file)
    if folders.selected(file, split) != present[0]:  # once is enough
        return
    for other in layout.SPLITS:
        stated = layout.stated_paths(settings, other)
        if stated and folders.selected(file, other) not in present:
            cause = "repeats another" if _places(file, other) else "is not there"
            problems.note(f"The {other} split, {', '.join(stated)}, {cause}, and is left out.")


class _LabelFiles:
    """A folder's text files, by the names of their images."""

    def __init__(self, folder: Path) -> None:
        self._prefix = f"{folder}{os.sep}"  # text is many times faster than a Path
        self.names = list(folders.files_below(folder, [SUFFIX]))
        self._by_stem = {folders.stem_of(name): name for name in self.names}
        self._exact = set(self.names)
        self.taken: set[str] = set()

    def take(self, image: str) -> str | None:
        """Return the file at the image's place, else at that place with `labels` for `images`."""
        name = self._named_as(image) or self._named_as(_LAST_IMAGES.sub(r"\1labels/", image))
        if name is None:
            return None
        self.taken.add(name)
        return self._prefix + name.replace("/", os.sep)

    def _named_as(self, image: str) -> str | None:
        name = folders.without_suffix(image) + SUFFIX
        return name if name in self._exact else self._by_stem.get(folders.stem_of(image))


def _in_folders(images: Path, labels: Path, prefix: str) -> Iterator[Pair]:
    files = _LabelFiles(labels)
    for image in folders.files_below(images, IMAGE_SUFFIXES):
        yield prefix + image, files.take(image)
    for name in files.names:  # their images will be reported as missing
        if name not in files.taken and _holds_labels(labels / name):
            yield f"{prefix}{folders.without_suffix(name)}.jpg", str(labels / name)


def _holds_labels(file: Path) -> bool:
    """An empty file stands for an image with no objects, unless it is named as a list is."""
    if folders.starts_with(file, rb"\w"):
        return folders.starts_with(file, SIGN)
    return file.stem.lower() not in ("classes", "train", "val", "valid", "test")


class _ListedImages:
    """Finds the images of a list, whose lines may be bare names or another machine's paths."""

    def __init__(self, image_list: Path, root: Path, own_root: Path) -> None:
        self._list, self._root, self._own_root = image_list, root, own_root
        self._folder_of = cache(lambda stated: layout.locate(stated, image_list.parent))
        self._labels_of = cache(lambda folder: _LabelFiles(layout.label_folder_for(folder)))

    def pairs(self) -> Iterator[Pair]:
        for line in dict.fromkeys(line for _, line in folders.read_lines(self._list)):
            line = line.replace("\\", "/")
            stated, _, name = line.rpartition("/")
            folder = self._folder_of(stated)
            image = folder / name if folder else None
            if not (image and os.path.isfile(image)):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
                image = self._moved(line) or image
            if image is None:  # it will be reported as missing
                yield line, None
                continue
            file = self._labels_of(image.parent).take(image.name)
            yield os.path.relpath(image, self._root).replace(os.sep, "/"), file

    def _moved(self, line: str) -> Path | None:
        paths, index = self._images
        has_suffix = line.lower().endswith(IMAGE_SUFFIXES)
        found = [
            path for stem in index.closest(image_sets.stem_of_line(line)) for path in paths[stem]
        ]
        if has_suffix:
            found = [path for path in found if line.lower().endswith(path.suffix.lower())]
        if len(found) > 1:
            role = role_of(self._list.stem)
            found = [path for path in found if role_of("/".join(path.parts[-3:-1])) == role]
        return found[0] if len(found) == 1 else None

    @cached_property
    def _images(self) -> tuple[dict[str, list[Path]], NameIndex]:
        """The images by their stems: those in the image folder, else those near the list."""
        paths: dict[str, list[Path]] = {}
        for root in (self._root, self._own_root):
            for name in folders.files_below(root, IMAGE_SUFFIXES, whole=True):
                paths.setdefault(folders.stem_of(name), []).append(root / name)
            if paths:
                break
        return paths, NameIndex(paths)
