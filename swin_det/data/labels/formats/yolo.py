"""YOLO: a text file for each image, with a box or a polygon a line, in normalised coordinates."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from swin_det.data.labels.formats import folders
from swin_det.data.labels.formats import yolo_layout as layout
from swin_det.data.labels.problems import Problems
from swin_det.data.media.files import IMAGE_SUFFIXES
from swin_det.data.values import Record, Records, as_number
from swin_det.errors import InputError

NAME, TITLE = "yolo", "YOLO"
_A_LINE = rb"^\W*\d+(\.0*)?([ \t]+[-+.\de]+){4}"
_NOT_LABELS = ("classes.txt", "readme", "train.txt", "val.txt", "valid.txt", "test.txt")
_LOWEST, _HIGHEST = -0.5, 1.5  # beyond these, the numbers are hardly normalised


def find(root: Path, tree: folders.Tree) -> list[Path]:
    yamls = (f / n for f in tree for n in tree[f] if n.lower().endswith(layout.YAML_SUFFIXES))
    settings = [file for file in yamls if b"names" in file.read_bytes().replace(b"\0", b"")]
    if splits := [split for file in settings for split in splits_of(file)]:
        return splits
    named = [
        f for f in tree if f.name.lower() == "labels" and any(n.endswith(".txt") for n in tree[f])
    ]
    found = dict.fromkeys(folders.folders_with(tree, ".txt", _A_LINE) + named)
    return [folders.selected(each, NAME) for each in folders.split_roots(root, found)]


def splits_of(settings: Path) -> list[Path]:
    """Those whose images are there, each once."""
    by_places = {tuple(_places(settings, split)): split for split in reversed(layout.SPLITS)}
    present = {split for places, split in by_places.items() if places}
    return [folders.selected(settings, split) for split in layout.SPLITS if split in present]


def _places(file: Path, split: str) -> list[Path]:
    settings = layout.read_settings(file)
    stated = layout.stated_paths(settings, split)
    places = [layout.locate(entry, file.parent, settings.get("path")) for entry in stated]
    if any(places) and not all(places):
        raise InputError(f"{file} names {stated[places.index(None)]!r}, which is not there.")
    return [place for place in places if place]


def image_folder(labels: Path) -> Path:
    source, split = folders.on_disk(labels)
    if source.is_dir():
        return folders.image_folder_for(source)
    places = [each.parent if each.is_file() else each for each in _places(source, str(split))]
    return Path(os.path.commonpath(places or [source.parent]))


def read(labels: Path, images: Path | None, problems: Problems) -> Records:
    names, records = layout.class_names(folders.on_disk(labels)[0]), []
    annotations: list[Record] = []
    for number, (image, file) in enumerate(
        _pairs(labels, images or image_folder(labels), problems), 1
    ):
        records.append(dict(id=number, file_name=image))
        try:
            lines = folders.read_lines(file) if file else []
        except InputError as error:
            problems.error("label files that cannot be read", str(error).rstrip("."), "")
            continue
        for line_number, line in lines:
            if item := _object(line, f"{file.name if file else ''}:{line_number}", names, problems):
                annotations.append(item | dict(image_id=number))
    categories = [dict(id=number, name=name) for number, name in names.items()]
    return Records(records, categories, annotations, is_normalised=True)


def _pairs(labels: Path, root: Path, problems: Problems) -> Iterator[tuple[str, Path | None]]:
    """Each image's name below `root`, and its label file if it has one."""
    source, split = folders.on_disk(labels)
    if source.is_dir():
        yield from _in_folders(root, source, "")
        return
    places = _places(source, str(split))
    if not places:
        raise InputError(f"{source} has no {split} images at the path that it gives.")
    _note_absent_splits(source, str(split), problems)
    for place in places:
        if place.is_file():
            yield from _in_list(place, root)
        elif place.is_relative_to(root):
            prefix = "".join(f"{part}/" for part in place.relative_to(root).parts)
            yield from _in_folders(place, layout.label_folder_for(place), prefix)
        else:  # --images names another folder
            yield from _in_folders(root, layout.label_folder_for(place), "")


def _note_absent_splits(file: Path, split: str, problems: Problems) -> None:
    present, settings = splits_of(file), layout.read_settings(file)
    if folders.selected(file, split) != present[0]:  # once is enough
        return
    for other in layout.SPLITS:
        stated = layout.stated_paths(settings, other)
        if stated and folders.selected(file, other) not in present:
            cause = "repeats another" if _places(file, other) else "is not there"
            problems.note(f"The {other} split, {', '.join(stated)}, {cause}, and is left out.")


def _in_folders(images: Path, labels: Path, prefix: str) -> Iterator[tuple[str, Path | None]]:
    files = folders.files_below(labels, [".txt"])
    by_stem = {folders.stem_of(name): name for name in files}
    unused = dict(by_stem)
    for image in folders.files_below(images, IMAGE_SUFFIXES):
        unused.pop(stem := folders.stem_of(image), None)
        yield prefix + image, labels / by_stem[stem] if stem in by_stem else None
    for name in unused.values():  # their images will be reported as missing
        if not Path(name).name.lower().startswith(_NOT_LABELS):
            yield f"{prefix}{name[:-4]}.jpg", labels / name


def _in_list(image_list: Path, root: Path) -> Iterator[tuple[str, Path | None]]:
    @cache
    def pair_of(stated: str) -> tuple[Path, Path]:
        images = layout.locate(stated, image_list.parent) or root / stated
        return images, layout.label_folder_for(images)

    for line in dict.fromkeys(line for _, line in folders.read_lines(image_list)):
        stated, _, name = line.replace("\\", "/").rpartition("/")
        images, labels = pair_of(stated)
        file = labels / f"{Path(name).stem}.txt"
        yield Path(os.path.relpath(images / name, root)).as_posix(), file if file.exists() else None


def _object(line: str, place: str, names: dict[int, str], problems: Problems) -> Record | None:
    words = line.split()
    label, *values = [n for n in map(as_number, words) if n is not None] or [-1.0]
    count, shown = len(values), f"{place} ({line[:40]!r})"
    flags = values[6::3] if count % 3 == 1 else []  # of each keypoint, whether it is visible
    if flags and set(flags) <= {0, 1, 2} and (count % 2 or 2 in flags):
        remedy = "swin-det does not train keypoints. Export the labels as boxes or polygons."
        problems.error("lines of YOLO pose labels", place, remedy)
    elif count + 1 < len(words) or count < 4 or (count > 5 and count % 2):
        remedy = "Write `class x y width height`, or `class x y x y ...` for a polygon."
        problems.error("malformed lines", shown, remedy)
    elif label not in names:
        remedy = f"There are {len(names)} names, counted from 0. Add the name, or mend the line."
        problems.error("lines of a class with no name", shown, remedy)
    elif min(values) < _LOWEST or max(values) > _HIGHEST:
        remedy = "Divide them by the image's width and height."
        problems.error("lines whose coordinates are not normalised", shown, remedy)
    elif count > 5:
        return dict(id=place, category_id=int(label), segmentation=[values])
    else:
        x, y, width, height, *score = values
        box = [x - width / 2, y - height / 2, width, height]
        return dict(id=place, category_id=int(label), bbox=box, score=score[0] if score else 1.0)
    return None
