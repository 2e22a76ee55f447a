"""Draw boxes, masks and names over an image."""

from collections.abc import Iterable, Sequence
from colorsys import hsv_to_rgb
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from swin_det.data.annotations import Annotations
from swin_det.data.images import read_for_display
from swin_det.data.patches import Patch
from swin_det.data.values import Record
from swin_det.reporting.fonts import drawable

_MASK_OPACITY = 110  # of 255
_GOLDEN_RATIO = 0.618  # spreads any number of hues evenly
_font = cache(ImageFont.truetype)


class Shape(NamedTuple):
    box: Sequence[float]  # left, top, right, bottom
    label: int
    name: str
    note: str = ""  # a score, or "crowd"
    patch: np.ndarray | None = None  # [h, w] bool: the mask, from `corner` on
    corner: tuple[int, int] = (0, 0)  # x, y


def colour_of(label: int) -> tuple[int, ...]:
    hue = (0.3 + label * _GOLDEN_RATIO) % 1
    return tuple(round(255 * part) for part in hsv_to_rgb(hue, 0.75, 1))


def draw_shapes(
    pixels: np.ndarray, shapes: Iterable[Shape], long_side: int | None = None
) -> Image.Image:
    """`pixels` is [H, W, 3] RGB. With `long_side`, text is drawn after resizing, to be legible."""
    picture = Image.fromarray(pixels)
    outlines = []  # without their masks, of which one at a time is enough
    for shape in shapes:
        outlines.append(shape._replace(patch=None))
        if shape.patch is not None and shape.patch.size:
            opacity = Image.fromarray(shape.patch.astype(np.uint8) * np.uint8(_MASK_OPACITY))
            picture.paste(colour_of(shape.label), shape.corner, opacity)
    scale = long_side / max(picture.size) if long_side else 1
    picture = picture.resize([max(round(side * scale), 1) for side in picture.size])

    text_size = min(max(max(picture.size) // 50, 10), 28)
    draw = ImageDraw.Draw(picture)
    for shape in outlines:
        box = [side * scale for side in shape.box]
        draw.rectangle(box, outline=colour_of(shape.label), width=text_size // 7)
    for shape in reversed(outlines):  # the best score comes first, and ends on top
        name, file = drawable(shape.name, shape.label)
        text, font = f"{name} {shape.note}".strip(), _font(file, text_size)
        _, _, width, height = font.getbbox(text)
        x = max(min(shape.box[0] * scale, picture.width - width - 2), 0)
        y = max(shape.box[1] * scale - height - 1, 0)
        draw.rectangle((x, y, x + width + 2, y + height + 1), colour_of(shape.label))
        draw.text((x + 1, y), text, "black", font)
    return picture


def draw_records(
    truth: Annotations,
    classes: Sequence[str],
    image: Record,
    panels: Sequence[Sequence[Record]],
    long_side: int | None = None,
) -> Image.Image:
    """The image once for each panel of COCO labels or detections, side by side."""
    pixels = read_for_display(image)
    label_of = {key: label for label, key in enumerate(truth.category_ids(classes))}

    def shape(record: Record) -> Shape:
        x, y, width, height = record["bbox"]
        label = label_of[record["category_id"]]
        note = f"{record['score']:.2f}" if "iscrowd" not in record else "crowd" * record["iscrowd"]
        outline = Shape((x, y, x + width, y + height), label, classes[label], note)
        if not record["segmentation"]:
            return outline
        patch = Patch.decode(record["segmentation"], *pixels.shape[:2])
        return outline._replace(patch=patch.pixels, corner=(patch.left, patch.top))

    shapes = [(shape(r) for r in panel if r["category_id"] in label_of) for panel in panels]
    pictures = [draw_shapes(pixels, each, long_side) for each in shapes]
    joined = np.hstack([np.asarray(picture) for picture in pictures])
    joined[:, pictures[0].width :: pictures[0].width] = 255  # a line between the panels
    return Image.fromarray(joined)
