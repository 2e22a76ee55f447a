"""Find the annotation file and the photos of a split in a data folder."""

from pathlib import Path
from typing import Literal, NamedTuple

from swin_det.errors import InputError

SplitName = Literal["train", "val"]


class Split(NamedTuple):
    annotations: Path
    photos: Path


def find_split(folder: Path, name: SplitName) -> Split:
    """Find `annotations/instances_<split>.json` beside a photo folder `<split>/`, where the
    split is `name` and any suffix: COCO's `train2017`, or plain `train`."""
    if not folder.is_dir():
        raise InputError(f"The data folder {folder.absolute()} does not exist. Check --data.")
    files = sorted((folder.absolute() / "annotations").glob(f"instances_{name}*.json"))
    splits = [Split(f, f.parents[1] / f.stem.removeprefix("instances_")) for f in files]
    complete = [split for split in splits if split.photos.is_dir()]
    if len(complete) == 1:
        return complete[0]
    if complete:
        raise InputError(
            f"{folder} has several {name} splits: "
            f"{', '.join(split.annotations.name for split in complete)}. Keep one in the folder, "
            "or name the one you want in a config and leave out --data."
        )
    if splits:
        raise InputError(
            f"The photos of {splits[0].annotations} should be in {splits[0].photos}, which is "
            "not a folder. Move or link them there."
        )
    raise InputError(
        f"{folder} has no {name} split. Expected annotations/instances_{name}.json with its "
        f"photos in {name}/, or annotations/instances_{name}2017.json with {name}2017/."
    )
