"""Train the demo's model on its shapes as 12-bit images, or as small objects in large ones."""

import json
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from swin_det import train
from swin_det.data.shapes import SIDE, write_shapes

_LARGE_SIDE, _PICTURES_IN_ONE = 4000, 40


def as_twelve_bits(folder: Path) -> None:
    for file in folder.glob("*/*.png"):
        tifffile.imwrite(file, np.asarray(Image.open(file)) * np.uint16(16))


def scattered_over_large_images(folder: Path) -> None:
    random, cells = np.random.default_rng(0), _LARGE_SIDE // SIDE
    for split in ("train", "val"):
        file = folder / "annotations" / f"instances_{split}.json"
        contents: dict[str, Any] = json.loads(file.read_bytes())
        small, contents["images"], places = contents["images"], [], {}
        for first in range(0, len(small), _PICTURES_IN_ONE):
            canvas = random.integers(31, 60, (_LARGE_SIDE, _LARGE_SIDE, 3), np.uint8)
            chosen = random.choice(cells**2, _PICTURES_IN_ONE, replace=False)
            for image, cell in zip(small[first:], chosen.tolist(), strict=False):
                y, x = (SIDE * side for side in divmod(cell, cells))
                canvas[y : y + SIDE, x : x + SIDE] = Image.open(folder / split / image["file_name"])
                places[image["id"]] = first, x, y
            tifffile.imwrite(folder / split / f"{first}.tif", canvas)
            contents["images"].append(dict(id=first, file_name=f"{first}.tif"))
        for item in contents["annotations"]:
            item["image_id"], x, y = places[item["image_id"]]
            item["bbox"] = np.add(item["bbox"], (x, y, 0, 0)).tolist()
            moved = np.add(np.reshape(item["segmentation"], (-1, 2)), (x, y))
            item["segmentation"] = [moved.ravel().tolist()]
        file.write_text(json.dumps(contents))


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.hard_shapes", description=__doc__)
    parser.add_argument("kind", choices=["12-bit", "large"])
    is_large = parser.parse_args().kind == "large"
    with TemporaryDirectory() as scratch:
        write_shapes(data := Path(scratch, "data"), 320, 40)
        (scattered_over_large_images if is_large else as_twelve_bits)(data)
        options: Any = dict(tile=SIDE, epochs=2) if is_large else {}
        scores = train("demo", data=data, seed=0, work_dir=Path(scratch, "run"), **options)
    print({key: scores[f"coco/{key}"] for key in ("bbox_mAP", "segm_mAP", "segm_mAP_50")})


if __name__ == "__main__":
    main()
