"""The commands that use a trained detector: `models`, `predict`, `export` and `convert`."""

import json
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path
from typing import Any

from swin_det.cli import flags
from swin_det.cli.printing import table
from swin_det.constants import CHECKPOINT_LAYOUTS, DEFAULT_SCORE, EXPORT_PARTS, LABEL_OUTPUTS
from swin_det.errors import RunError, import_extra

_IMAGE_SIZE_HELP = "resize images to fit this; default: the size used in training"


def add_models(parser: ArgumentParser) -> None:
    """List the published detectors. Their names stand wherever a checkpoint does."""
    flags.add_json(parser)


def run_models(as_json: bool) -> None:
    from swin_det.weights.zoo import published_detectors

    detectors = published_detectors()
    if as_json:
        print(json.dumps([each._asdict() for each in detectors], indent=2))
        return
    rows = [
        [
            each.name,
            *(str(fact or "") for fact in (each.box_ap, each.mask_ap, each.licence)),
            (each.revision or "")[:8],
        ]
        for each in detectors
    ]
    print(table(["Name", "Box AP", "Mask AP", "Licence", "Revision"], rows))
    print("AP is on COCO val2017, as each model's authors report it.")


def add_predict(parser: ArgumentParser) -> None:
    """Draw and list what a checkpoint finds in images and videos."""
    add = parser.add_argument
    flags.add_checkpoint(parser)
    add("inputs", nargs="+", metavar="INPUT", help="images, folders or videos")
    add("--out", type=Path, required=True, metavar="DIR", help="the folder for the results")
    text = "minimum score, or auto for the one that validation chose; default: %(default)s"
    add("--score", type=_score, default=DEFAULT_SCORE, help=text)
    text = "also write the results as data sets to correct and train on, or as a table"
    add("--save", nargs="+", action="extend", choices=LABEL_OUTPUTS, default=[], help=text)
    flags.add_prompt(parser)
    add("--classes", nargs="+", action="extend", metavar="NAME", help="keep only these")
    text = "drop the weaker of two boxes that overlap by more than this; default: the model's"
    add("--nms-iou", type=float, metavar="IOU", help=text)
    add("--agnostic-nms", action="store_true", help="also drop overlapping boxes of other classes")
    text = "cut images into tiles of this side, or 0 for none; default: as in training"
    add("--tile", type=int, metavar="SIZE", help=text)
    text = "merge the tiles with one pass over the whole image, for objects larger than a tile"
    add("--whole-image", action="store_true", help=text)
    flags.add_tta(parser)
    text = "images per pass, which does not change the results; default: 4 on a GPU, else 1"
    add("--batch-size", type=flags.count, metavar="N", help=text)
    flags.add_device(parser)
    flags.add_runtime(parser)
    flags.add_amp(parser)
    flags.add_execution(parser)
    flags.add_max_detections(parser)
    flags.add_proposals(parser)
    add("--ids", metavar="DIR|FILE", help="take image and category ids from these labels")
    flags.add_image_size(parser, _IMAGE_SIZE_HELP)
    flags.add_config_option(parser)


def _score(text: str) -> float | str:
    try:
        return text if text == "auto" else float(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is neither a number nor auto") from None


def run_predict(**options: Any) -> None:
    from swin_det.inference.predict import predict
    from swin_det.reporting.label_writers import WRITERS
    from swin_det.work_folder import PREDICTIONS

    done, out = predict(**options), options["out"]
    if done.counts:
        print(table(["Class", "Objects"], [[name, str(n)] for name, n in done.counts.items()]))
    print(f"Images: {done.images}. Objects: {sum(done.counts.values())}. See {out / PREDICTIONS}")
    print(
        f"Minimum score: {done.score}. Speed: {done.images / done.seconds:.3g} images/s, with "
        f"{1000 * done.model_seconds / done.images:.0f} ms of each in the model."
    )
    for name in dict.fromkeys(options["save"]):
        print(f"Saved {out / WRITERS[name].NAME}")
    if done.skipped:
        raise RunError(f"Files that were skipped, in whole or in part: {done.skipped}")


def add_export(parser: ArgumentParser) -> None:
    """Export to ONNX for any image size, and check the result."""
    text = "a checkpoint or a published name, or a config for its pretrained backbone"
    parser.add_argument("source", metavar="CONFIG_OR_CHECKPOINT", help=text)
    parser.add_argument("target", metavar="OUT.onnx", help="the file to write")
    text = "end-to-end also resizes and thresholds; default: a config's backbone, else the detector"
    parser.add_argument("--part", choices=EXPORT_PARTS, help=text)
    flags.add_image_size(parser, _IMAGE_SIZE_HELP)
    flags.add_max_detections(parser)
    flags.add_proposals(parser)
    text = "eight-bit weights and products; a checkpoint's default part is then end-to-end"
    parser.add_argument("--int8", action="store_true", help=text)
    text = "calibrate --int8 on this set's training images, and score it on the validation images"
    parser.add_argument("--data", action="append", metavar="DIR", help=text)
    flags.add_config_option(parser)


def run_export(**options: Any) -> None:
    for module in ("onnx", "onnxruntime", "onnxscript"):
        import_extra(module, "onnx")
    from swin_det.export.writing import export

    print(export(**options))


def add_convert(parser: ArgumentParser) -> None:
    """Convert a checkpoint to another code base's layout."""
    parser.add_argument("source", metavar="SOURCE", help="a file, URL, hub or published name")
    parser.add_argument("target", metavar="TARGET", help="a new .pth or .safetensors file")
    text = "the layout to write; default: %(default)s"
    default = CHECKPOINT_LAYOUTS[0]
    parser.add_argument("--to", choices=CHECKPOINT_LAYOUTS, default=default, help=text)


def run_convert(**options: Any) -> None:
    from swin_det.commands.convert import convert

    print(convert(**options))
