"""The `annotations` of a COCO file, normalised, with missing fields derived."""

from collections.abc import Sequence
from math import cos, radians, sin

from pycocotools import mask as rle

from swin_det.data.geometry import masks
from swin_det.data.geometry.objects import Annotation
from swin_det.data.labels.problems import Problems
from swin_det.data.media.images import ImageRecord
from swin_det.data.values import ById, Id, Position, Record, as_flag, as_number, as_numbers

WITHOUT_MASK = "Their boxes count; the mask loss and mask AP leave them out."
_EDGE_SLACK = 1  # pixels; COCO's own boxes overshoot by rounding, and are scored as written
_SUSPECT_FRACTION, _MIN_SUSPECTS = 0.25, 3


def read_instances(
    records: list[Record],
    images: dict[Id, ImageRecord],
    categories: dict[Id, str],
    problems: Problems,
    clips_boxes: bool = True,
) -> list[Annotation]:
    """Return the usable objects. The records are used up."""
    image_of, category_of = ById(images), ById({key: key for key in categories})
    sole_category = next(iter(categories)) if len(categories) == 1 else None
    instances, stated_boxes, brushed = [], [], 0
    for position, record in enumerate(records, start=1):
        if record.get("id") is None:
            record["id"] = Position(position)
        image = image_of.get(record.get("image_id"))
        category = category_of.get(record.get("category_id", sole_category))
        crowd, ignore = as_flag(record.get("iscrowd")), as_flag(record.get("ignore"))
        if image is None:
            remedy = "Add their images, or remove them."
            problems.error("annotations with an unknown image_id", _label(record), remedy)
        if category is None:
            remedy = "Add their categories, or correct the ids."
            problems.error("annotations with an unknown category_id", _label(record), remedy)
        if crowd is None:
            problems.error("annotations whose iscrowd is not 0 or 1", _label(record), "Correct it.")
        if read_shape(record, image, problems, "annotations") and image and category is not None:
            record["image_id"], record["category_id"] = image.id, category
            record["iscrowd"] = crowd or ignore or 0
            if type(record.get("attributes")) is dict:
                brushed += _read_as_cvat(record, bool(crowd) and not ignore)
            instances.append(record)
    if brushed:
        problems.note(
            f"{brushed} of CVAT's brush masks are marked iscrowd, and are read as objects."
        )
    if 2 * (crowds := sum(record["iscrowd"] for record in instances)) > len(instances):
        remedy = "Crowds are neither trained on nor scored; set iscrowd to 0 on single objects."
        problems.warn(
            "data whose objects are mostly crowds", f"{crowds} of {len(instances)}", remedy
        )
    instances = drop_broken_rle(instances, problems, "annotations")

    kept, crossing = [], 0
    for record in instances:
        image = images[record["image_id"]]
        box = _usable_box(record, problems)
        if box is None:
            continue
        stated_boxes.append(box)
        record["bbox"] = box
        if clips_boxes and _crosses_edge(box, image):
            crossing += 1
            record["bbox"] = inside(box, image)
            if min(record["bbox"][2:]) <= 0:
                remedy = "They are left out; check that they belong to this image."
                problems.warn("boxes outside their image", _label(record), remedy)
                continue
            image.has_clipped_boxes = True
        area = as_number(record.get("area"))
        record["area"] = area if area and area > 0 else _area(record, image)
        kept.append(record)
    _check_box_format(stated_boxes, crossing, images, problems)
    if any(record["segmentation"] for record in kept):
        for record in kept:
            if not record["segmentation"]:
                problems.warn("annotations with no mask", _label(record), WITHOUT_MASK)
    return list(map(_as_annotation, kept))


def _as_annotation(record: Record) -> Annotation:
    take = record.pop
    take("ignore", None)
    score = as_number(take("score")) if "score" in record else None
    return Annotation(
        take("image_id"),
        take("category_id"),
        take("bbox"),
        take("segmentation"),
        take("area"),
        take("iscrowd"),
        1.0 if score is None else score,
        other_fields=record,
    )


def _read_as_cvat(record: Record, is_crowd: bool) -> bool:
    """CVAT gives a turned box as it was before the turn, and marks every brush mask as a crowd.
    Returns whether this is such a mask."""
    attributes, box = record["attributes"], record["bbox"]
    if box and not record["segmentation"] and (degrees := as_number(attributes.get("rotation"))):
        along, across = abs(cos(radians(degrees))), abs(sin(radians(degrees)))
        width, height = box[2] * along + box[3] * across, box[2] * across + box[3] * along
        turned = (box[0] + (box[2] - width) / 2, box[1] + (box[3] - height) / 2, width, height)
        record["bbox"] = [round(number, 6) for number in turned]
    is_brushed = is_crowd and type(record["segmentation"]) is dict and "occluded" in attributes
    if is_brushed := is_brushed and not as_flag(attributes.get("is_crowd")):
        record["iscrowd"] = 0
    return is_brushed


