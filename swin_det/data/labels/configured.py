"""The labels that a run's dumped config names, for mmdet's own tools, which read no record."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from swin_det.data.labels.annotations import Annotations
from swin_det.data.labels.division import Division, Rule
from swin_det.data.labels.earlier_holdout import Part, divide
from swin_det.data.labels.splits import Location, read_files, sets_in_config
from swin_det.data.values import read_json


def read_union(
    sets: Sequence[Any], split_file: str | None, part: Part | None = None
) -> Annotations:
    """Read joined sets, or one part of them. A config with no `split_file` is of version 0.1."""
    joined = sets_in_config(sets)
    place = Location(*joined[0][0][:2], "train", sets=joined)
    rule = Rule(holds_out=False) if split_file else Rule(seen=None)
    split = Division([place], [], read_files([place]), rule).split(place, part or "train")
    if part is None:
        return split.whole_file
    return listed_part(split.whole_file, split_file, part) if split_file else split.annotations


def read_part(
    whole: Annotations, split_file: str | None, part: Part, covers_classes: bool
) -> Annotations:
    return (
        listed_part(whole, split_file, part) if split_file else divide(whole, covers_classes)[part]
    )


def listed_part(
    whole: Annotations, split_file: str, key: str, is_excluded: bool = False
) -> Annotations:
    """Return the images that a run's `split.json` lists under this key, or else all the others."""
    names = set(read_json(Path(split_file))[key])
    return whole.only(
        {image.id for image in whole.images if (image.file_name in names) != is_excluded}
    )
