"""Scores as rows of text, for a terminal or a page."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from swin_det.data.geometry.masks import AREA_RANGES
from swin_det.evaluation.coco import BY_CLASS, FIGURES, KINDS, Evaluation
from swin_det.evaluation.error_types import Breakdown
from swin_det.evaluation.lvis import FREQUENCIES

Table = list[list[str]]  # the first row is the heading


def set_prefixes(metrics: Mapping[str, object]) -> list[str]:
    """Return the keys' prefix for each set that was scored, such as "coco/"."""
    ends = [f"{kind}_mAP" for kind in KINDS]
    return list(dict.fromkeys(k.removesuffix(e) for k in metrics for e in ends if k.endswith(e)))


def set_suffix(prefix: str, prefixes: list[str]) -> str:
    """Return what tells a set's figures from the others': " (NAME)", or nothing for a sole set."""
    return f" ({prefix.rstrip('/')})" if len(prefixes) > 1 else ""


def headlines(metrics: Mapping[str, float | None]) -> list[tuple[str, str]]:
    """Return each set's suffix, and the like of "box AP 0.5, mask AP 0.4"."""
    prefixes, lines = set_prefixes(metrics), []
    for prefix in prefixes:
        aps = {title.lower(): metrics.get(f"{prefix}{kind}_mAP") for kind, title in KINDS.items()}
        if shown := [f"{title} AP {ap:.3f}" for title, ap in aps.items() if ap is not None]:
            lines.append((set_suffix(prefix, prefixes), ", ".join(shown)))
    return lines


def score_tables(metrics: Mapping[str, float | None]) -> list[Table]:
    """For each set, the twelve figures, then AP by class."""
    prefixes = set_prefixes(metrics)
    names = [set_suffix(prefix, prefixes) for prefix in prefixes]
    return [t for pair in zip(prefixes, names, strict=True) for t in _tables(metrics, *pair)]


def _tables(metrics: Mapping[str, float | None], prefix: str, name: str) -> list[Table]:
    """A last column gives the reason for any "n/a"."""
    kinds = [kind for kind in KINDS if f"{prefix}{kind}_mAP" in metrics]
    start = f"{prefix}{kinds[0]}_{BY_CLASS}"
    classes = [key.removeprefix(start) for key in metrics if key.startswith(start)]

    def table(heading: list[str], rows: list[tuple[str, str, str]]) -> Table:
        lines = [[*heading, ""]]
        for key, title, reason in rows:
            keys = [f"{prefix}{kind}_{key}" for kind in kinds]
            if all(name in metrics for name in keys):
                cells = [_cell(metrics[k]) for k in keys]
                lines.append([title, *cells, reason if "n/a" in cells else ""])
        return lines if any(line[-1] for line in lines) else [line[:-1] for line in lines]

    figures = [(key, title, _reason(title.split()[-1])) for key, title in FIGURES.items()]
    figures += [(f"AP{key}", f"AP {word}", _reason("")) for key, word in FREQUENCIES.items()]
    by_class = [(BY_CLASS + name, name, "no labelled object of this class") for name in classes]
    tables = [
        table([f"Figure{name}", *(KINDS[kind] for kind in kinds)], figures),
        table([f"Class{name}", *(f"{KINDS[kind]} AP" for kind in kinds)], by_class),
    ]
    return [lines for lines in tables if len(lines) > 1]


def _reason(size: str) -> str:
    detail = f" is {size} ({AREA_RANGES[size]})" if size in AREA_RANGES else ""
    return f"no labelled object{detail}"


def class_table(evaluation: Evaluation, confusion: np.ndarray) -> Table:
    """A row for each class that is labelled or detected. See `Mistakes.confusion`."""
    kinds = list(evaluation.rankings)
    heading = ["Class", "Labelled", "Detected", "Right", "Precision", "Recall"]
    rows = [[*heading, *(f"{KINDS[kind]} AP" for kind in kinds)]]
    counts = zip(confusion.sum(1), confusion.sum(0), confusion.diagonal(), strict=True)
    for name, (labelled, detected, right) in zip(evaluation.classes, counts, strict=False):
        rates = [right / total if total else None for total in (detected, labelled)]
        rates += [evaluation.metrics.get(f"{kind}_{BY_CLASS}{name}") for kind in kinds]
        if labelled or detected:
            rows.append([name, *map(str, (labelled, detected, right)), *map(_cell, rates)])
    return rows


def _cell(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def interval_text(interval: Sequence[float], sign: str = "") -> str:
    return f"[{interval[0]:{sign}.3f}, {interval[1]:{sign}.3f}]"


def error_table(breakdown: Breakdown) -> Table:
    counts = Counter(error.kind for error in breakdown.errors)
    rows = [[kind, str(counts[kind]), _cell(cost)] for kind, cost in breakdown.costs.items()]
    return [["Kind", "Mistakes", "Box AP50 lost"], *rows]
