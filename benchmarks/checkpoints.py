"""Time two trained detectors on the same photos, from decoded pixels to boxes and masks."""

from argparse import ArgumentParser
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from benchmarks.timing import Run, in_turn, speed_up
from swin_det import Detector


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.checkpoints", description=__doc__)
    parser.add_argument("ours")
    parser.add_argument("peer")
    parser.add_argument("photos", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    photos = [np.array(Image.open(file).convert("RGB")) for file in args.photos]

    def predict_all(detector: Detector, _round: int) -> None:
        for photo in photos:
            detector.predict(photo)

    runs: dict[str, Run] = {
        name: partial(predict_all, Detector.load(getattr(args, name))) for name in ("ours", "peer")
    }
    times = in_turn(runs, args.rounds)
    for name, seconds in times.items():
        print(f"{name}: {1000 * median(seconds) / len(photos):.0f} ms a photo")
    print(speed_up(times["ours"], times["peer"]))


if __name__ == "__main__":
    main()
