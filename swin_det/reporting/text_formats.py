"""Tables as Markdown, LaTeX and CSV, in which a user's text stays text."""

import csv
import re
from collections.abc import Iterable, Sequence
from io import StringIO

from swin_det.errors import printable

_FORMULA = re.compile(r"\s*[=+\-@]")
_NUMBER_OR_DATE = re.compile(r"(?![1-9]\d{0,10}$|0$)(?=.*\d)[\d\s.,:/%eE+-]+|(?i:true|false)")
# An underscore within a word, and brackets that start no link, mean nothing in Markdown.
_MARKDOWN = re.compile(r"[\\`*|~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[]")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
)


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading. All columns but the first are set to the right."""
    lines = [[_markdown_text(cell) for cell in row] for row in rows]
    lines.insert(1, ["---", *["---:"] * (len(rows[0]) - 1)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", printable(text)).translate(_ENTITIES)


def latex_table(rows: Sequence[Sequence[str]]) -> str:
    """As `markdown_table`. It needs no LaTeX package."""
    heading, *body = (" & ".join(map(_latex_text, row)) + r" \\" for row in rows)
    start = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    return "\n".join([start, r"\hline", heading, r"\hline", *body, r"\hline", r"\end{tabular}"])


def _latex_text(text: str) -> str:
    escaped = re.sub(
        r"-(?=-)|[!?](?=`)", r"\g<0>{}", printable(text).translate(_LATEX)
    )  # ligatures
    if escaped.lstrip().startswith(("[", "*")):  # the row before would take it for an option
        return "{}" + escaped
    return escaped


def csv_table(rows: Iterable[Sequence[object]]) -> str:
    """Strings stay text in a spreadsheet, numbers stay numbers, and None is an empty cell."""
    writer = csv.writer(text := StringIO(), lineterminator="\n")
    for row in rows:
        writer.writerow([_spreadsheet_text(c) if isinstance(c, str) else c for c in row])
    return text.getvalue()


def _spreadsheet_text(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running "=A1", or reading "007" as a number."""
    is_at_risk = _FORMULA.match(text) or _NUMBER_OR_DATE.fullmatch(text)
    return f"'{printable(text)}" if is_at_risk else printable(text)
