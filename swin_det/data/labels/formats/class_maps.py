"""Class maps, read by `DIR#regions`: a connected region is an object, and its value its class."""

from pathlib import Path

from swin_det.data.labels.formats import folders, mask_folders, mask_values
from swin_det.data.labels.formats.mask_folders import VOC_CLASSES, VOID
from swin_det.data.labels.problems import Problems
from swin_det.data.values import Record, Records

NAME, TITLE = "regions", "class maps"


def find(root: Path, tree: folders.Tree) -> list[Path]:
    return [folders.selected(each, NAME) for each in mask_folders.find(root, tree, VOC_CLASSES)]


def image_folder(labels: Path) -> Path:
    return mask_folders.image_folder(mask_folders.mask_folder(labels, VOC_CLASSES))


def read(labels: Path, images: Path | None, problems: Problems) -> Records:
    folder = mask_folders.mask_folder(labels, VOC_CLASSES)
    pairs = mask_folders.pair_with_images(labels, folder, images or image_folder(labels), problems)
    names = _names_near(folder, problems)
    records: list[Record] = []
    annotations: list[Record] = []
    for name, numbers, image in mask_folders.read_masks(folder, pairs, problems):
        records.append(image)
        for value, pixels in mask_values.by_value(numbers):
            label = str(value) if names is None else names.get(value)
            if label is None and value in VOID:
                remedy = "They are read as background, as that value usually marks what is unsure."
                problems.warn(f"masks with the value {value}, which has no name", name, remedy)
                continue
            if label is None:
                mask_folders.report_nameless(f"{name}, value {value}", problems)
                continue
            for number, region in enumerate(mask_values.regions_of(pixels), start=1):
                item: Record = dict(id=f"{name}, value {value}, region {number}", name=label)
                item.update(image_id=image["id"], segmentation=region.to_rle(*numbers.shape))
                annotations.append(item)
    opened = [folders.on_disk(labels)[0], *(folder / name for name in pairs)]
    return folders.with_named_classes(records, annotations, opened)


def _names_near(folder: Path, problems: Problems) -> dict[int, str] | None:
    file = next(filter(None, map(mask_folders.names_file, (folder, *folder.parents[:2]))), None)
    if file or mask_folders.is_vocs(folder):
        return mask_folders.class_names(file, problems)
    problems.note("There is no class_names.txt, so the classes are named by their values.")
    return None
