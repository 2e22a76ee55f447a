"""The mark that `predict --save` gives an image's labels. It holds until somebody edits them."""

import json
from collections.abc import Iterable
from hashlib import sha256

from swin_det.data.values import Record

KEY = "swin_det_prediction"  # in a labelme file, and in an image's record in a COCO file
YOLO_MARKS = "predictions.sha256"  # beside data.yaml, with one mark a line
_FIELDS = ("label", "points", "category_id", "bbox", "segmentation")


def mark_of_records(records: Iterable[Record]) -> str:
    """Return the mark of labelme's shapes or of COCO's annotations, however they are laid out."""
    text = json.dumps([[record.get(field) for field in _FIELDS] for record in records])
    return _digest(repr(json.loads(text, parse_int=float)))


def mark_of_text(file_name: str, text: str) -> str:
    return _digest(" ".join([file_name, *text.split()]))


def _digest(text: str) -> str:
    return sha256(text.encode(errors="replace")).hexdigest()[:16]
