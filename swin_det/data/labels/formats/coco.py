"""COCO's JSON files."""

from collections import defaultdict
from pathlib import Path

from swin_det.data.labels.formats import marks
from swin_det.data.labels.formats.folders import Tree
from swin_det.data.labels.problems import Problems
from swin_det.data.media.paths import role_of
from swin_det.data.values import Id, Record, Records, as_id, is_records, read_json
from swin_det.errors import InputError

NAME, TITLE = "coco", "COCO"
_SECTIONS = ("images", "categories", "annotations")
_OF_SUPERVISION = "common-objects"  # the supercategory in that library's files
_MAX_DEPTH = 2  # folders below the one given
_USUAL_NAMES = ("instances", "_annotations", "result.json")
_OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info", "labels_")


def find(root: Path, tree: Tree) -> list[Path]:
    near = (folder for folder in tree if len(folder.relative_to(root).parts) <= _MAX_DEPTH)
    files = (f / name for f in near for name in tree[f] if name.lower().endswith(".json"))
    return list(filter(_holds_instances, files))


def test_dev_files(root: Path) -> list[Path]:
    """COCO's lists of the images that only its server has the labels of."""
    return sorted(root.absolute().glob("annotations/image_info_test-dev*.json"))


def image_folder(labels: Path) -> Path:
    base = base_of(labels)
    return own_folder(labels) or (base / "images" if (base / "images").is_dir() else base)


def read(labels: Path, images: Path | None, problems: Problems) -> Records:
    return records_of(read_json(labels), labels)


def records_of(contents: object, file: Path) -> Records:
    if not isinstance(contents, dict):
        raise InputError(f"{file} is not a COCO annotation file: it is not a JSON object.")
    contents["annotations"] = contents.get("annotations") or []  # COCO's test-dev files have none
    for section in _SECTIONS:
        records = contents.get(section)
        if not is_records(records) or not (records or section == "annotations"):
            raise InputError(f"{file} is not a COCO annotation file: it has no list of {section}.")
    # Label Studio shows a photo upright, but states the size at which its file stores it.
    info = contents.get("info")
    is_upright = isinstance(info, dict) and info.get("contributor") == "Label Studio"
    images, categories, annotations = (contents[section] for section in _SECTIONS)
    return Records(
        images,
        categories,
        annotations,
        predicted=_unedited(images, annotations),
        has_upright_labels=is_upright,
        marks_rle_as_crowd=all(c.get("supercategory") == _OF_SUPERVISION for c in categories),
    )


def _unedited(images: list[Record], annotations: list[Record]) -> set[Id]:
    """Return the images whose annotations are as `predict --save` wrote them."""
    marked = {as_id(image.get("id")): image[marks.KEY] for image in images if marks.KEY in image}
    by_image = defaultdict(list)
    for record in annotations if marked else ():
        by_image[as_id(record.get("image_id"))].append(record)
    return {k for k, mark in marked.items() if k and mark == marks.mark_of_records(by_image[k])}


def _holds_instances(file: Path) -> bool:
    name = file.name.lower()
    if name.startswith(_USUAL_NAMES):
        return True
    if name.startswith(_OTHER_TASKS) and file.parent.name == "annotations":
        return False
    try:
        text = file.read_bytes().replace(b"\0", b"")  # UTF-16 too
    except (OSError, MemoryError):
        return True  # the reader will say what is wrong with it
    return b'"images"' in text and b'"annotations"' in text


def base_of(file: Path) -> Path:
    return file.parents[1] if file.parent.name.lower() == "annotations" else file.parent


def own_folder(file: Path) -> Path | None:
    """`train2017/` or `images/train2017/` for `instances_train2017.json`, else the only folder
    of the same role."""
    base, name = base_of(file), file.stem.removeprefix("instances_")
    if name.startswith("image_info_"):  # test-dev2017 is a part of test2017
        name = name.removeprefix("image_info_").replace("-dev", "")
    folders = [f for top in (base, base / "images") for f in sorted(top.glob("*/")) if f.is_dir()]
    if named := [folder for folder in folders if folder.name == name != "annotations"]:
        return named[0]
    role = role_of(name) if not name[-1:].isdigit() else None
    alike = [folder for folder in folders if role and role_of(folder.name) == role]
    return alike[0] if len(alike) == 1 else None
