"""The flags of each command. Their names are the keyword arguments of its workflow."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from pathlib import Path

from mmengine.config import DictAction

from swin_det import __version__
from swin_det.scoring.coco import SCORERS
from swin_det.workflows.convert import TARGETS
from swin_det.workflows.detector import DEFAULT_SCORE
from swin_det.workflows.export import PARTS


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="swin-det", description="Swin Transformer detectors on mmdet.")
    parser.add_argument("--version", action="version", version=f"swin-det {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="generate a small data set, train, score and draw")
    demo.add_argument("--work-dir", type=Path, default=Path("work_dirs/demo"), metavar="DIR")
    demo.add_argument("--epochs", type=_positive, metavar="N")
    demo.add_argument("--seed", type=_seed, default=0, metavar="N")

    train = commands.add_parser("train", help="train a detector")
    _add_shared(train)
    train.add_argument("--train-file", metavar="FILE", help="where --data has several")
    train.add_argument("--val-images", metavar="DIR", help="where they lie apart from --images")
    train.add_argument("--tensorboard", action="store_true", help="also log to TensorBoard")
    train.add_argument(
        "--epochs", type=_positive, metavar="N", help="also scales the warm-up and the rate steps"
    )
    train.add_argument("--accumulate", type=_positive, metavar="N", help="update once in N batches")
    train.add_argument("--seed", type=_seed, metavar="N", help="default: random, and logged")
    train.add_argument(
        "--resume",
        nargs="?",
        const=True,
        default=False,
        type=lambda path: True if path == "auto" else path,
        metavar="CHECKPOINT",
        help="continue from the work folder's last.pth, or from this file",
    )
    train.add_argument(
        "--auto-scale-lr",
        action="store_true",
        help="scale the rate by the total batch over the recipe's",
    )

    test = commands.add_parser("test", help="score a checkpoint: COCO mAP, into metrics.json")
    _add_shared(test)
    test.add_argument("checkpoint", metavar="CHECKPOINT")
    test.add_argument("--show-dir", metavar="DIR", help="draw truth and predictions side by side")
    test.add_argument("--out", metavar="FILE.pkl", help="save the predictions as mmdet does")

    score = commands.add_parser("eval", help="score a COCO results file")
    score.add_argument("truth", metavar="TRUTH.json")
    score.add_argument("results", metavar="RESULTS.json", help="or a second annotation file")
    _add_scorer(score)
    _add_json(score)

    check = commands.add_parser("check", help="count a data set's labels and list its problems")
    check.add_argument("data", metavar="DIR|FILE.json")
    _add_images(check)
    check.add_argument("--draw", metavar="DIR", help="draw the labels over sample photos")
    _add_json(check)

    predict = commands.add_parser("predict", help="draw and list what a checkpoint finds")
    predict.add_argument("checkpoint", metavar="CHECKPOINT")
    predict.add_argument("inputs", nargs="+", metavar="INPUT", help="photos, folders or videos")
    predict.add_argument("--out", type=Path, required=True, metavar="DIR")
    predict.add_argument(
        "--score",
        type=float,
        default=DEFAULT_SCORE,
        help="the least that is kept; default: %(default)s",
    )
    predict.add_argument(
        "--tile", type=_positive, metavar="SIZE", help="cover large photos with tiles of this side"
    )
    predict.add_argument(
        "--batch-size", type=_positive, metavar="N", help="default: 4 on a GPU, else 1"
    )
    predict.add_argument("--device", help="such as cpu or cuda:1; default: a GPU if there is one")
    predict.add_argument(
        "--ids", metavar="FILE.json", help="take image and category ids from this annotation file"
    )
    _add_image_size(predict, "default: that of training")
    _add_config_flag(predict)

    export = commands.add_parser("export", help="write ONNX with free sizes, and check it")
    export.add_argument("source", metavar="CONFIG_OR_CHECKPOINT")
    export.add_argument("target", metavar="OUT.onnx")
    export.add_argument(
        "--part", choices=PARTS, help="default: a config's backbone, a checkpoint's detector"
    )
    _add_config_flag(export)

    commands.add_parser("doctor", help="print versions, devices and back ends")

    convert = commands.add_parser("convert", help="change a checkpoint's layout")
    convert.add_argument("source", metavar="SOURCE", help="a file, folder, URL or hf://owner/name")
    convert.add_argument("target", metavar="TARGET", help="a new .pth or .safetensors file")
    convert.add_argument("--to", choices=TARGETS, default=TARGETS[0])

    info = commands.add_parser("info", help="shapes, parameters and multiply-adds by stage")
    _add_config(info)
    _add_image_size(info, "default: 1280 800, as in the published figures")
    info.add_argument("--plots", type=Path, metavar="DIR", help="draw windows, masks and positions")
    _add_json(info)
    return parser


def _add_config(parser: ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a path, or the name of a shipped config")


def _add_config_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--config", help="for a checkpoint that lacks its own, or has custom parts")


def _add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON alone")


def _add_images(parser: ArgumentParser) -> None:
    parser.add_argument("--images", metavar="DIR", help="the photos' folder, if it is not found")


def _add_scorer(parser: ArgumentParser) -> None:
    parser.add_argument("--scorer", choices=SCORERS, help="hotcoco is faster, and an extra")


def _add_image_size(parser: ArgumentParser, text: str) -> None:
    parser.add_argument(
        "--image-size", type=_positive, nargs=2, metavar=("LONG", "SHORT"), help=text
    )


def _add_shared(parser: ArgumentParser) -> None:
    _add_config(parser)
    parser.add_argument("--data", metavar="DIR", help="a COCO-format folder; sets the classes too")
    parser.add_argument("--val-file", metavar="FILE", help="the annotation file to score on")
    _add_images(parser)
    _add_scorer(parser)
    _add_image_size(parser, "the largest sides of a photo; training sizes scale with them")
    parser.add_argument("--batch-size", type=_positive, metavar="N", help="photos a process")
    parser.add_argument("--work-dir", metavar="DIR", help="default: under work_dirs/")
    parser.add_argument("--amp", action="store_true", help="fp16 on a GPU, bf16 on a CPU")
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action=DictAction,
        metavar="KEY=VALUE",
        help="set config entries, after the other flags",
    )
    parser.add_argument("--launcher", choices=["none", "pytorch", "slurm", "mpi"], default="none")
    # torch.distributed.launch, which mmdet's scripts use, passes this beside LOCAL_RANK.
    parser.add_argument("--local-rank", "--local_rank", help=SUPPRESS)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise ArgumentTypeError(f"{text!r} is not a whole number from 0 to {2**31 - 1}")
    return int(text)
