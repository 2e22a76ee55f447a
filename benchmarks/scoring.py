"""Time `eval` against pycocotools on a generated set of LVIS's size, each in a new process."""

import json
import os
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np

from swin_det.evaluation.coco import FIGURES

_PEER = """
import contextlib, json, sys
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
with contextlib.redirect_stdout(None):
    truth = COCO(sys.argv[1])
    run = COCOeval(truth, truth.loadRes(sys.argv[2]), "bbox")
    run.evaluate(), run.accumulate(), run.summarize()
print(json.dumps(run.stats.tolist()))
"""
_OBJECTS = 12  # in an image


def write_set(folder: Path, images: int, classes: int, detections: int) -> list[str]:
    """Return the labels' and the results' files. Each object is found once."""
    random, found = np.random.default_rng(0), []
    labels: list[dict[str, object]] = []
    for image in range(1, images + 1):
        boxes = np.hstack(
            [random.uniform(0, 300, (detections, 2)), random.uniform(10, 170, (detections, 2))]
        )
        for place, (box, category) in enumerate(
            zip(boxes, random.integers(classes, size=detections), strict=True)
        ):
            ids = dict(image_id=image, category_id=int(category) + 1)
            if place < _OBJECTS:
                shape = dict(bbox=box.tolist(), area=box[2] * box[3], iscrowd=0)
                labels.append(ids | shape | dict(id=len(labels) + 1))
            moved = np.abs(box + random.normal(0, 4, 4)).round(2)
            found.append(ids | dict(bbox=moved.tolist(), score=random.random()))
    contents = dict(
        info={},
        images=[
            dict(id=n, file_name=f"{n}.jpg", width=640, height=480) for n in range(1, images + 1)
        ],
        categories=[dict(id=n, name=f"class {n}") for n in range(1, classes + 1)],
        annotations=labels,
    )
    (folder / "truth.json").write_text(json.dumps(contents))
    (folder / "found.json").write_text(json.dumps(found))
    return [str(folder / "truth.json"), str(folder / "found.json")]


def measured(name: str, arguments: list[str]) -> bytes:
    start = perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE)
    assert process.stdout is not None
    output, usage = process.stdout.read(), os.wait4(process.pid, 0)[2]
    print(f"{name}: {perf_counter() - start:.1f} s, {usage.ru_maxrss / 2**20:.2f} GiB", flush=True)
    return output


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.scoring", description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--classes", type=int, default=1203)
    parser.add_argument("--detections", type=int, default=100, help="in an image")
    with TemporaryDirectory() as folder:
        files = write_set(Path(folder), **vars(parser.parse_args()))
        ours = json.loads(measured("swin-det eval", ["-m", "swin_det", "eval", *files, "--json"]))
        theirs = json.loads(measured("pycocotools", ["-c", _PEER, *files]))
    differences = [
        abs(ours[f"coco/bbox_{key}"] - n) for key, n in zip(FIGURES, theirs, strict=True)
    ]
    print(f"The twelve figures differ by at most {max(differences):.1g}.")


if __name__ == "__main__":
    main()
