"""What is found out before a run has a log. It goes there, and into the report."""

import logging

from swin_det.data.splits import RunData, warnings_of
from swin_det.errors import printable

_TITLES = dict(train="Training", val="Validation", test="Test data")


class Notes(list[tuple[int, str]]):
    def info(self, text: str) -> None:
        self.append((logging.INFO, printable(text)))

    def warn(self, text: str) -> None:
        self.append((logging.WARNING, printable(text)))

    def describe(self, data: RunData) -> None:
        for problem in warnings_of(data):
            self.warn(f"{problem.file}: {problem}")
        files = {split.location.file: split.whole_file for each in data.values() for split in each}
        for file, labels in files.items():
            for note in labels.notes:
                self.info(f"{file}: {note}")
        for phase, splits in data.items():
            for split in splits:
                self.info(f"{_TITLES[phase]}: {split}.")
