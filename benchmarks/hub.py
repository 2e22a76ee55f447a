"""Time a picture to its objects against transformers, for its three kinds of Swin detector.

The weights are seeded noise, which takes the same time as trained ones.
"""

from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.timing import in_turn, speed_up
from swin_det import Detector
from swin_det.config.classes import COCO_NAMES

FAMILIES = ("mask2former", "grounding-dino", "mm-grounding-dino")
_BERT = "google-bert/bert-base-uncased"


def seeded(family: str, swin: dict[str, Any] | None = None, **settings: Any) -> Any:
    """Return transformers' model, by default at the size of the published tiny ones."""
    torch.manual_seed(0)
    stages = [1, 2, 3, 4] if family == "mask2former" else [2, 3, 4]
    options: Any = dict(out_indices=stages) | (swin or {})
    backbone = transformers.SwinConfig(**options)
    config: Any = transformers.AutoConfig.for_model(family, backbone_config=backbone, **settings)
    if family == "mask2former":
        model = transformers.Mask2FormerForUniversalSegmentation(config)
    else:
        model = transformers.AutoModelForZeroShotObjectDetection.from_config(config)
    # Initial values hide mistakes, as so many are 0 or 1.
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.data.normal_(0, 0.7 * weight[0].numel() ** -0.5)
        elif "norm" in name.lower() and name.endswith("weight"):
            weight.data.normal_(0.4 if name == "model.decoder.layer_norm.weight" else 1, 0.1)
        else:
            weight.data.normal_(0, 1 if "sampling_offsets" in name else 0.1)
    return model.eval()


def processor_for(family: str, **options: Any) -> Any:
    if family == "mask2former":
        return transformers.Mask2FormerImageProcessor(**options)
    images = transformers.GroundingDinoImageProcessor(**options)
    return transformers.GroundingDinoProcessor(
        images, transformers.AutoTokenizer.from_pretrained(_BERT)
    )


@torch.inference_mode()
def _by_transformers(
    model: Any, processor: Any, photo: Image.Image, words: list[str], score: float
) -> Any:
    options = dict(threshold=score, target_sizes=[photo.size[::-1]])
    if not words:
        outputs = model(**processor(photo, return_tensors="pt"))
        return processor.post_process_instance_segmentation(
            outputs, **options, return_binary_maps=True
        )
    outputs = model(**processor(photo, [words], return_tensors="pt"))
    return processor.post_process_grounded_object_detection(outputs, **options)


def _compare(family: str, photo: Image.Image, size: list[int], classes: int, rounds: int) -> str:
    words = [] if family == "mask2former" else list(COCO_NAMES[:classes])
    model = seeded(family) if words else seeded(family, num_labels=len(COCO_NAMES))
    processor = processor_for(family, size=dict(longest_edge=size[0], shortest_edge=size[1]))
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
        detector = Detector.load(folder, device="cpu", prompt=words or None)
    score = float(detector.predict(photo, score=0).scores[9])  # so that there are ten objects
    runs = dict(
        ours=lambda _: detector.predict(photo, score=score),
        theirs=lambda _: _by_transformers(model, processor, photo, words, score),
    )
    times = in_turn(runs, rounds)
    return f"{family}: {np.median(times['ours']):.2f} s, {speed_up(times['ours'], times['theirs'])}"


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.hub", description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--photo", type=Path, help="default: 640x480 of smooth noise")
    parser.add_argument("--image-size", type=int, nargs=2, default=[1333, 800])
    parser.add_argument("--classes", type=int, default=3, help="in the prompt")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    noise = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)
    photo = (
        Image.open(args.photo).convert("RGB")
        if args.photo
        else Image.fromarray(noise).resize((640, 480))
    )
    print(
        f"Over transformers {transformers.__version__}, on {torch.get_num_threads()} CPU threads:"
    )
    for family in args.families:
        print(_compare(family, photo, args.image_size, args.classes, args.rounds), flush=True)


if __name__ == "__main__":
    main()
