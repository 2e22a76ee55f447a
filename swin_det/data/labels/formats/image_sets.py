"""Pascal VOC's `ImageSets`: a text file for each split, which names its images."""

from collections.abc import Iterable
from pathlib import Path

from swin_det.data.labels.formats.folders import child, read_lines, stem_of
from swin_det.data.labels.problems import Problems
from swin_det.data.media.files import IMAGE_SUFFIXES
from swin_det.errors import some_of


def lists_beside(labels: Path, task: str) -> list[Path]:
    """`task` is "Main" or "Segmentation"."""
    sets = child(labels.parent, "ImageSets")
    folder = sets and (child(sets, task) or sets)
    if folder is None:
        return []
    training = child(folder, "train.txt")
    validation = child(folder, "val.txt", "valid.txt") if training else None
    training = training or child(folder, "trainval.txt")  # which holds the other two
    return [file for file in (training, validation, child(folder, "test.txt")) if file and training]


def root_of(image_list: Path) -> Path:
    inside = [folder for folder in image_list.parents[:2] if folder.name.lower() == "imagesets"]
    return inside[0].parent if inside else image_list.parent


def listed(image_list: Path, label_files: Iterable[str], problems: Problems) -> list[str]:
    """Those of the label files that the list names."""
    by_stem = {stem_of(name): name for name in label_files}
    chosen: dict[str, None] = {}
    for number, line in read_lines(image_list):
        if name := by_stem.get(_stem(line)):
            chosen[name] = None
        else:
            remedy = "Add their label files, or remove the lines."
            problems.error("listed images with no label file", f"{line!r} (line {number})", remedy)
    if image_list.stem.lower().startswith("train"):
        lists = (file for file in image_list.parent.glob("*.txt") if "_" not in file.stem)
        named = {_stem(line) for file in lists for _, line in read_lines(file)}
        if left := [name for stem, name in by_stem.items() if stem not in named]:
            problems.note(f"{len(left)} label files are in no image set: {some_of(left)}.")
    return list(chosen)


def _stem(line: str) -> str:
    name = line.replace("\\", "/")
    return stem_of(name if name.lower().endswith(IMAGE_SUFFIXES) else f"{name}.jpg")
