"""The command that sets runs side by side: `compare`."""

import json
from argparse import ArgumentParser

from swin_det.cli import flags
from swin_det.cli.printing import table
from swin_det.constants import TABLE_FORMATS
from swin_det.errors import InputError


def add_compare(parser: ArgumentParser) -> None:
    """Compare runs: AP with its interval, paired differences, and the settings that differ."""
    text = "work folders of train or test; differences are from the first"
    parser.add_argument("runs", nargs="+", metavar="RUN", help=text)
    text = "the format of the tables; default: plain text"
    parser.add_argument("--format", dest="form", choices=TABLE_FORMATS, help=text)
    flags.add_json(parser)


def run_compare(runs: list[str], form: str | None, as_json: bool) -> None:
    from swin_det.evaluation.comparison import compare
    from swin_det.reporting.comparison_tables import footnotes, reading_tables, value_table
    from swin_det.reporting.text_formats import csv_table, latex_table, markdown_table

    if as_json and form:
        raise InputError("Give either --json or --format.")
    records = compare(runs)
    tables, notes = reading_tables(records), footnotes(records)
    if as_json:
        print(json.dumps(records, indent=2))
    elif form == "csv":
        print(csv_table(value_table(records)), end="")
    elif form == "latex":
        print(*map(latex_table, tables), "\n".join(f"% {note}" for note in notes), sep="\n\n")
    elif form == "markdown":
        print(*map(markdown_table, tables), " ".join(notes), sep="\n\n")
    else:
        print(*(table(heading, rows) for heading, *rows in tables), *notes, sep="\n")
