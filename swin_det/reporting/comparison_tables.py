"""The records of `compare` as rows of text to read, or as one table of values."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from swin_det.evaluation.bootstrap import FEWEST_IMAGES
from swin_det.evaluation.tables import Table, interval_text

Records = Sequence[Mapping[str, Any]]

MAX_SETTINGS = 20
_MAX_CELL = 48
_KINDS = ("box", "mask")


def reading_tables(records: Records) -> list[Table]:
    """Return the scores, then AP by class and the settings that differ, where there are any."""
    tables = [_scores(records), *(_classes(records, kind) for kind in _KINDS), _settings(records)]
    return [table for table in tables if len(table) > 1]


def footnotes(records: Records) -> list[str]:
    notes = ["Brackets hold 95% intervals, from resampling the images."]
    if any(tuple(record["box_interval"] or ()) == (0, 1) for record in records):
        notes.append(f"Fewer than {FEWEST_IMAGES} labelled images say too little to narrow them.")
    if len(records) > 1:
        notes.append(
            "A difference is from the first row. If its interval holds 0, it may be chance."
        )
    if any(len(record["runs"]) > 1 for record in records):
        notes.append("± is the standard deviation over seeds, which the intervals leave out.")
    if (more := len(records[0]["settings"]) - MAX_SETTINGS) > 0:
        notes.append(f"{more} more settings differ; --json and --format csv have them all.")
    return notes


def _scores(records: Records) -> Table:
    columns = {"Run": [record["name"] for record in records]}
    for kind in _KINDS:
        if any(record[f"{kind}_ap"] is not None for record in records):
            columns[f"{kind.title()} AP"] = [_ap(record, kind) for record in records]
            if len(records) > 1:
                columns[f"{kind.title()} difference"] = [_difference(r, kind) for r in records]
    columns["Parameters"] = [_amount(record["parameters"], 1e6, "M") for record in records]
    columns["Trainable"] = [_amount(r["trainable_parameters"], 1e6, "M") for r in records]
    columns["Multiply-adds"] = [_amount(record["multiply_adds"], 1e9, "G") for record in records]
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def _ap(record: Mapping[str, Any], kind: str) -> str:
    ap, deviation = record[f"{kind}_ap"], record[f"{kind}_sd"]
    if ap is None:
        return "n/a"
    spread = "" if deviation is None else f" ± {deviation:.3f}"
    return f"{ap:.3f}{spread} {interval_text(record[f'{kind}_interval'])}"


def _difference(record: Mapping[str, Any], kind: str) -> str:
    difference = record.get(f"{kind}_difference")
    if difference is None:
        return ""
    return f"{difference:+.3f} {interval_text(record[f'{kind}_difference_interval'], '+')}"


def _amount(count: int | None, unit: float, suffix: str) -> str:
    if count is None:
        return "n/a"
    return f"{count / unit:.{1 if count >= unit else 3}f}{suffix}"


def _classes(records: Records, kind: str) -> Table:
    by_record = [record[f"{kind}_ap_by_class"] for record in records]
    names = dict.fromkeys(name for each in by_record for name in each)
    if len(names) < 2:  # the scores say it all
        return []
    rows = [
        [name, *(f"{e[name]:.3f}" if name in e else "n/a" for e in by_record)] for name in names
    ]
    return [[f"{kind.title()} AP by class", *(record["name"] for record in records)], *rows]


def _settings(records: Records) -> Table:
    rows = [["Setting", *(record["name"] for record in records)]]
    for key in list(records[0]["settings"])[:MAX_SETTINGS]:
        texts = [_setting_text(record["settings"][key]) for record in records]
        rows.append([key, *(t if len(t) <= _MAX_CELL else t[:_MAX_CELL] + "..." for t in texts)])
    return rows


def _setting_text(value: Any) -> str:
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def value_table(records: Records) -> list[list[Any]]:
    """Return a heading and a row for each record, with one number or text in each cell."""
    rows = [_values(record) for record in records]
    heading = list(dict.fromkeys(key for row in rows for key in row))
    return [heading, *([row.get(key) for key in heading] for row in rows)]


def _values(record: Mapping[str, Any]) -> dict[str, Any]:
    cells = dict(name=record["name"], runs=len(record["runs"]))
    for kind in _KINDS:
        for figure in ("ap", "sd", "interval", "difference", "difference_interval"):
            key = f"{kind}_{figure}"
            if figure.endswith("interval"):
                cells[f"{key}_low"], cells[f"{key}_high"] = record.get(key) or (None, None)
            else:
                cells[key] = record.get(key)
    cells |= {key: record[key] for key in ("parameters", "multiply_adds", "trainable_parameters")}
    for kind in _KINDS:
        cells |= {f"{kind}_ap/{name}": ap for name, ap in record[f"{kind}_ap_by_class"].items()}
    for key, value in record["settings"].items():
        cells[key] = _setting_text(value) if isinstance(value, list | dict) else value
    return cells
