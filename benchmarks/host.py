"""Time the host's share of `predict`, with the model replaced by its recorded answers.

It needs no GPU. The photos are 640x480 JPEGs, or a video's frames, with ten masks each.
"""

from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import av
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from swin_det.choices import Plan
from swin_det.config.loading import load_config
from swin_det.data.media.frames import Frame
from swin_det.data.media.video import VideoWriter
from swin_det.devices import describe_processor
from swin_det.inference.detections import Detections
from swin_det.inference.overlap import Threads, cores_at_hand
from swin_det.inference.predict import predict
from swin_det.inference.torch_predictor.batched import BatchedHeads
from swin_det.inference.torch_predictor.predictor import predictor_of
from swin_det.inference.torch_predictor.saved_model import model_of

SIZE, OBJECTS = (640, 480), 10
_MASK_SIDE, _SCALE = 28, 800 / 480


def recorded_rows() -> Tensor:
    """Return one image's answer, as the batched heads give it: discs of 30 to 250 pixels."""
    generator = torch.Generator().manual_seed(0)
    sides = 30 + torch.rand(OBJECTS, 2, generator=generator) ** 2 * 220
    corners = torch.rand(OBJECTS, 2, generator=generator) * (torch.tensor(SIZE) - sides)
    boxes = torch.cat([corners, corners + sides], 1) * _SCALE
    cells = torch.linspace(-1, 1, _MASK_SIDE)
    disc = (8 * (0.9 - torch.hypot(cells, cells[:, None]))).sigmoid().flatten()
    scores, labels = torch.linspace(0.99, 0.5, OBJECTS), torch.arange(OBJECTS)
    return torch.cat([boxes, scores[:, None], labels[:, None], disc.expand(OBJECTS, -1)], 1)


def write_inputs(folder: Path, count: int, photo: Path | None) -> dict[str, Path]:
    """Return a folder of photos and a video, which show one picture as it slides by."""
    noise = np.random.default_rng(0).integers(256, size=(120, 160, 3), dtype=np.uint8)
    picture = Image.open(photo).convert("RGB") if photo else Image.fromarray(noise)
    pixels, step = np.asarray(picture.resize(SIZE)), Fraction(1, 25)
    inputs = dict(folder=folder / "photos", video=folder / "video.mp4")
    inputs["folder"].mkdir()
    # Our own mark would make the video a drawn copy, which `predict` refuses.
    with av.open(inputs["video"], "w") as container:
        video = VideoWriter(container)
        for number in range(count):
            frame = np.roll(pixels, number, 1)
            Image.fromarray(frame).save(inputs["folder"] / f"{number:05}.jpg", quality=90)
            video.write(Frame(frame, number * step, step, number))
        video.encode(None)
    return inputs


@contextmanager
def with_recorded_answers(draws: bool) -> Iterator[None]:
    """Within, `predict` runs Mask R-CNN's host side as it does beside a GPU."""
    saved = model_of(load_config("mask_rcnn_swin_t"), Plan(), None, "mask_rcnn_swin_t")
    rows, threads = recorded_rows(), Threads.suiting("cuda", cores_at_hand())

    def answer(heads: BatchedHeads, images: Any, *_: Any) -> Tensor:
        return rows.expand(len(images.pixels), -1, -1)

    with ExitStack() as stack:
        loaded = predictor_of(saved, torch.device("cpu"), execution="batched")
        stack.enter_context(patch("swin_det.inference.predict.load_predictor", return_value=loaded))
        stack.enter_context(patch.object(BatchedHeads, "run", answer))
        stack.enter_context(patch.object(Threads, "suiting", lambda *_: threads))
        if not draws:
            stack.enter_context(patch.object(Detections, "draw", lambda _, pixels: pixels))
            stack.enter_context(patch("swin_det.inference.job.save_drawn", lambda *_: None))
            stack.enter_context(patch("swin_det.data.media.video.VideoWriter.write", lambda *_: 0))
        yield


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument("--photo", type=Path, help="the picture to use; default: smooth noise")
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(describe_processor(torch.device("cpu")))
    with TemporaryDirectory() as folder:
        inputs = write_inputs(Path(folder), args.images, args.photo)
        for draws in (False, True):
            with with_recorded_answers(draws):
                for kind, source in inputs.items():
                    outs = (Path(folder, f"{kind}{draws}{n}") for n in range(args.rounds))
                    runs = [
                        predict("", [source], out, batch_size=4, execution="batched")
                        for out in outs
                    ]
                    each = median(1000 * run.seconds / run.images for run in runs)
                    print(f"{kind}, drawing {'on' if draws else 'off'}: {each:.1f} ms an image")


if __name__ == "__main__":
    main()
