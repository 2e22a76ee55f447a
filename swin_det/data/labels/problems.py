"""What is wrong with a user's files, gathered by kind so that all of it is reported at once."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from swin_det.errors import InputError, printable, some_of


@dataclass
class Problem:
    severity: Literal["error", "warning"]  # an error stops the work
    file: str
    kind: str
    remedy: str
    items: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return printable(f"{self.kind} ({len(self.items)}): {some_of(self.items)}. {self.remedy}")


class Problems:
    def __init__(self, file: Path) -> None:
        self._file = str(file)
        self._by_kind: dict[str, Problem] = {}
        self.notes: list[str] = []

    def note(self, text: str) -> None:
        """For what is worth knowing, and needs no remedy."""
        self.notes.append(printable(text))

    def error(self, kind: str, item: str, remedy: str) -> None:
        self._add(Problem("error", self._file, kind, remedy), item)

    def warn(self, kind: str, item: str, remedy: str) -> None:
        self._add(Problem("warning", self._file, kind, remedy), item)

    def _add(self, problem: Problem, item: str) -> None:
        self._by_kind.setdefault(problem.kind, problem).items.append(item)

    def found(self) -> list[Problem]:
        return sorted(self._by_kind.values(), key=lambda problem: problem.severity)


def describe(problems: Iterable[Problem]) -> str:
    by_file: dict[str, list[str]] = {}
    for problem in problems:
        lines = by_file.setdefault(problem.file, [f"{printable(problem.file)}:"])
        lines.append(f"  {problem.severity}: {problem}")
    return "\n".join(line for lines in by_file.values() for line in lines)


def refuse_errors(problems: list[Problem]) -> None:
    if any(problem.severity == "error" for problem in problems):
        raise InputError(f"Fix these errors before using the data.\n{describe(problems)}")
