"""Score a COCO results file."""

import json
from argparse import ArgumentParser
from typing import Any

from swin_det.cli import flags
from swin_det.cli.printing import print_scores
from swin_det.errors import InputError


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("truth", metavar="TRUTH", help="a label file or a data folder; left out with --data")
    add("results", metavar="RESULTS.json", help="or a second set of labels").required = False
    add("--data", metavar="DIR", help="score against this folder's validation split")
    add("--val-file", metavar="FILE", help="the labels to score against, if another split")
    flags.add_images(parser)
    flags.add_scorer(parser)
    flags.add_max_detections(parser)
    flags.add_json(parser)


def run(truth: str, results: str | None, data: str | None, as_json: bool, **options: Any) -> None:
    from swin_det.evaluation.results_file import score

    paths = [path for path in (data, truth, results) if path is not None]
    if len(paths) != 2:
        raise InputError(
            "Give the truth and the results: `eval TRUTH RESULTS`, or `eval --data DIR RESULTS`."
        )
    metrics = score(paths[0], paths[1], **options)
    print(json.dumps(metrics, indent=2)) if as_json else print_scores(metrics)
