"""Count a data set's labels and list its problems."""

import json
from argparse import ArgumentParser
from dataclasses import asdict
from pathlib import Path
from typing import Any

from swin_det.cli import flags
from swin_det.cli.printing import table
from swin_det.data.problems import refuse_errors
from swin_det.errors import printable


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("data", metavar="DIR|FILE")
    flags.add_images(parser)
    flags.add_skip_missing(parser)
    parser.add_argument("--draw", metavar="DIR", help="draw the labels over sample images")
    flags.add_json(parser)


def run(draw: str | None, as_json: bool, skip_missing: bool, **options: Any) -> None:
    from swin_det.data.source import DataSource
    from swin_det.data.summary import check

    files = []
    for number, (labels, summary) in enumerate(check(DataSource(**options), skip_missing), start=1):
        if draw is not None:
            from swin_det.reporting.samples import draw_samples

            prefix = f"{number}_{Path(summary.photos).name}"
            summary.problems.extend(draw_samples(labels, Path(draw).expanduser(), prefix))
        files.append(summary)
    print(json.dumps(_totals(files), indent=2) if as_json else "\n\n".join(map(_text, files)))
    refuse_errors([p for file in files for p in file.problems if p.severity == "error"])


def _text(summary: Any) -> str:
    """Without the errors, which follow on standard error."""
    rows = [[k, *map(str, (n, *summary.sizes[k].values()))] for k, n in summary.classes.items()]
    lines = [
        printable(f"{summary.file}, with images in {summary.photos}"),
        f"{summary.images} images ({summary.empty_images} with no objects), {summary.instances} "
        f"objects ({summary.masks} with masks, {summary.crowds} crowds)",
        table(["Class", "Objects", "Small", "Medium", "Large"], rows),
        *(f"note: {note}" for note in summary.notes),
        *(f"warning: {p}" for p in summary.problems if p.severity == "warning"),
    ]
    return "\n".join(lines if summary.problems else [*lines, "No problems."])


def _totals(summaries: list[Any]) -> dict[str, Any]:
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
