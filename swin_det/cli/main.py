"""The `swin-det` command."""

import json
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from io import TextIOWrapper
from typing import Any

import torch.distributed
from mmengine.dist import barrier, is_main_process

from swin_det.cli.arguments import build_parser
from swin_det.cli.printing import (
    check_json,
    check_text,
    print_scores,
    resume_command,
    summary_tables,
)
from swin_det.compat.mmcv_ops.common import MissingOpError
from swin_det.data.problems import refuse_errors
from swin_det.errors import InputError, RunError
from swin_det.plugin.signals import Stopped
from swin_det.workflows.check import check
from swin_det.workflows.convert import convert
from swin_det.workflows.demo import PICTURES, demo
from swin_det.workflows.doctor import doctor
from swin_det.workflows.evaluate import evaluate
from swin_det.workflows.export import export
from swin_det.workflows.info import info
from swin_det.workflows.predict import RESULTS, predict
from swin_det.workflows.report import REPORT
from swin_det.workflows.score import score
from swin_det.workflows.train import train

_FAULT, _USER_MISTAKE, _SIGNALLED = 1, 2, 128


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, TextIOWrapper):  # a name that the terminal lacks is no cause to stop
        sys.stdout.reconfigure(errors="backslashreplace")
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
    except (RunError, OSError) as error:
        print(f"swin-det: error: {error}", file=sys.stderr)
        return _FAULT
    except Stopped as stop:
        if is_main_process():
            print(f"swin-det: {stop}", file=sys.stderr)
            if command == "train":
                print(f"To go on: {resume_command(argv or sys.argv[1:])}", file=sys.stderr)
        barrier()  # torchrun ends every process once one has left
        return _SIGNALLED + stop.signal_number
    except KeyboardInterrupt:
        print("swin-det: interrupted", file=sys.stderr)
        return _SIGNALLED + signal.SIGINT
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    return 0


def _run(command: str, options: dict[str, Any]) -> None:
    as_json = options.pop("json", False)
    if command == "demo":
        print_scores(demo(**options))
        print(f"Truth (left) beside predictions (right): {options['work_dir'] / PICTURES}")
        print(f"Curves and mistakes: {options['work_dir'] / REPORT}")
    elif command == "check":
        _check(options, as_json)
    elif command == "eval" and as_json:
        print(json.dumps(score(**options), indent=2))
    elif command == "convert":
        print(convert(**options))
    elif command == "predict":
        tally = predict(**options)
        print(f"Pictures: {tally.photos}. Objects: {tally.objects}. See {options['out'] / RESULTS}")
        if tally.unreadable:
            print(f"Files that could not be read: {tally.unreadable}", file=sys.stderr)
    elif command == "export":
        print(export(**options))
    elif command == "doctor":
        print("\n".join(f"{name:<12} {fact}" for name, fact in doctor().items()))
    elif command == "info":
        with redirect_stdout(sys.stderr):  # mmengine logs to standard output
            summary = info(**options)
        print(json.dumps(asdict(summary), indent=2) if as_json else summary_tables(summary))
    else:
        scoring: dict[str, Callable[..., Any]] = dict(train=train, test=evaluate, eval=score)
        print_scores(scoring[command](**options))


def _check(options: dict[str, Any], as_json: bool) -> None:
    files = check(**options)
    print(
        json.dumps(check_json(files), indent=2) if as_json else "\n\n".join(map(check_text, files))
    )
    errors = [problem for file in files for problem in file.problems if problem.severity == "error"]
    refuse_errors(errors)
