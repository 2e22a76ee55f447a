"""Results as text."""

from collections.abc import Mapping

from terminaltables import AsciiTable

from swin_det.errors import printable


def print_scores(metrics: Mapping[str, float | None]) -> None:
    from swin_det.evaluation.tables import score_tables

    tables = score_tables(metrics)
    for heading, *rows in tables:
        print(table(heading, rows))
    if metrics and not tables:  # those of a metric that is not COCO's
        print(table(["Metric", "Value"], [[key, str(value)] for key, value in metrics.items()]))


def table(heading: list[str], rows: list[list[str]]) -> str:
    cells = AsciiTable([heading, *([printable(cell) for cell in row] for row in rows)])
    cells.justify_columns = {n: "right" for n, title in enumerate(heading) if n and title}
    return cells.table
