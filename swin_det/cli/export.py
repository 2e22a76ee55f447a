"""Export to ONNX for any image size, and check the result."""

from argparse import ArgumentParser
from typing import Any

from swin_det.cli import flags
from swin_det.constants import EXPORT_PARTS


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="CONFIG_OR_CHECKPOINT")
    parser.add_argument("target", metavar="OUT.onnx")
    text = "end-to-end also resizes and thresholds; default: a config's backbone, else the detector"
    parser.add_argument("--part", choices=EXPORT_PARTS, help=text)
    flags.add_image_size(parser, "default: the size used in training")
    flags.add_max_detections(parser)
    flags.add_config_option(parser)


def run(**options: Any) -> None:
    from swin_det.export.writing import export

    print(export(**options))
