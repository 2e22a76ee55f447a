"""What `train` and `test` share as commands that may run in many processes."""

import os
import shlex
from collections.abc import Callable, Sequence
from typing import Any

from swin_det.cli.printing import print_scores
from swin_det.errors import printable


def run_job(job: Callable[..., Any], local_rank: object, **options: Any) -> None:
    from mmengine.dist import is_distributed, is_main_process
    from torch.distributed import destroy_process_group

    metrics = job(**options)
    if is_main_process():
        print_scores(metrics)
        for line in getattr(metrics, "summary", ()):
            print(printable(line))
    if is_distributed():
        destroy_process_group()


def resume_command(arguments: Sequence[str]) -> str:
    """`arguments` are those of `swin-det`. A later --resume overrides one that named a file."""
    words = [*arguments, *["--resume"] * (arguments[-1] != "--resume")]
    if "LOCAL_WORLD_SIZE" not in os.environ:
        return shlex.join(["swin-det", *words])
    processes = int(os.environ["LOCAL_WORLD_SIZE"])
    launcher = ["torchrun", f"--nproc-per-node={processes}"]
    if (machines := int(os.environ["WORLD_SIZE"]) // processes) > 1:  # the same on each of them
        endpoint = f"--rdzv-endpoint={os.environ['MASTER_ADDR']}"
        launcher += [f"--nnodes={machines}", "--rdzv-backend=c10d", endpoint]
    return shlex.join([*launcher, "-m", "swin_det", *words])
