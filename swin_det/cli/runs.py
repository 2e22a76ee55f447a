"""The commands that run a model over a data set: `demo`, `train`, `test`, and `run` for scripts."""

import os
import shlex
import sys
import traceback
from argparse import REMAINDER, ArgumentParser, BooleanOptionalAction
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from swin_det.cli import flags
from swin_det.cli.printing import print_scores
from swin_det.constants import LOGGERS
from swin_det.errors import InputError, RunError, printable


def add_demo(parser: ArgumentParser) -> None:
    """Generate a small data set, train on it, score and draw."""
    add = parser.add_argument
    text = "the folder for the data and the results; default: %(default)s"
    add("--work-dir", type=Path, default=Path("work_dirs/demo"), metavar="DIR", help=text)
    add("--epochs", type=flags.count, metavar="N", help="train for this many epochs")
    text = "the random seed; default: %(default)s"
    add("--seed", type=flags.seed, default=0, metavar="N", help=text)


def run_demo(work_dir: Path, **options: Any) -> None:
    from swin_det.commands.demo import PICTURES, demo
    from swin_det.work_folder import REPORT

    print_scores(demo(work_dir, **options))
    print(f"Ground truth (left) beside predictions (right): {work_dir / PICTURES}")
    print(f"Curves and mistakes: {work_dir / REPORT}")


def add_train(parser: ArgumentParser) -> None:
    """Train a detector."""
    flags.add_config(parser)
    flags.add_run_flags(parser)
    add = parser.add_argument
    text = "start from this trained detector: a file, or a name from `swin-det models`"
    add("--from", dest="start_from", metavar="CHECKPOINT", help=text)
    add("--train-file", metavar="FILE", help="the labels to train on")
    add("--val-images", metavar="DIR", help="the validation images' folder, if not --images")
    text = "train on crops of this side at the images' own scale, and validate in tiles; 0 for none"
    add("--tile", type=int, metavar="SIZE", help=text)
    text = "never mirror images; default: if the classes' names tell left from right"
    add("--no-flip", action="store_const", const=True, help=text)
    text = "mirror images as the config says, whatever the classes or the --from detector"
    add("--flip", action="store_const", const=False, dest="no_flip", help=text)
    text = "also log to these; each needs the extra of its name"
    add("--logger", nargs="+", action="extend", choices=LOGGERS, default=[], help=text)
    text = "train for this many epochs, and scale the learning rate schedule to them"
    add("--epochs", type=flags.count, metavar="N", help=text)
    add("--accumulate", type=flags.count, metavar="N", help="accumulate gradients over N batches")
    add("--seed", type=flags.seed, metavar="N", help="the random seed; default: a new one, logged")
    text = "continue from the work folder's last.pth, or from this file"
    add("--resume", nargs="?", const=True, default=False, metavar="CHECKPOINT", help=text)
    text = "scale the learning rate by the total batch size over the recipe's"
    add("--auto-scale-lr", action="store_true", help=text)
    text = "mixed precision: bf16, or fp16 on a GPU without it; default: for R-CNN configs on a GPU"
    add("--amp", action=BooleanOptionalAction, help=text)
    flags.add_execution(parser)


def run_train(resume: bool | str, **options: Any) -> None:
    from swin_det.engine.train import train

    _run_job(train, resume=resume == "auto" or resume, **options)


def add_test(parser: ArgumentParser) -> None:
    """Score a checkpoint or an exported file: COCO AP, printed and written to metrics.json."""
    text = "a path, or the name of a shipped config; default: the checkpoint's own"
    parser.add_argument("config", metavar="[CONFIG]", help=text)
    flags.add_run_flags(parser)
    # With one argument, `evaluate` takes it for the checkpoint. nargs="?" would refuse a flag
    # between the two.
    flags.add_checkpoint(parser).required = False
    flags.add_split(parser)
    flags.add_tta(parser)
    flags.add_proposals(parser)
    flags.add_runtime(parser)
    flags.add_amp(parser)
    flags.add_execution(parser)
    parser.add_argument("--show-dir", metavar="DIR", help="draw ground truth beside predictions")
    parser.add_argument("--out", metavar="FILE.pkl", help="save the predictions as mmdet does")


def run_test(**options: Any) -> None:
    from swin_det.commands.evaluate import evaluate

    _run_job(evaluate, **options)


def add_run(parser: ArgumentParser) -> None:
    """Run a Python script, or one of mmdet's tools, with the plugin loaded first."""
    text = "a file, or the name of a tool, such as test or analyze_logs"
    parser.add_argument("script", metavar="SCRIPT", help=text)
    text = "the script's own arguments"
    parser.add_argument("arguments", nargs=REMAINDER, metavar="ARGS", help=text).required = False


def run_run(script: str, arguments: list[str]) -> None:
    from swin_det.commands.scripts import find_script, run_script

    path = find_script(script)
    try:
        run_script(path, arguments)
    except (OSError, InputError, RunError) as error:  # the place in the script is what helps
        traceback.print_exc()
        raise SystemExit(1) from error


def _run_job(job: Callable[..., Any], local_rank: object, **options: Any) -> None:
    metrics = job(**options)
    distributed = sys.modules.get("torch.distributed")  # an exported file is scored without it
    group = (
        distributed
        if distributed and distributed.is_available() and distributed.is_initialized()
        else None
    )
    if group is None or group.get_rank() == 0:
        if any(value is not None for value in metrics.values()):
            print_scores(metrics)
        for line in getattr(metrics, "summary", ()):
            print(printable(line))
    if group is not None:
        group.destroy_process_group()


def resume_command(arguments: Sequence[str]) -> str:
    """Return the command that goes on with a run of `swin-det` with these arguments."""
    words = list(arguments)
    if words[-1] != "--resume":  # a later one overrides one that named a file
        words.append("--resume")
    if "LOCAL_WORLD_SIZE" not in os.environ:
        return shlex.join(["swin-det", *words])
    processes = int(os.environ["LOCAL_WORLD_SIZE"])
    launcher = ["torchrun", f"--nproc-per-node={processes}"]
    if (machines := int(os.environ["WORLD_SIZE"]) // processes) > 1:  # the same on each of them
        endpoint = f"--rdzv-endpoint={os.environ['MASTER_ADDR']}"
        launcher += [f"--nnodes={machines}", "--rdzv-backend=c10d", endpoint]
    return shlex.join([*launcher, "-m", "swin_det", *words])
