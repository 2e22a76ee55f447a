"""Instance masks: a PNG or TIFF for each image, in which each value but 0 is one object."""

from pathlib import Path

import numpy as np

from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.data.labels.formats import folders, mask_folders, mask_values
from swin_det.data.labels.formats.mask_folders import VOC_CLASSES, VOC_OBJECTS, VOID, MaskFile
from swin_det.data.labels.problems import Problems
from swin_det.data.media.images import ImageError
from swin_det.data.values import Record, Records

NAME, TITLE = "masks", "instance masks"
LIKE_CLASS_MAPS = "masks that look like class maps, with one value over separate regions"
_SOLE_CLASS = "object"
_REGIONS_PER_VALUE = 1.5  # an object behind another has two, but most have one
_AS_REGIONS = "To read each region as an object, add #regions to the folder's name."


def find(root: Path, tree: folders.Tree) -> list[Path]:
    return [folders.selected(each, NAME) for each in mask_folders.find(root, tree, VOC_OBJECTS)]


def image_folder(labels: Path) -> Path:
    return mask_folders.image_folder(mask_folders.mask_folder(labels, VOC_OBJECTS))


def read(labels: Path, images: Path | None, problems: Problems) -> Records:
    folder = mask_folders.mask_folder(labels, VOC_OBJECTS)
    pairs = mask_folders.pair_with_images(labels, folder, images or image_folder(labels), problems)
    is_voc = mask_folders.is_vocs(folder)
    class_folder = folders.child(folder.parent, VOC_CLASSES) if is_voc else None
    opened = [each / name for each in (folder, class_folder) if each for name in pairs]
    names = {}
    if class_folder:
        names = mask_folders.class_names(mask_folders.names_file(folder.parent), problems)
    records: list[Record] = []
    annotations: list[Record] = []
    regions: dict[str, list[tuple[int, int]]] = {}
    for mask in mask_folders.read_masks(folder, pairs, problems):
        try:
            classes = _class_map(class_folder, mask) if class_folder else None
        except ImageError as error:
            item = f"{mask.name}: {error.reason}"
            problems.error("masks that cannot be used", item, "Replace them.")
            continue
        records.append(mask.image)
        objects = dict(mask_values.by_value(mask.numbers))
        if not is_voc:
            regions[mask.name] = list(map(mask_values.count_regions, objects.values()))
        for value, region in objects.items():
            place = f"{mask.name}, value {value}"
            label = _SOLE_CLASS if classes is None else names.get(_commonest(classes, region))
            if label is None:
                mask_folders.report_nameless(place, problems)
                continue
            item_ids: Record = dict(id=place, image_id=mask.image["id"], name=label)
            annotations.append(item_ids | dict(segmentation=region.to_rle(*mask.numbers.shape)))
    _doubt_scattered_values(regions, problems)
    return folders.with_named_classes(records, annotations, [folders.on_disk(labels)[0], *opened])


def _class_map(folder: Path, mask: MaskFile) -> np.ndarray:
    classes = mask_values.read_numbers(folder / mask.name)
    if classes.shape != mask.numbers.shape:
        raise ImageError("", f"its {VOC_CLASSES} file has another size")
    return classes


def _commonest(classes: np.ndarray, region: CroppedMask) -> int:
    left, top, right, bottom = region.box
    values, counts = np.unique(classes[top:bottom, left:right][region.pixels], return_counts=True)
    return int(values[(counts * ~np.isin(values, (0, *VOID))).argmax()])


def _doubt_scattered_values(regions: dict[str, list[tuple[int, int]]], problems: Problems) -> None:
    """`regions` has, for each mask and each of its values, the result of `count_regions`."""
    solid = [count for counts in regions.values() for _, count in counts]
    are_class_maps = sum(solid) >= max(_REGIONS_PER_VALUE * len(solid), len(solid) + 2)
    for name, counts in regions.items():
        if are_class_maps and any(count > 1 for _, count in counts):
            remedy = f"{_AS_REGIONS} To train on or score each value as one object, add #{NAME}."
            problems.warn(LIKE_CLASS_MAPS, name, remedy)
        elif len(counts) == 1 and counts[0][0] > 2:
            remedy = f"Each is read as one object. {_AS_REGIONS}"
            problems.warn("masks with one value over separate regions", name, remedy)
