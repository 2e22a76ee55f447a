"""Label formats. Each is one module that reads its files into COCO-style records; the checks, the
hold-out and the scores are then the same for all."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple, Protocol

from swin_det.data.labels.formats import (
    class_maps,
    coco,
    folders,
    instance_masks,
    labelme,
    mask_folders,
    voc,
    yolo,
)
from swin_det.data.labels.formats.folders import Tree, on_disk, role_of_folder, selected
from swin_det.data.labels.formats.yolo_layout import SETTINGS_SUFFIXES, SPLITS
from swin_det.data.labels.problems import Problems
from swin_det.data.media.paths import role_of, walk_files
from swin_det.data.values import Records
from swin_det.errors import InputError, some_of

_MAX_DEPTH = 3  # folders below the one given; unzipping often adds one
_NOT_READ = (  # a suffix, a sign near the file's start, and the format
    (".xml", rb"<annotations[\s>]", "CVAT's own XML"),
    (".json", rb'"(_via_|regions")', "VIA's JSON"),
    (".json", rb'"coordinates"', "Create ML's JSON or GeoJSON"),
    (".json", rb'"(from_name|completed_by)"', "Label Studio's own JSON"),
    (".csv", b"", "CSV"),
    (".tfrecord", b"", "TFRecord"),
    (".zip", b"", "a zip file, which needs unpacking"),
)


class LabelFormat(Protocol):
    NAME: str
    TITLE: str

    def find(self, root: Path, tree: Tree) -> list[Path]:
        """The labels in a data folder, one path for each split; see `folders.selected`."""

    def image_folder(self, labels: Path) -> Path:
        """Where this format's tools keep the images."""

    def read(self, labels: Path, images: Path | None, problems: Problems) -> Records:
        """Raises `InputError` if the labels cannot be read at all."""


FORMATS: list[LabelFormat] = [coco, yolo, voc, labelme, instance_masks]
_BY_NAME: dict[str | None, LabelFormat] = {each.NAME: each for each in [*FORMATS, class_maps]}


class Found(NamedTuple):
    labels: list[Path]
    notes: list[str]


def find_labels(data: Path, has_image_folder: bool = False) -> Found:
    """In a folder or a file, either of which may have a selector."""
    root, selector = on_disk(data)
    if root.is_file():
        is_settings = root.suffix.lower() in SETTINGS_SUFFIXES and selector is None
        return Found(yolo.splits_of(root) if is_settings else [data], [])
    tree = {Path(folder): names for folder, names in walk_files(root, _MAX_DEPTH)}
    wanted = [_BY_NAME[selector]] if selector in _BY_NAME else FORMATS
    found: dict[LabelFormat, list[Path]] = {}
    for each in wanted:
        try:
            found |= {each: labels} if (labels := each.find(root, tree)) else {}
        except InputError:
            if coco not in found:  # else it is not read, and need not be sound
                raise
    if not found:
        return Found(_as_masks(root, selector, has_image_folder), [])
    first, *others = found
    if not others:
        return Found(found[first], [])
    places = {
        each.TITLE: dict.fromkeys(on_disk(p)[0].relative_to(root) for p in found[each])
        for each in found
    }
    listing = "; ".join(f"{title} ({some_of(paths)})" for title, paths in places.items())
    message = f"{root} has labels in several formats: {listing}."
    remedy = f"add its name to the folder's, as in {selected(root, others[0].NAME)}"
    if first is not coco and (first, others) != (voc, [instance_masks]):  # as VOC itself has
        raise InputError(f"{message} To choose one, {remedy}, or give its own folder.")
    return Found(found[first], [f"{message} {first.TITLE}'s are read; for another, {remedy}."])


def _as_masks(root: Path, selector: str | None, has_image_folder: bool) -> list[Path]:
    """Take a folder with no other labels for one of masks, if anything says that it is."""
    files = list(folders.files_below(root, mask_folders.SUFFIXES))
    if selector is None:
        is_masks = has_image_folder or all(map(mask_folders.ENDING.search, files))
    else:
        is_masks = selector in (instance_masks.NAME, class_maps.NAME)
    return [selected(root, selector or instance_masks.NAME)] if files and is_masks else []


def nothing_found(folder: Path) -> InputError:
    tree = {Path(inner): names for inner, names in walk_files(folder, _MAX_DEPTH)}
    counts = Counter(
        Path(name).suffix.lower() or "other" for each in tree.values() for name in each
    )
    contents = some_of(f"{count} {suffix}" for suffix, count in counts.most_common()) or "no"
    kinds = [title for *signs, title in _NOT_READ if folders.folders_with(tree, *signs)]  # type: ignore[arg-type]
    seen = f", among them what looks like {' and '.join(kinds)}" if kinds else ""
    return InputError(
        f"{folder} has no labels that swin-det reads. It holds {contents} files{seen}. Export the "
        "labels as COCO JSON, YOLO, Pascal VOC, labelme or instance masks. If they are one of "
        "these, name a COCO annotation file with --train-file, or the masks' images with --images."
    )


def format_of(labels: Path) -> LabelFormat:
    path, selector = on_disk(labels)
    if selector in SPLITS:
        return yolo
    if selector is None and path.suffix.lower() == ".txt":
        return instance_masks if path.parent.name.lower() == "segmentation" else voc
    return _BY_NAME.get(selector, coco)


def role_of_file(labels: Path) -> str | None:
    """Return the split that a label file or folder is named for, if any."""
    path, selector = on_disk(labels)
    if path.is_dir():
        return role_of_folder(path.name) or role_of_folder(path.parent.name)
    name = path.stem.lower().replace("trainval", "train") if path.suffix == ".txt" else path.stem
    return role_of(selector or "") or role_of(name) or role_of_folder(coco.base_of(path).name)
