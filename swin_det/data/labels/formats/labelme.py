"""labelme: a JSON file of shapes for each image. Shapes of one label and group are one object."""

from base64 import b64decode
from collections import Counter, defaultdict
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from swin_det.data.geometry import masks
from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.data.labels.formats import folders, marks
from swin_det.data.labels.problems import Problems
from swin_det.data.media.files import IMAGE_SUFFIXES
from swin_det.data.values import Record, Records, as_name, as_numbers, is_records, read_json
from swin_det.errors import InputError

NAME, TITLE = "labelme", "labelme"
SUFFIX, SIGN = ".json", rb'"(shapes|imagePath|imageData)"'
_NO_AREA = ("line", "linestrip", "point", "points")
_NOT_CLASSES = ("__ignore__", "_background_")
_CIRCLE_CORNERS = 64


def find(root: Path, tree: folders.Tree) -> list[Path]:
    found = folders.folders_with(tree, SUFFIX, SIGN)
    return [folders.selected(each, NAME) for each in folders.split_roots(root, found)]


def image_folder(labels: Path) -> Path:
    return folders.image_folder_for(folders.on_disk(labels)[0])


def read(labels: Path, images: Path | None, problems: Problems) -> Records:
    folder = folders.on_disk(labels)[0]
    files = list(folders.files_below(folder, [SUFFIX]))
    pictures = folders.files_below(images or folder, IMAGE_SUFFIXES, whole=True)
    index, embedded = folders.ImagesByStem(pictures, files), set()
    records: list[Record] = []
    predicted = set()
    annotations: list[Record] = []
    left_out: Counter[str] = Counter()
    for name in files:
        try:
            contents = read_json(folder / name)
        except InputError as error:
            problems.error("label files that cannot be read", str(error).rstrip("."), "")
            continue
        if not (isinstance(contents, dict) and is_records(contents.get("shapes"))):
            problems.warn("JSON files that are not labelme's", name, "They are left out.")
            continue
        image: Record = dict(id=len(records) + 1, label_file=folder / name)
        image["file_name"] = index.labelled_by(name, contents.get("imagePath"))
        image["width"], image["height"] = contents.get("imageWidth"), contents.get("imageHeight")
        records.append(image)
        if _is_unedited(contents, folder / name):
            predicted.add(image["id"])
        if contents.get("imageData") and not (index.like(name) or index.has(image["file_name"])):
            embedded.add(image["id"])
        for place, shapes in _groups(contents["shapes"], name, left_out).items():
            try:
                annotations.append(_object(shapes, image) | dict(id=place))
            except (
                ValueError,
                TypeError,
                KeyError,
                OSError,
                Image.DecompressionBombError,
            ) as error:
                problems.error("malformed shapes", f"{place} ({error})", "Draw them again.")
    if embedded:
        problems.note(f"{len(embedded)} images have no file, and are read from their `imageData`.")
    for kind, count in left_out.items():
        problems.note(f"{count} shapes are left out: {kind}.")
    opened = (folder / name for name in files)
    return folders.with_named_classes(records, annotations, opened)._replace(
        embedded=embedded, predicted=predicted
    )


def _is_unedited(contents: Record, file: Path) -> bool:
    """Return whether the shapes are as `predict --save` wrote them."""
    if marks.KEY in contents:
        return contents[marks.KEY] == marks.mark_of_records(contents["shapes"])
    # Version 0.1 left no mark. It gave every shape a score, on one line; labelme saves on many.
    has_scores = all("score" in shape for shape in contents["shapes"])
    return has_scores and file.read_bytes().startswith(
        b'{"version": "5.0.1", "flags": {}, "shapes": ['
    )


def _groups(shapes: list[Record], file: str, left_out: Counter[str]) -> dict[str, list[Record]]:
    """By the place of each one's first shape."""
    places: dict[str, str] = {}
    groups = defaultdict(list)
    for number, shape in enumerate(shapes, start=1):
        place, group = f"{file}, shape {number}", shape.get("group_id")
        if shape.get("shape_type") in _NO_AREA:
            left_out["lines and points have no area"] += 1
        elif shape.get("label") in _NOT_CLASSES:
            left_out[f"{shape['label']} is no class"] += 1
        else:
            key = place if group is None else repr((shape.get("label"), group))
            groups[places.setdefault(key, place)].append(shape)
    return groups


def _object(shapes: list[Record], image: Record) -> Record:
    """A rectangle gives a box, and no mask."""
    if as_name(shapes[0].get("label")) is None:
        raise ValueError("it has no label")
    polygons, encoded, extents = [], [], []
    for shape in shapes:
        kind, points = shape.get("shape_type") or "polygon", _points(shape.get("points"))
        if kind == "mask":
            encoded.append(_pasted(shape["mask"], points.min(0), image))
            points = np.reshape(masks.box_of(encoded[-1]), (2, 2)).cumsum(0)
        elif kind == "circle":
            centre, edge = points
            turns = np.linspace(0, 2 * np.pi, _CIRCLE_CORNERS, endpoint=False)
            points = centre + np.hypot(*edge - centre) * np.stack([np.cos(turns), np.sin(turns)], 1)
        elif kind not in ("polygon", "rectangle", "oriented_rectangle", "rotation"):
            raise ValueError(f"its type is {kind!r}")
        if kind not in ("mask", "rectangle"):
            polygons.append(points.ravel().tolist())
        extents.append(points)
    mask: Any = polygons
    if encoded:
        drawn, size = masks.read_mask(polygons)[0], encoded[0]["size"]
        mask = rle.merge([*encoded, masks.to_rle(drawn, *size)] if drawn else encoded)
        mask["counts"] = mask["counts"].decode()
    low, high = np.concatenate(extents).min(0), np.concatenate(extents).max(0)
    box = [*low.tolist(), *(high - low).tolist()]
    return dict(image_id=image["id"], name=shapes[0]["label"], bbox=box, segmentation=mask)


def _points(stated: Any) -> np.ndarray:
    """[points, 2]"""
    pairs = [as_numbers(point) for point in stated] if isinstance(stated, list) else []
    if not pairs or any(pair is None or len(pair) != 2 for pair in pairs):
        raise ValueError("its points are not pairs of numbers")
    return np.array(pairs, float)


def _pasted(png: str, corner: np.ndarray, image: Record) -> Record:
    if not (image["width"] and image["height"]):
        raise ValueError("a mask needs the file's imageWidth and imageHeight")
    pixels = np.asarray(Image.open(BytesIO(b64decode(png)), formats=["PNG"]).convert("L")) > 0
    width, height = int(image["width"]), int(image["height"])
    return CroppedMask(pixels, *map(int, corner)).cut_to(0, 0, width, height).to_rle(height, width)
