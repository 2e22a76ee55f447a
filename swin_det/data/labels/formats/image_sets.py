"""Lists of images: a text file for each split, as in Pascal VOC's `ImageSets`."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from swin_det.data.labels.formats.folders import (
    child,
    read_lines,
    role_of_folder,
    split_roots,
    stem_of,
)
from swin_det.data.labels.problems import Problems
from swin_det.data.media.files import IMAGE_SUFFIXES
from swin_det.data.media.paths import NameIndex


def splits_in(root: Path, label_folders: list[Path], task: str) -> list[Path]:
    """Return a list in `ImageSets`, else a folder, for each split. `task` is "Main" or
    "Segmentation"."""
    folders = split_roots(root, label_folders)
    lists = [_lists_beside(folder, task) for folder in folders]
    if len(folders) == 1 and not lists[0]:  # a stray label file must not hide the lists
        one_per_parent = {folder.parent: folder for folder in label_folders}.values()
        nearby = {_lists_beside(folder, task) for folder in one_per_parent} - {()}
        lists = list(nearby) if len(nearby) == 1 else lists
    sources = (own or (folder,) for folder, own in zip(folders, lists, strict=True))
    return list(dict.fromkeys(chain.from_iterable(sources)))


def _lists_beside(labels: Path, task: str) -> tuple[Path, ...]:
    sets = child(labels.parent, "ImageSets")
    return tuple(lists_in(child(sets, task) or sets)) if sets else ()


def lists_in(folder: Path) -> list[Path]:
    """Return a folder's lists of the splits, provided that one of them is for training."""
    files = sorted(file for file in folder.iterdir() if file.suffix.lower() == ".txt")

    def of_role(role: str) -> list[Path]:
        fitting = [file for file in files if role_of_folder(file.stem) == role]
        return [file for file in fitting if file.stem.lower() == role] or fitting

    if training := of_role("train"):
        return [*training, *of_role("val"), *of_role("test")]
    both = child(folder, "trainval.txt")  # it holds the validation images too
    return [both, *of_role("test")] if both else []


def root_of(image_list: Path) -> Path:
    inside = [folder for folder in image_list.parents[:2] if folder.name.lower() == "imagesets"]
    return inside[0].parent if inside else image_list.parent


def listed(image_list: Path, label_files: Iterable[str], problems: Problems) -> list[str]:
    """Return those of the label files that the list names, by a stem, a name or any path."""
    by_stem = {stem_of(name): name for name in label_files}
    index = NameIndex(by_stem)
    chosen: dict[str, None] = {}
    for number, line in read_lines(image_list):
        stem = stem_of_line(line)
        fitting = [stem] if stem in by_stem else index.closest(stem)
        if len(fitting) == 1:
            chosen[by_stem[fitting[0]]] = None
        elif fitting:
            remedy = "Put the folder in each line."
            problems.error(
                "lines that fit several label files", f"{line!r} (line {number})", remedy
            )
        else:
            remedy = "Add their label files, or remove the lines."
            problems.error("listed images with no label file", f"{line!r} (line {number})", remedy)
    return list(chosen)


def stem_of_line(line: str) -> str:
    name = line.replace("\\", "/")
    return stem_of(name if name.lower().endswith((*IMAGE_SUFFIXES, ".xml")) else f"{name}.jpg")
