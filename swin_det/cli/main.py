"""The `swin-det` command."""

import sys
from collections.abc import Mapping, Sequence

import torch.distributed
from mmengine.dist import master_only

from swin_det.cli.arguments import build_parser
from swin_det.compat.mmcv_ops import MissingOpError
from swin_det.errors import InputError
from swin_det.workflows.demo import PICTURES, demo
from swin_det.workflows.evaluate import evaluate
from swin_det.workflows.train import train

_USER_MISTAKE = 2
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    try:
        options = vars(parser.parse_args(argv))
    except (AssertionError, ValueError):  # how mmengine's action meets a malformed option
        parser.error("--cfg-options takes KEY=VALUE pairs, with balanced brackets")
    command = options.pop("command")
    options.pop("local_rank", None)
    try:
        if command == "demo":
            _print_scores(demo(**options))
            print(f"Truth (left) beside predictions (right): {options['work_dir'] / PICTURES}")
        else:
            _print_scores(train(**options) if command == "train" else evaluate(**options))
    except (InputError, MissingOpError) as error:
        print(f"swin-det: error: {error}", file=sys.stderr)
        return _USER_MISTAKE
    except KeyboardInterrupt:
        print("swin-det: interrupted", file=sys.stderr)
        return _INTERRUPTED
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    return 0


@master_only
def _print_scores(metrics: Mapping[str, float]) -> None:
    for title, kind in (("Box", "bbox"), ("Mask", "segm")):
        keys = {name: f"coco/{kind}_{name}" for name in ("mAP", "mAP_50", "mAP_75")}
        if scores := [f"{name} {metrics[key]:.3f}" for name, key in keys.items() if key in metrics]:
            print(f"{title:<5}", "  ".join(scores))
