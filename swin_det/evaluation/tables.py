"""Scores as rows of text, for a terminal or a page."""

from collections.abc import Mapping

from swin_det.data.masks import AREA_RANGES
from swin_det.evaluation.coco import BY_CLASS, FIGURES, KINDS

Table = list[list[str]]  # the first row is the heading


def set_prefixes(metrics: Mapping[str, object]) -> list[str]:
    """One for each set that was scored, such as "coco/"."""
    ends = [f"{kind}_mAP" for kind in KINDS]
    return list(dict.fromkeys(k.removesuffix(e) for k in metrics for e in ends if k.endswith(e)))


def score_tables(metrics: Mapping[str, float | None]) -> list[Table]:
    """For each set, the twelve figures, then AP by class."""
    prefixes = set_prefixes(metrics)
    names = [f" ({prefix.rstrip('/')})" * (len(prefixes) > 1) for prefix in prefixes]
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
                cells = ["n/a" if metrics[k] is None else f"{metrics[k]:.3f}" for k in keys]
                lines.append([title, *cells, reason if "n/a" in cells else ""])
        return lines if any(line[-1] for line in lines) else [line[:-1] for line in lines]

    figures = [(key, title, _reason(title.split()[-1])) for key, title in FIGURES.items()]
    by_class = [(BY_CLASS + name, name, "no labelled object of this class") for name in classes]
    tables = [
        table([f"Figure{name}", *(KINDS[kind] for kind in kinds)], figures),
        table([f"Class{name}", *(f"{KINDS[kind]} AP" for kind in kinds)], by_class),
    ]
    return [lines for lines in tables if len(lines) > 1]


def _reason(size: str) -> str:
    detail = f" is {size} ({AREA_RANGES[size]})" if size in AREA_RANGES else ""
    return f"no labelled object{detail}"
