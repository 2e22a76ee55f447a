"""Time and memory of reading a COCO file, beside pycocotools: python -m benchmarks.annotations"""

import json
import os
import resource
import subprocess
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from pycocotools.coco import COCO

from swin_det.data.labels.annotations import read_annotations
from swin_det.data.labels.source import DataSource
from swin_det.data.labels.summary import check

_SETS = ((12_000, 87_000), (118_000, 860_000))  # images and instances; the second is COCO's
_POINTS, _CLASSES, _ROUNDS, _LINKS_A_FILE = 27, 80, 2, 50_000
_READERS = dict(
    pycocotools=COCO, reader=read_annotations, check=lambda file: check(DataSource(file))
)


def write_set(folder: Path, count: int, instances: int) -> Path:
    (folder / "images").mkdir()
    paths = [folder / "images" / f"{number:012}.jpg" for number in range(count)]
    for number, path in enumerate(paths):
        if number % _LINKS_A_FILE:
            os.link(paths[number - 1], path)
        else:
            Image.new("RGB", (640, 480)).save(path)
    random = np.random.default_rng(0)
    polygons = (
        random.uniform(0, 300, (instances, 1)) + random.uniform(0, 99, (instances, 2 * _POINTS))
    ).round(2)
    labels = [
        dict(segmentation=[polygon], area=5000.5, iscrowd=0, image_id=number % count)
        | dict(bbox=[*polygon[:2], 70.5, 70.5], category_id=number % _CLASSES, id=number)
        for number, polygon in enumerate(polygons.tolist())
    ]
    images = [
        dict(id=n, file_name=path.name, width=640, height=480) for n, path in enumerate(paths)
    ]
    categories = [dict(id=number, name=str(number)) for number in range(_CLASSES)]
    file = folder / "instances.json"
    file.write_text(json.dumps(dict(images=images, annotations=labels, categories=categories)))
    return file


def measure(reader: str, file: str) -> None:
    """In a process of its own, for a clean peak."""
    before, start = _peak_mib(), time.perf_counter()
    with redirect_stdout(sys.stderr):
        kept = _READERS[reader](Path(file))  # noqa: F841 (freeing it is no part of the time)
    print(time.perf_counter() - start, _peak_mib() - before, flush=True)
    os._exit(0)


def _peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _in_a_process(*arguments: object) -> list[float]:
    command = [sys.executable, "-m", "benchmarks.annotations", *map(str, arguments)]
    return list(map(float, subprocess.run(command, check=True, capture_output=True).stdout.split()))


def main() -> None:
    print(
        "| Images | Instances | Reader | Seconds | To pycocotools | Peak MiB |\n" + "|---" * 6 + "|"
    )
    for count, instances in _SETS:
        with TemporaryDirectory() as folder:
            _in_a_process("write", folder, count, instances)  # a child inherits its parent's peak
            file = Path(folder, "instances.json")
            rounds = [
                {name: _in_a_process(name, file) for name in _READERS} for _ in range(_ROUNDS)
            ]
        for name in _READERS:
            seconds, mib = np.median([each[name] for each in rounds], axis=0)
            ratio = median(each[name][0] / each["pycocotools"][0] for each in rounds)
            print(
                f"| {count:,} | {instances:,} | {name} | {seconds:.1f} | {ratio:.2f} | {mib:.0f} |"
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["write"]:
        write_set(Path(sys.argv[2]), *map(int, sys.argv[3:]))
    elif sys.argv[1:]:
        measure(*sys.argv[1:])
    else:
        main()
