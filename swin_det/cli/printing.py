"""Results as text."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from mmengine.dist import master_only
from terminaltables import AsciiTable

from swin_det.errors import printable
from swin_det.scoring.coco import SIZES
from swin_det.scoring.tables import score_tables
from swin_det.workflows.check import FileSummary
from swin_det.workflows.info import Summary


@master_only
def print_scores(metrics: Mapping[str, float | None]) -> None:
    others = [[["Metric", "Value"], *([key, str(value)] for key, value in metrics.items())]]
    for heading, *rows in score_tables(metrics) or others * bool(metrics):
        print(_table(heading, rows))


def resume_command(arguments: Sequence[str]) -> str:
    """`arguments` are those of `swin-det`. A later --resume overrules one that named a file."""
    words = [*arguments, *["--resume"] * (arguments[-1] != "--resume")]
    if "LOCAL_WORLD_SIZE" not in os.environ:
        return shlex.join(["swin-det", *words])
    processes = int(os.environ["LOCAL_WORLD_SIZE"])
    launcher = ["torchrun", f"--nproc-per-node={processes}"]
    if (machines := int(os.environ["WORLD_SIZE"]) // processes) > 1:  # the same on each of them
        meeting = f"--rdzv-endpoint={os.environ['MASTER_ADDR']}"
        launcher += [f"--nnodes={machines}", "--rdzv-backend=c10d", meeting]
    return shlex.join([*launcher, "-m", "swin_det", *words])


def check_text(summary: FileSummary) -> str:
    rows = [
        [name, str(count), *map(str, summary.sizes[name].values())]
        for name, count in summary.classes.items()
    ]
    counts = (
        f"{summary.images} photos ({summary.empty_images} with no objects), {summary.instances} "
        f"objects ({summary.masks} with masks, {summary.crowds} crowds)"
    )
    return "\n".join(
        [
            printable(f"{summary.file}, with photos in {summary.photos}"),
            counts,
            _table(["Class", "Objects", *map(str.title, SIZES)], rows),
            *(f"note: {note}" for note in summary.notes),
            *([f"{p.severity}: {p}" for p in summary.problems] or ["No problems."]),
        ]
    )


def check_json(summaries: Sequence[FileSummary]) -> dict[str, Any]:
    """One file's summary, or the totals of several with each one under `files`."""
    files = [asdict(summary) for summary in summaries]
    if len(files) == 1:
        return files[0]
    names = dict.fromkeys(name for file in files for name in file["classes"])
    return dict(
        images=sum(file["images"] for file in files),
        instances=sum(file["instances"] for file in files),
        classes={name: sum(file["classes"].get(name, 0) for file in files) for name in names},
        problems=[problem for file in files for problem in file["problems"]],
        files=files,
    )


def summary_tables(summary: Summary) -> str:
    parts = [
        [part.name, "x".join(map(str, part.shape)), _m(part.parameters), _g(part.multiply_adds)]
        for part in summary.parts
    ]
    parts.append(["total", "", _m(summary.parameters), _g(summary.multiply_adds)])
    attention = [
        [
            f"stage {index}",
            _g(cost.windowed),
            _g(cost.whole_map),
            f"{cost.whole_map / cost.windowed:.1f}x",
        ]
        for index, cost in enumerate(summary.attention)
    ]
    long_side, short_side = summary.image_size
    return "\n".join(
        [
            f"For one {long_side}x{short_side} image:",
            _table(["Part", "Output", "Parameters", "Multiply-adds"], parts),
            _table(["Attention", "In windows", "If global", "Saving"], attention),
        ]
    )


def _table(heading: list[str], rows: list[list[str]]) -> str:
    table = AsciiTable([heading, *([printable(cell) for cell in row] for row in rows)])
    table.justify_columns = {n: "right" for n, title in enumerate(heading) if n and title}
    return table.table


def _m(count: int) -> str:
    return f"{count / 1e6:.2f}M"


def _g(count: int) -> str:
    return f"{count / 1e9:.2f}G"
