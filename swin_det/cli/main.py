"""The `swin-det` command."""

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

import torch.distributed

from swin_det.cli.arguments import build_parser
from swin_det.cli.printing import print_scores, summary_tables
from swin_det.compat.mmcv_ops.common import MissingOpError
from swin_det.errors import InputError
from swin_det.workflows.convert import convert
from swin_det.workflows.demo import PICTURES, demo
from swin_det.workflows.evaluate import evaluate
from swin_det.workflows.info import info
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
        _run(command, options)
    except (InputError, MissingOpError) as error:
        print(f"swin-det: error: {error}", file=sys.stderr)
        return _USER_MISTAKE
    except KeyboardInterrupt:
        print("swin-det: interrupted", file=sys.stderr)
        return _INTERRUPTED
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    return 0


def _run(command: str, options: dict[str, Any]) -> None:
    if command == "demo":
        print_scores(demo(**options))
        print(f"Truth (left) beside predictions (right): {options['work_dir'] / PICTURES}")
    elif command == "convert":
        print(convert(**options))
    elif command == "info":
        as_json = options.pop("json")
        with redirect_stdout(sys.stderr):  # mmengine logs to standard output
            summary = info(**options)
        print(json.dumps(asdict(summary), indent=2) if as_json else summary_tables(summary))
    else:
        print_scores(train(**options) if command == "train" else evaluate(**options))
