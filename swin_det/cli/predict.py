"""Draw and list what a checkpoint finds in images and videos."""

import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from swin_det.cli import flags
from swin_det.constants import DEFAULT_SCORE


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    flags.add_checkpoint(parser)
    add("inputs", nargs="+", metavar="INPUT", help="images, folders or videos")
    add("--out", type=Path, required=True, metavar="DIR")
    add("--score", type=float, default=DEFAULT_SCORE, help="minimum score; default: %(default)s")
    text = "cut images into tiles of this side, or 0 for none; default: as in training"
    add("--tile", type=int, metavar="SIZE", help=text)
    add("--batch-size", type=flags.count, metavar="N", help="default: 4 on a GPU, else 1")
    flags.add_device(parser)
    flags.add_max_detections(parser)
    add("--ids", metavar="FILE.json", help="take image and category ids from this annotation file")
    flags.add_image_size(parser, "default: the size used in training")
    flags.add_config_option(parser)


def run(**options: Any) -> None:
    from swin_det.inference.predict import predict
    from swin_det.inference.results import RESULTS

    images, objects, skipped = predict(**options)
    print(f"Images: {images}. Objects: {objects}. See {options['out'] / RESULTS}")
    if skipped:
        print(f"Files that were skipped, in whole or in part: {skipped}", file=sys.stderr)
