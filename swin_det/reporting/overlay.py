"""Draw boxes, masks and names over an image."""

from collections.abc import Iterable, Mapping, Sequence
from colorsys import hsv_to_rgb
from functools import cache, lru_cache
from math import ceil
from typing import NamedTuple

import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.data.geometry.objects import Annotation
from swin_det.data.labels.annotations import Annotations
from swin_det.data.media.bit_depth import ValueRange
from swin_det.data.media.images import ImageRecord, read_for_display
from swin_det.errors import printable

Colour = tuple[int, ...]

_MASK_OPACITY = 110  # of 255
_GOLDEN_RATIO = 0.618  # spreads any number of hues evenly
_HUE_JITTER, _SHADES = 0.16, 5  # among the objects of one class
_MISTAKE: Colour = (235, 20, 20)
_RIGHT_HUES = (0.22, 0.58)  # green to blue, well clear of a mistake's red
_GAP = 4  # pixels between pictures
_MAX_NAME_LENGTH, _MAX_KEPT_TEXTS = 28, 4096
_font = cache(ImageFont.truetype)


class Shape(NamedTuple):
    box: Sequence[float]  # left, top, right, bottom
    label: int
    name: str
    note: str = ""  # a score, or "crowd"
    mask: CroppedMask | None = None
    mistake: str = ""  # such as "missed"


@cache
def drawable(name: str, label: int) -> tuple[str, str]:
    """The text, and the file of matplotlib's default font. Where that font lacks the name's script,
    the text is "#" and the class's number, from 1, in place of empty boxes."""
    text, file = printable(name), font_manager.findfont(font_manager.FontProperties())
    text = text if len(text) <= _MAX_NAME_LENGTH else f"{text[: _MAX_NAME_LENGTH - 3]}..."
    has_glyphs = all(map(font_manager.get_font(file).get_char_index, map(ord, text)))
    return text if has_glyphs else f"#{label + 1}", str(file)


def _colour(shape: Shape, index: int, reserves_red: bool) -> Colour:
    """A class has a hue, and its objects take turns through the shades around it."""
    if shape.mistake:
        return _MISTAKE
    shade = (index * 2 + 2) % _SHADES / (_SHADES - 1) - 0.5
    hue = (0.3 + shape.label * _GOLDEN_RATIO) % 1
    hue = float(np.interp(hue, (0, 1), _RIGHT_HUES)) if reserves_red else hue
    parts = hsv_to_rgb((hue + _HUE_JITTER * shade) % 1, 0.75 - 0.2 * (index % 2), 1)
    return tuple(round(255 * part) for part in parts)


def _opacity(mask: np.ndarray, edge: int) -> Image.Image:
    """A mask is a tint within a solid line, which parts it from its neighbours."""
    inner, far, middle = np.zeros_like(mask), 2 * edge, slice(edge, -edge)
    if min(mask.shape) > far:
        upright = mask[middle, middle] & mask[far:, middle] & mask[:-far, middle]
        inner[middle, middle] = upright & mask[middle, far:] & mask[middle, :-far]
    return Image.fromarray(mask * np.uint8(255) - inner * np.uint8(255 - _MASK_OPACITY))


@lru_cache(_MAX_KEPT_TEXTS)
def _lettering(text: str, file: str, size: int) -> Image.Image:
    """Return the text's opacity. Rendering it takes longer than drawing a mask."""
    _, _, width, height = (font := _font(file, size)).getbbox(text)
    letters = Image.new("L", (int(width), int(height)))
    ImageDraw.Draw(letters).text((0, 0), text, 255, font)
    return letters


def draw_shapes(
    pixels: np.ndarray,
    shapes: Iterable[Shape],
    long_side: int | None = None,
    reserves_red: bool = False,
) -> Image.Image:
    """`pixels` is [H, W, 3] RGB. With `long_side`, text is drawn after resizing, to be legible."""
    picture = Image.fromarray(pixels)
    outlines = []  # without their masks, of which one at a time is enough
    for index, shape in enumerate(shapes):
        outlines.append((shape._replace(mask=None), colour := _colour(shape, index, reserves_red)))
        if shape.mask is not None and shape.mask.pixels.size:
            opacity = _opacity(shape.mask.pixels, ceil(max(picture.size) / 500))
            picture.paste(colour, shape.mask.box[:2], opacity)
    scale = long_side / max(picture.size) if long_side else 1
    if scale != 1:
        picture = picture.resize([max(round(side * scale), 1) for side in picture.size])

    text_size = min(max(max(picture.size) // 50, 10), 28)
    draw = ImageDraw.Draw(picture)
    # Mistakes end on top, and below them the best scores, which come first.
    outlines = sorted(reversed(outlines), key=lambda each: bool(each[0].mistake))
    for shape, colour in outlines:
        box = [side * scale for side in shape.box]
        draw.rectangle(box, outline=colour, width=text_size // 7 + bool(shape.mistake))
    for shape, colour in outlines:
        name, file = drawable(shape.name, shape.label)
        text = f"{name} {shape.note}".strip()
        if shape.mistake:
            text = f"{shape.mistake}: {text}"
        width, height = (letters := _lettering(text, file, text_size)).size
        x = max(min(shape.box[0] * scale, picture.width - width - 2), 0)
        y = max(shape.box[1] * scale - height - 1, 0)
        draw.rectangle((x, y, x + width + 2, y + height + 1), colour)
        picture.paste("white" if shape.mistake else "black", (int(x) + 1, int(y)), letters)
    return picture


def in_grid(pictures: Sequence[Image.Image], columns: int) -> Image.Image:
    across, down = (max(sides) + _GAP for sides in zip(*(p.size for p in pictures), strict=True))
    size = across * min(columns, len(pictures)), down * ceil(len(pictures) / columns)
    grid = Image.new("RGB", (size[0] - _GAP, size[1] - _GAP), "white")
    for index, picture in enumerate(pictures):
        grid.paste(picture, (index % columns * across, index // columns * down))
    return grid


def draw_records(
    truth: Annotations,
    classes: Sequence[str],
    image: ImageRecord,
    labelled: Sequence[Annotation],
    detected: Sequence[Annotation] | None = None,
    *,
    long_side: int | None = None,
    verdicts: Mapping[int, str] | None = None,
    value_range: ValueRange | None = None,
) -> Image.Image:
    """Draw an image's labels and, beside them, any detections. See `Mistakes.verdicts`."""
    pixels = read_for_display(image, value_range)
    label_of = {key: label for label, key in enumerate(truth.category_ids(classes))}

    def shape(item: Annotation, note: str) -> Shape:
        x, y, width, height = item.bbox
        label, mask = label_of[item.category_id], None
        if item.segmentation:
            mask = CroppedMask.decode(item.segmentation, *pixels.shape[:2])
        mistake = (verdicts or {}).get(id(item), "")
        return Shape((x, y, x + width, y + height), label, classes[label], note, mask, mistake)

    panels = [(shape(item, "crowd" if item.iscrowd else "") for item in labelled)]
    if detected is not None:
        panels.append(shape(item, f"{item.score:.2f}") for item in detected)
    reserves_red = verdicts is not None
    return _side_by_side([draw_shapes(pixels, each, long_side, reserves_red) for each in panels])


def _side_by_side(pictures: Sequence[Image.Image]) -> Image.Image:
    joined = np.hstack([np.asarray(picture) for picture in pictures])
    joined[:, pictures[0].width :: pictures[0].width] = 255  # a line between the panels
    return Image.fromarray(joined)
