"""Tell whether detections' boxes are in another form than COCO's, by how they fit the labels."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from pycocotools import mask as rle

from swin_det.data.geometry.objects import Annotation
from swin_det.data.labels.annotations import Annotations

_SAMPLED_IMAGES, _MIN_HITS, _MIN_SHARE = 200, 2, 0.25


def _from_centres(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, 2:]])


def _from_corners(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


_IN_PIXELS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "[left, top, width, height]": lambda boxes: boxes,
    "centres, [x, y, width, height]": _from_centres,
    "corners, [left, top, right, bottom]": _from_corners,
    "corners, [top, left, bottom, right]": lambda boxes: _from_corners(boxes[:, [1, 0, 3, 2]]),
}
# Each form's name, its conversion, and whether it is in shares of the image
_FORMS = [(name, convert, False) for name, convert in _IN_PIXELS.items()]
_FORMS += [(f"{name}, in shares of the image", f, True) for name, f in _IN_PIXELS.items()]


def count_hits(found: Sequence[Annotation], truth: Annotations) -> list[int]:
    """Return, for each form, how many labels of some images have a detection at an IoU of 0.5.
    COCO's form is the first. A last number is how many could have one."""
    boxes = defaultdict(list)
    for item in found:
        if item.bbox:
            boxes[item.image_id].append(item)
    labels, hits = truth.by_image(), np.zeros(len(_FORMS) + 1, int)
    images = [image for image in truth.images if boxes.get(image.id) and labels[image.id]]
    for image in images[:_SAMPLED_IMAGES]:
        own, wanted = boxes[image.id], labels[image.id]
        stated, right = (np.array([each.bbox for each in items], float) for items in (own, wanted))
        is_same_class = [[a.category_id == b.category_id for b in wanted] for a in own]
        sides = np.array([image.width, image.height] * 2)
        for number, (_, convert, is_shares) in enumerate(_FORMS):
            read = convert(stated) * (sides if is_shares else 1)
            is_near = rle.iou(read, right, [0] * len(right)) >= 0.5
            hits[number] += (is_near & is_same_class).any(0).sum()
        hits[-1] += min(len(own), len(wanted))
    return hits.tolist()


def likely_box_form(found: Sequence[Annotation], truth: Annotations) -> str | None:
    """Return the name of another form, if far more labels are found when boxes are read so."""
    *hits, possible = count_hits(found, truth)
    most = max(hits)
    if most > 2 * hits[0] and most >= max(_MIN_HITS, _MIN_SHARE * possible):
        return _FORMS[hits.index(most)][0]
    return None
