"""The commands that read labels and need no model: `check` and `eval`."""

import json
from argparse import ArgumentParser
from dataclasses import asdict
from pathlib import Path
from typing import Any

from swin_det.cli import flags
from swin_det.cli.printing import print_scores, table
from swin_det.data.labels.problems import refuse_errors
from swin_det.errors import InputError, printable


def add_eval(parser: ArgumentParser) -> None:
    """Score a COCO results file."""
    add = parser.add_argument
    add("truth", metavar="TRUTH", help="a label file or a data folder; left out with --data")
    text = "a COCO results file, or a second set of labels"
    add("results", metavar="RESULTS.json", help=text).required = False
    text = "score on the images that `train --data DIR` validates on; repeat it as there"
    add("--data", action="append", metavar="DIR", help=text)
    add("--val-file", metavar="FILE", help="the labels to score against, if another split")
    flags.add_split(parser)
    flags.add_images(parser)
    flags.add_scorer(parser)
    flags.add_max_detections(parser)
    flags.add_json(parser)


def run_eval(
    truth: str, results: str | None, data: list[str] | None, as_json: bool, **options: Any
) -> None:
    from swin_det.evaluation.results_file import score

    if (data is None) == (results is None):
        raise InputError(
            "Give the truth and the results: `eval TRUTH RESULTS`, or `eval --data DIR RESULTS`."
        )
    metrics = score(data or truth, results or truth, as_in_training=data is not None, **options)
    if as_json:
        print(json.dumps(metrics, indent=2))
    else:
        print_scores(metrics)


def add_check(parser: ArgumentParser) -> None:
    """Count a data set's labels and list its problems."""
    parser.add_argument("data", metavar="DIR|FILE", help="a data folder or a label file")
    flags.add_images(parser)
    flags.add_skip_missing(parser)
    parser.add_argument("--draw", metavar="DIR", help="draw the labels over sample images")
    flags.add_json(parser)


def run_check(draw: str | None, as_json: bool, **options: Any) -> None:
    from swin_det.data.labels.source import DataSource
    from swin_det.data.labels.summary import check

    files = []
    for number, (labels, summary) in enumerate(check(DataSource(**options)), start=1):
        if draw is not None:
            from swin_det.reporting.samples import draw_samples

            prefix = f"{number}_{Path(summary.photos).name}"
            summary.problems.extend(draw_samples(labels, Path(draw).expanduser(), prefix))
        files.append(summary)
    if as_json:
        print(json.dumps(_totals(files), indent=2))
    else:
        print(files[0].account, *map(_text, files), sep="\n\n")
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
        account=files[0]["account"],
        images=sum(file["images"] for file in files),
        instances=sum(file["instances"] for file in files),
        classes={name: sum(file["classes"].get(name, 0) for file in files) for name in names},
        problems=[problem for file in files for problem in file["problems"]],
        files=files,
    )
