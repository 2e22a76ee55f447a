"""A COCO `results.json` that is written as results come, and kept however the run ends."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from swin_det.data.labels.seen import Seen
from swin_det.data.values import Record
from swin_det.files import replacing, writing_to
from swin_det.log import logger
from swin_det.work_folder import ORIGIN, PREDICTIONS, keep_unfinished, rename_earlier

_END = b"\n]\n"


class ResultsFile:
    """The file is valid JSON after each image, so a kill or a full disk loses only the next."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path = file, path
        self.images = self.objects = 0  # images count frames too
        self._written = 0  # before `_END`
        self._append(b"[")

    def add(self, records: Sequence[Record]) -> None:
        """Add one image's objects."""
        text = "".join(f",\n{json.dumps(record)}" for record in records)
        self._append((text if self.objects else text[1:]).encode())
        self.images, self.objects = self.images + 1, self.objects + len(records)

    def _append(self, text: bytes) -> None:
        with writing_to(self._path):
            try:
                self._write_end(text + _END)
            except BaseException:
                self._write_end(_END)  # over the bytes that it had, so it needs no more space
                self._file.truncate()
                raise
        self._written += len(text)

    def _write_end(self, text: bytes) -> None:
        self._file.seek(self._written)
        while text:
            text = text[self._file.write(text) :]


@contextmanager
def writing_results(
    folder: Path, seen: Seen | None = None, min_score: float = 0
) -> Iterator[ResultsFile]:
    """An earlier file is renamed. With no image done, it stays as it is. `seen` and `min_score` are
    kept beside the results, for `eval` to know what it may score."""
    path, partial = folder / PREDICTIONS, folder / f"{PREDICTIONS}.partial"
    with writing_to(path):
        if partial.is_file() and partial.stat().st_size > len(b"[" + _END):  # from a killed run
            keep_unfinished(partial, path)
        file = partial.open("wb", buffering=0)
    results, is_complete = None, False
    try:
        yield (results := ResultsFile(file, path))
        is_complete = True
    finally:
        with writing_to(path), file:
            if results and results.images:
                os.fsync(file.fileno())
                file.close()
                rename_earlier(path)
                (folder / ORIGIN).unlink(missing_ok=True)
                partial.replace(path)
                origin = dict(min_score=min_score, seen=seen and seen.to_text())
                if is_complete:
                    with replacing(folder / ORIGIN, is_durable=False) as beside:
                        beside.write(json.dumps(origin).encode())
                if not is_complete:
                    logger.info(f"{path} has the results of the first {results.images} images.")
            else:
                file.close()
                partial.unlink()