def read_shape(record: Record, image: ImageRecord | None, problems: Problems, what: str) -> bool:
    """Settle the `bbox` and `segmentation` of a label or a detection; either may become None."""
    stated, is_usable = record.get("bbox"), True
    record["bbox"] = box = as_numbers(stated) or None
    if stated and (box is None or len(box) != 4):
        remedy = "Write it as [x, y, width, height], in pixels."
        problems.error(f"{what} whose bbox is not four numbers", _label(record, what), remedy)
        is_usable = False
    try:
        mask, degenerate = masks.read_mask(record.get("segmentation"))
    except masks.MalformedMaskError:
        remedy = "Write it as [[x, y, x, y, ...]] within a million pixels, or as RLE."
        problems.error(f"{what} whose segmentation is malformed", _label(record, what), remedy)
        return False
    record["segmentation"] = mask
    if degenerate:
        remedy = "Those parts are left out of training and scoring."
        kind = "polygons with fewer than three points, or an odd number of coordinates"
        problems.warn(kind, _label(record, what), remedy)
    if isinstance(mask, dict) and image is not None:
        size = [image.height or mask["size"][0], image.width or mask["size"][1]]
        if mask["size"] != size:
            remedy = "Encode it at the image's size, which RLE gives as [height, width]."
            problems.error(f"{what} whose RLE has the wrong size", _label(record, what), remedy)
            return False
        image.height, image.width = size
    if mask is None and not stated:
        remedy = "Add one, or remove them."
        problems.error(f"{what} with neither a box nor a mask", _label(record, what), remedy)
        return False
    return is_usable


def drop_broken_rle(records: list[Record], problems: Problems, what: str) -> list[Record]:
    encoded = [record for record in records if type(record["segmentation"]) is dict]
    verdicts = masks.cover_their_images([record["segmentation"] for record in encoded])
    broken = {id(r): r for r, is_whole in zip(encoded, verdicts, strict=True) if not is_whole}
    for record in broken.values():
        kind = f"{what} whose RLE does not add up to its size"
        problems.error(kind, _label(record, what), "Encode it again.")
    return [record for record in records if id(record) not in broken] if broken else records


def inside(box: Sequence[float], image: ImageRecord) -> list[float]:
    left, top = max(box[0], 0), max(box[1], 0)
    right, bottom = min(box[0] + box[2], image.width), min(box[1] + box[3], image.height)
    return [left, top, max(right - left, 0), max(bottom - top, 0)]


def _label(record: Record, what: str = "annotations") -> str:
    key = record["id"] if isinstance(record["id"], Position) else repr(record["id"])
    return f"{what.removesuffix('s')} {key} (image {record.get('image_id')!r})"


def _usable_box(record: Record, problems: Problems) -> list[float] | None:
    box = record["bbox"]
    if box and box[2] >= 1 and box[3] >= 1:
        return box
    if box and (box[2] < 0 or box[3] < 0):
        remedy = "They are read as drawn from the opposite corner."
        problems.warn("boxes with a negative side", _label(record), remedy)
        box = [box[0] + min(box[2], 0), box[1] + min(box[3], 0), abs(box[2]), abs(box[3])]
    if not (box and box[2] and box[3]) and record["segmentation"]:
        box = masks.box_of(record["segmentation"])
    if not (box[2] and box[3]):
        problems.warn("boxes with no area", _label(record), "They are left out; redraw them.")
        return None
    if min(box[2:]) < 1:
        remedy = "They are scored, but not trained on."
        problems.warn("boxes under a pixel wide or high", _label(record), remedy)
    return box


def _crosses_edge(box: list[float], image: ImageRecord) -> bool:
    width, height = image.width, image.height
    if not (width and height):
        return False
    x, y = box[0], box[1]
    if x < 0 or y < 0 or x + box[2] > width or y + box[3] > height:
        overshoot = max(-x, -y, x + box[2] - width, y + box[3] - height)
        return overshoot > _EDGE_SLACK or min(inside(box, image)[2:]) <= 0
    return False


def _area(record: Record, image: ImageRecord) -> float:
    mask: masks.Mask | None = record["segmentation"]
    box_area = float(record["bbox"][2] * record["bbox"][3])
    if mask is None:
        return box_area
    is_sized = image.height and image.width
    size = (image.height, image.width) if is_sized else masks.canvas_of(mask)
    return float(rle.area(masks.to_rle(mask, *size))) or box_area


def _check_box_format(
    boxes: list[list[float]], crossing: int, images: dict[Id, ImageRecord], problems: Problems
) -> None:
    """Other formats' boxes are four numbers too, and would train in silence."""
    remedy = "Convert them to COCO's [x, y, width, height], in pixels."
    if boxes and all(max(box) <= 1 for box in boxes):
        problems.error("boxes that look like fractions", f"all, such as {boxes[0]}", remedy)
    elif crossing >= max(_SUSPECT_FRACTION * len(boxes), _MIN_SUSPECTS):
        widest = max(image.width for image in images.values())
        highest = max(image.height for image in images.values())
        if all(0 <= x < a <= widest + 1 and 0 <= y < b <= highest + 1 for x, y, a, b in boxes):
            example = f"all, such as {boxes[0]}; {crossing} would cross the edge"
            problems.error("boxes that look like [left, top, right, bottom]", example, remedy)
