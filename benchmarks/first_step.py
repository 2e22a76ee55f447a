"""Time `train` up to its first step on generated 640x480 JPEGs, without and with its cache."""

import json
import os
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
from PIL import Image

_UP_TO_FIRST_STEP = """
import os, sys, swin_det, swin_det.engine.console as console
console.ProgressHook.before_train_iter = lambda *_, **__: os._exit(0)
options = {"train_dataloader.num_workers": 0, "train_dataloader.persistent_workers": False}
swin_det.train("demo", data=sys.argv[1], work_dir=sys.argv[2], cfg_options=options)
"""


def write_set(folder: Path, count: int) -> None:
    """Write crops of one large texture, with four boxes each and no validation split."""
    random, images, labels = np.random.default_rng(0), [], []
    coarse = Image.fromarray(random.integers(256, size=(300, 300, 3), dtype=np.uint8))
    texture = np.asarray(coarse.resize((12000, 12000)))
    folder.mkdir(parents=True)
    for key in range(count):
        top, left = random.integers(11000, size=2)
        Image.fromarray(texture[top : top + 480, left : left + 640]).save(folder / f"{key}.jpg")
        images.append(dict(id=key, file_name=f"{key}.jpg", width=640, height=480))
        for box in random.uniform(20, 230, (4, 4)).round(1).tolist():
            labels.append(dict(image_id=key, category_id=1, bbox=box))
    contents = dict(images=images, annotations=labels, categories=[dict(id=1, name="thing")])
    (folder / "annotations.json").write_text(json.dumps(contents))


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.first_step", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the set is, or is to be written")
    parser.add_argument("--images", type=int, default=10_000)
    args = parser.parse_args()
    if not args.folder.exists():
        write_set(args.folder, args.images)
    with TemporaryDirectory() as scratch:
        for name in ("The first run", "A later run"):
            command = [sys.executable, "-c", _UP_TO_FIRST_STEP, args.folder, f"{scratch}/run"]
            start, cache = perf_counter(), dict(XDG_CACHE_HOME=scratch)
            subprocess.run(command, env=os.environ | cache, check=True, stdout=subprocess.DEVNULL)
            print(f"{name}: {perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
