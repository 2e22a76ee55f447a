"""Time trained detectors in turn on the same photos, from decoded pixels to boxes and masks."""

from argparse import ArgumentParser
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from PIL import Image

from benchmarks.timing import Run, in_turn, speed_up
from swin_det import Detector
from swin_det.devices import describe_processor


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.checkpoints", description=__doc__)
    text = "checkpoints or exported files, as FILE or FILE#RUNTIME; the first is the peer"
    parser.add_argument("models", nargs="+", help=text)
    parser.add_argument("--photos", nargs="+", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    photos = [np.array(Image.open(file).convert("RGB")) for file in args.photos]

    def predict_all(detector: Detector, _round: int) -> None:
        for photo in photos:
            detector.predict(photo)

    runs: dict[str, Run] = {}
    for model in args.models:
        file, _, runtime = model.partition("#")
        runs[model] = partial(
            predict_all, Detector.load(file, device="cpu", runtime=runtime or None)
        )
    times = in_turn(runs, args.rounds)
    print(describe_processor(torch.device("cpu")))
    for name, seconds in times.items():
        ratio = speed_up(seconds, times[args.models[0]])
        print(f"{name}: {1000 * median(seconds) / len(photos):.0f} ms a photo, {ratio}")


if __name__ == "__main__":
    main()
