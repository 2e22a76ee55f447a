"""The flags that several commands share. Their names are the keywords of the Python calls."""

from argparse import SUPPRESS, Action, ArgumentParser, ArgumentTypeError
from typing import Any

from swin_det.constants import EXECUTIONS, RUNTIMES, SCORERS, SPLITS


def add_config(parser: ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a path, or the name of a shipped config")


def add_checkpoint(parser: ArgumentParser) -> Action:
    text = "a file, URL, hf://owner/name, transformers folder, or name from `swin-det models`"
    return parser.add_argument("checkpoint", metavar="CHECKPOINT", help=text)


def add_config_option(parser: ArgumentParser) -> None:
    text = "the config, for a checkpoint that holds none or whose model has parts of your own"
    parser.add_argument("--config", help=text)


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", dest="as_json", help="print only JSON")


def add_images(parser: ArgumentParser) -> None:
    parser.add_argument("--images", metavar="DIR", help="the image folder, if it is not found")


def add_skip_missing(parser: ArgumentParser) -> None:
    text = "leave out labelled images whose file is absent"
    parser.add_argument("--skip-missing", action="store_true", help=text)


def add_scorer(parser: ArgumentParser) -> None:
    text = "have this library compute the same figures, more slowly; hotcoco needs its extra"
    parser.add_argument("--scorer", choices=SCORERS, help=text)


def add_max_detections(parser: ArgumentParser) -> None:
    text = "the most objects to keep and to score in one image"
    parser.add_argument("--max-detections", type=count, metavar="N", help=text)


def add_proposals(parser: ArgumentParser) -> None:
    text = "the boxes that the RPN passes on; fewer are quicker"
    parser.add_argument("--proposals", type=count, metavar="N", help=text)


def add_runtime(parser: ArgumentParser) -> None:
    text = f"what runs an exported file; default: {RUNTIMES[0]}"
    parser.add_argument("--runtime", choices=RUNTIMES, help=text)


def add_amp(parser: ArgumentParser) -> None:
    text = "mixed precision: bf16, or fp16 on a GPU without it"
    parser.add_argument("--amp", action="store_true", help=text)


def add_execution(parser: ArgumentParser) -> None:
    text = (
        "stock: mmdet's own heads; batched: heads of fixed shapes; graphed: those in CUDA graphs; "
        "default: auto, the fastest that the device and the model allow"
    )
    parser.add_argument("--execution", choices=EXECUTIONS, default="auto", help=text)


def add_split(parser: ArgumentParser) -> None:
    text = "the images to score; default: val, or test in data that has no val"
    parser.add_argument("--split", choices=SPLITS, help=text)


def add_prompt(parser: ArgumentParser) -> None:
    text = 'for Grounding DINO, the classes and any other words for them: "cat, vest=orange vest"'
    parser.add_argument("--prompt", metavar="WORDS", help=text)


def add_tta(parser: ArgumentParser) -> None:
    text = "test-time augmentation: merge mirrored and rescaled views, as training had them"
    parser.add_argument("--tta", action="store_true", help=text)


def add_device(parser: ArgumentParser) -> None:
    text = "where to run, such as cpu or cuda:1; default: a CUDA GPU, else the CPU"
    parser.add_argument("--device", help=text)


def add_image_size(parser: ArgumentParser, text: str) -> None:
    parser.add_argument("--image-size", type=count, nargs=2, metavar=("LONG", "SHORT"), help=text)


def add_run_flags(parser: ArgumentParser) -> None:
    """Those of `train` and `test`."""
    add = parser.add_argument
    text = "a folder of labelled images, which sets the classes too; repeat it to join several"
    add("--data", action="append", metavar="DIR", help=text)
    add("--val-file", metavar="FILE", help="the labels to score on")
    add_images(parser)
    add_skip_missing(parser)
    add_prompt(parser)
    add_scorer(parser)
    add_max_detections(parser)
    add_device(parser)
    add_image_size(parser, "resize images to fit this; training sizes scale with it")
    add("--batch-size", type=count, metavar="N", help="images per step, in each process")
    add("--work-dir", metavar="DIR", help="the folder for the results; default: under work_dirs/")
    text = "set config entries, after the other flags"
    add("--cfg-options", nargs="+", action=_ConfigOptions, metavar="KEY=VALUE", help=text)
    text = "what started the processes of a distributed run; pytorch stands for torchrun"
    add("--launcher", choices=["none", "pytorch", "slurm", "mpi"], default="none", help=text)
    # torch.distributed.launch, which mmdet's scripts use, passes this beside LOCAL_RANK.
    add("--local-rank", "--local_rank", help=SUPPRESS)


class _ConfigOptions(Action):
    def __call__(self, parser: ArgumentParser, *arguments: Any, **_: Any) -> None:
        from mmengine.config import DictAction

        try:
            DictAction(self.option_strings, self.dest)(parser, *arguments)
        except (AssertionError, ValueError):
            parser.error("--cfg-options takes KEY=VALUE pairs, with balanced brackets")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise ArgumentTypeError(f"{text!r} is not a whole number from 0 to {2**31 - 1}")
    return int(text)
