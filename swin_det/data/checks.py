"""Find, before the first step, what would stop a run half way or misplace its labels."""

from collections import defaultdict
from pathlib import Path

from PIL import ExifTags, Image

from swin_det.data.annotations import Annotations, refuse_problems

_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap the sides


def check_split(annotations: Annotations, photos: Path, needs_masks: bool) -> None:
    """Reads the photos' headers only."""
    problems: dict[str, list[object]] = defaultdict(list)
    for image in annotations.images:
        name, stated = image["file_name"], (image["width"], image["height"])
        try:
            found = _upright_size(photos / name)
        except FileNotFoundError:
            problems[f"photos that are not in {photos}"].append(repr(name))
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            problems["photos that cannot be read"].append(f"{name!r} ({error})")
        else:
            if found != stated:
                problems["photos of another size than the file states"].append(
                    f"{name!r} (is {found[0]}x{found[1]}, stated {stated[0]}x{stated[1]})"
                )
    if needs_masks:
        problems["annotations with no 'segmentation', which a mask model needs"] = [
            f"id {instance['source_id']!r}"
            for instance in annotations.instances
            if not instance.get("segmentation")
        ]
    refuse_problems(annotations.path, problems)


def _upright_size(path: Path) -> tuple[int, int]:
    """Width and height as mmdet will load the photo, which is after its EXIF rotation."""
    with Image.open(path) as photo:
        # Without EXIF in its header, Pillow would decode a whole PNG to look further.
        exif = photo.getexif() if "exif" in photo.info else {}
        turned = exif.get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        return (photo.height, photo.width) if turned else photo.size
