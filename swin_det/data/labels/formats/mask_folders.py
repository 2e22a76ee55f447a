"""What instance masks and class maps share: finding them, their images and their class names."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from swin_det.data.labels.formats import folders, image_sets, mask_values
from swin_det.data.labels.problems import Problems
from swin_det.data.media.files import IMAGE_SUFFIXES
from swin_det.data.media.images import ImageError
from swin_det.data.values import Record
from swin_det.errors import InputError

SUFFIXES = (".png", ".tif", ".tiff")
VOC_OBJECTS, VOC_CLASSES = "SegmentationObject", "SegmentationClass"
VOID = (255, 0xC0E0E0)  # VOC's outlines, as an index and as a colour
_WORDS = "(masks?|labels?|instances?|annotations?|seg|segmentation|gt)"
ENDING = re.compile(rf"[-_. ]{_WORDS}(?=\.(png|tiff?)$)", re.IGNORECASE)
_VOC_NAMES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse "
    "motorbike person pottedplant sheep sofa train tvmonitor"
)


class MaskFile(NamedTuple):
    name: str
    numbers: np.ndarray  # [H, W]; 0 is the background
    image: Record


def find(root: Path, tree: folders.Tree, voc_folder: str) -> list[Path]:
    """Return a folder or a list for each split. `voc_folder` is the one of VOC's to read."""
    named = re.compile(rf"(instance_?)?{_WORDS}|{voc_folder}", re.IGNORECASE)
    other_labels: Counter[Path] = Counter()  # in a folder, and in those just below it
    for folder, names in tree.items():
        count = sum(name.lower().endswith(folders.LABEL_SUFFIXES) for name in names)
        other_labels.update({folder: count, folder.parent: count})

    @cache
    def stems() -> set[str]:
        files = (name for names in tree.values() for name in names)
        return {folders.stem_of(name) for name in files if name.lower().endswith(IMAGE_SUFFIXES)}

    def holds_masks(folder: Path) -> bool:
        names = [name for name in tree[folder] if name.lower().endswith(SUFFIXES)]
        owner = folder.parent if folders.role_of_folder(folder.name) else folder
        if len(names) >= max(other_labels[folder], 1) and named.fullmatch(owner.name):
            return True
        # With no wine.jpg, wine_label.png is a photo.
        ended = filter(ENDING.search, names)
        return any(folders.stem_of(ENDING.sub("", name)) in stems() for name in ended)

    return image_sets.splits_in(root, list(filter(holds_masks, tree)), "Segmentation")


def mask_folder(labels: Path, voc_folder: str) -> Path:
    source = folders.on_disk(labels)[0]
    root = source if source.is_dir() else image_sets.root_of(source)
    return folders.child(root, voc_folder) or root


def image_folder(masks: Path) -> Path:
    has_ending = [bool(ENDING.search(name)) for name in folders.files_below(masks, IMAGE_SUFFIXES)]
    return folders.image_folder_for(masks, may_be_beside=any(has_ending) and not all(has_ending))


def is_vocs(folder: Path) -> bool:
    return folder.name.lower() in (VOC_OBJECTS.lower(), VOC_CLASSES.lower())


def pair_with_images(
    labels: Path, folder: Path, images: Path, problems: Problems
) -> dict[str, str]:
    """Return the name of each mask's image, by the mask's name."""
    files = list(folders.files_below(folder, SUFFIXES))
    pictures = list(folders.files_below(images, IMAGE_SUFFIXES))
    if images == folder:  # only their endings tell the two apart
        ended = list(filter(ENDING.search, files))
        labelled = {folders.stem_of(ENDING.sub("", name)) for name in ended}
        files = [name for name in ended if folders.stem_of(name) not in labelled]
        pictures = sorted(set(pictures) - set(files)) if files else []
    if not pictures:
        raise InputError(f"{folder} has masks, but no images. Name their folder with --images.")
    stems = {folders.last_part(folders.stem_of(name)) for name in pictures}
    own_names = {
        name: name if folders.last_part(folders.stem_of(name)) in stems else ENDING.sub("", name)
        for name in files
    }
    index = folders.ImagesByStem(pictures, own_names.values())
    if (source := folders.on_disk(labels)[0]).is_file():
        files = image_sets.listed(source, files, problems)
    return {name: index.labelled_by(own_names[name], None) for name in files}


def read_masks(folder: Path, pairs: dict[str, str], problems: Problems) -> Iterator[MaskFile]:
    """Yield the masks that can be used, and report the others."""
    for number, (name, image_name) in enumerate(pairs.items(), start=1):
        try:
            numbers = mask_values.read_numbers(folder / name)
        except ImageError as error:
            problems.error("masks that cannot be used", f"{name}: {error.reason}", "Replace them.")
            continue
        if is_vocs(folder):
            numbers[np.isin(numbers, VOID)] = 0
        else:
            numbers = mask_values.without_background(numbers, name, problems)
        if mask_values.has_blended_edges(numbers):
            remedy = (
                "Each shade would be an object. Save the masks with no smoothing, resize them by "
                "the nearest pixel, and never keep them as JPEG."
            )
            problems.error("masks with blended edges", name, remedy)
            numbers[:] = 0
        image: Record = dict(id=number, file_name=image_name, label_file=folder / name)
        image["height"], image["width"] = numbers.shape
        yield MaskFile(name, numbers, image)


def names_file(folder: Path) -> Path | None:
    return folders.child(folder, "class_names.txt", "labelmap.txt", "labels.txt", "classes.txt")


def class_names(file: Path | None, problems: Problems) -> dict[int, str]:
    """Return the names by index and, where CVAT's labelmap.txt gives one, by colour."""
    if file is None:
        problems.note("There is no class_names.txt, so the classes take Pascal VOC's names.")
    lines = [line for _, line in folders.read_lines(file)] if file else _VOC_NAMES.split()
    lines = [line for line in lines if not line.startswith(("#", "__ignore__"))]
    if lines and "background" not in lines[0].lower():
        lines.insert(0, "background")
    names = {}
    for number, line in list(enumerate(lines))[1:]:
        coloured = re.fullmatch(r"(.*?):(\d+),(\d+),(\d+):.*", line)
        names[number] = coloured[1] if coloured else line
        if coloured:
            red, green, blue = map(int, coloured.groups()[1:])
            names[red if red == green == blue else red + 256 * green + 65536 * blue] = coloured[1]
    return names


def report_nameless(place: str, problems: Problems) -> None:
    remedy = "List the names in class_names.txt, starting with the background."
    problems.error("objects of a class with no name", place, remedy)
