"""Train a detector."""

from argparse import ArgumentParser
from typing import Any

from swin_det.cli import flags
from swin_det.cli.job import run_job


def add_flags(parser: ArgumentParser) -> None:
    flags.add_config(parser)
    flags.add_run_flags(parser)
    add = parser.add_argument
    text = "start from this trained detector: a file, or a name from `swin-det models`"
    add("--from", dest="start_from", metavar="CHECKPOINT", help=text)
    add("--train-file", metavar="FILE", help="the labels to train on")
    add("--val-images", metavar="DIR", help="the validation images' folder, if not --images")
    text = "train on crops of this side at the images' own scale, and validate in tiles"
    add("--tile", type=flags.count, metavar="SIZE", help=text)
    add("--tensorboard", action="store_true", help="also log to TensorBoard")
    add("--epochs", type=flags.count, metavar="N", help="scales the learning rate schedule too")
    add("--accumulate", type=flags.count, metavar="N", help="accumulate gradients over N batches")
    add("--seed", type=flags.seed, metavar="N", help="default: random, and logged")
    text = "continue from the work folder's last.pth, or from this file"
    add("--resume", nargs="?", const=True, default=False, metavar="CHECKPOINT", help=text)
    text = "scale the learning rate by the total batch size over the recipe's"
    add("--auto-scale-lr", action="store_true", help=text)


def run(resume: bool | str, **options: Any) -> None:
    from swin_det.engine.train import train

    run_job(train, resume=resume == "auto" or resume, **options)
