"""Instance masks: a PNG or TIFF for each image, in which each value but 0 is one object."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.data.labels.formats import folders, image_sets
from swin_det.data.labels.problems import Problems
from swin_det.data.media.files import IMAGE_SUFFIXES
from swin_det.data.media.images import ImageError, read_values
from swin_det.data.values import Record, Records
from swin_det.errors import InputError

NAME, TITLE = "masks", "instance masks"
SUFFIXES = (".png", ".tif", ".tiff")
_WORDS = "(masks?|labels?|instances?|annotations?|seg|segmentation|gt)"
_FOLDER = re.compile(rf"(instance_?)?{_WORDS}|segmentationobject", re.IGNORECASE)
_ENDING = re.compile(rf"[-_. ]{_WORDS}(?=\.(png|tiff?)$)", re.IGNORECASE)
_SOLE_CLASS = "object"
_VOID = (255, 0xC0E0E0)  # VOC's outlines, as an index and as a colour
_VOC_NAMES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse "
    "motorbike person pottedplant sheep sofa train tvmonitor"
)


def find(root: Path, tree: folders.Tree) -> list[Path]:
    def holds_masks(folder: Path) -> bool:
        names = [name for name in tree[folder] if name.lower().endswith(SUFFIXES)]
        owner = folder.parent if folders.role_of_folder(folder.name) else folder
        return bool(names and _FOLDER.fullmatch(owner.name)) or any(map(_ENDING.search, names))

    splits = folders.split_roots(root, filter(holds_masks, tree))
    sources = (
        s for each in splits for s in image_sets.lists_beside(each, "Segmentation") or [each]
    )
    return [folders.selected(source, NAME) for source in dict.fromkeys(sources)]


def image_folder(labels: Path) -> Path:
    folder = _mask_folder(folders.on_disk(labels)[0])
    has_ending = [bool(_ENDING.search(n)) for n in folders.files_below(folder, IMAGE_SUFFIXES)]
    return folders.image_folder_for(folder, may_be_beside=any(has_ending) and not all(has_ending))


def _mask_folder(source: Path) -> Path:
    root = source if source.is_dir() else image_sets.root_of(source)
    return folders.child(root, "SegmentationObject") or root


def read(labels: Path, images: Path | None, problems: Problems) -> Records:
    source = folders.on_disk(labels)[0]
    folder, images = _mask_folder(source), images or image_folder(labels)
    files, pictures = (
        list(folders.files_below(folder, SUFFIXES)),
        folders.files_below(images, IMAGE_SUFFIXES),
    )
    if images == folder:  # only their endings tell the two apart
        files = list(filter(_ENDING.search, files))
        pictures = (name for name in pictures if files and not _ENDING.search(name))
    index = folders.ImagesByStem(pictures)
    if not index.names:
        raise InputError(f"{folder} has masks, but no images. Name their folder with --images.")
    if source.is_file():
        files = image_sets.listed(source, files, problems)
    is_voc = folder.name.lower() == "segmentationobject"
    class_folder = folders.child(folder.parent, "SegmentationClass") if is_voc else None
    names = _class_names(folder.parent, problems) if class_folder else {}
    records: list[Record] = []
    annotations: list[Record] = []
    for name in files:
        try:
            values = _numbered(folder / name)
            classes = _numbered(class_folder / name) if class_folder else None
            if classes is not None and classes.shape != values.shape:
                raise ImageError("", "its SegmentationClass file has another size")
        except ImageError as error:
            problems.error("masks that cannot be used", f"{name}: {error.reason}", "Replace them.")
            continue
        image: Record = dict(id=len(records) + 1, height=values.shape[0], width=values.shape[1])
        own_name = name if index.like(name) else _ENDING.sub("", name)
        records.append(image | dict(file_name=index.labelled_by(own_name, None)))
        objects = list(_objects(np.where(np.isin(values, _VOID), 0, values) if is_voc else values))
        if len(objects) == 1 and not is_voc and _is_scattered(objects[0][1]):
            remedy = "Each is read as one object. If they are several, give each its own value."
            problems.warn("masks with one value over separate regions", name, remedy)
        for value, region in objects:
            place = f"{name}, value {value}"
            label = _SOLE_CLASS if classes is None else names.get(_commonest(classes, region))
            if label is None:
                remedy = "List the names in class_names.txt, starting with the background."
                problems.error("objects of a class with no name", place, remedy)
                continue
            mask = region.to_rle(*values.shape)
            annotations.append(dict(id=place, image_id=image["id"], name=label, segmentation=mask))
    if source.is_dir() and not is_voc:
        index.note_unlabelled(records, problems)
    return folders.with_named_classes(records, annotations)


def _numbered(file: Path) -> np.ndarray:
    """[H, W]. In a coloured mask, each colour is a value."""
    values = read_values(file)
    if values.dtype.kind == "f" and not (values == values.round()).all():
        raise ImageError("", "its values are not whole numbers")
    if (values == values[..., :1]).all():
        return values[..., 0].astype(np.int64)
    return values.astype(np.int64) @ (256**values.itemsize) ** np.arange(values.shape[2])


def _objects(values: np.ndarray) -> Iterator[tuple[int, CroppedMask]]:
    from scipy.ndimage import find_objects  # slow to import

    distinct = np.unique(values)
    for value, (rows, columns) in zip(
        distinct.tolist(), find_objects(distinct.searchsorted(values) + 1), strict=True
    ):
        if value > 0:
            yield value, CroppedMask(values[rows, columns] == value, columns.start, rows.start)


def _is_scattered(region: CroppedMask) -> bool:
    from scipy.ndimage import label

    return label(region.pixels, np.ones((3, 3)))[1] > 2  # two may be one object behind another


def _commonest(classes: np.ndarray, region: CroppedMask) -> int:
    left, top, right, bottom = region.box
    values, counts = np.unique(classes[top:bottom, left:right][region.pixels], return_counts=True)
    return int(values[(counts * ~np.isin(values, (0, *_VOID))).argmax()])


def _class_names(root: Path, problems: Problems) -> dict[int, str]:
    """By index and, where CVAT's labelmap.txt gives one, by colour."""
    file = folders.child(root, "class_names.txt", "labelmap.txt", "labels.txt", "classes.txt")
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
