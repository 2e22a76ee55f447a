"""A COCO `results.json` that is written as results come, and kept however the run ends."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from swin_det.data.values import Id
from swin_det.errors import tell
from swin_det.files import keep_unfinished, set_aside, writing_to
from swin_det.predictor.detections import Detections

_END = b"\n]\n"
RESULTS = "results.json"


class ResultsFile:
    """The file is valid JSON after each image, so a kill or a full disk loses only the next."""

    def __init__(self, file: BinaryIO, path: Path, category_ids: Sequence[Id]) -> None:
        self._file, self._path, self._category_ids = file, path, category_ids
        self.images = self.objects = 0  # images count frames too
        self._written = 0  # before `_END`
        self._append(b"[")

    def add(self, found: Detections, image: dict[str, Any]) -> None:
        lines: list[str] = []
        for index, (left, top, right, bottom) in enumerate(found.boxes.tolist()):
            record = image | dict(
                category_id=self._category_ids[found.labels[index]],
                category_name=found.class_names[index],
                bbox=[round(side, 3) for side in (left, top, right - left, bottom - top)],
                score=float(found.scores[index]),
            )
            if found.patches is not None:
                record["segmentation"] = found.patches[index].to_rle(*found.size)
            separator = ",\n" if self.objects or lines else "\n"
            lines.append(separator + json.dumps(record))
        self._append("".join(lines).encode())
        self.images, self.objects = self.images + 1, self.objects + len(lines)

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
def writing_results(folder: Path, category_ids: Sequence[Id]) -> Iterator[ResultsFile]:
    """An earlier file is renamed. With no image done, it stays as it is."""
    path, partial = folder / RESULTS, folder / f"{RESULTS}.partial"
    with writing_to(path):
        if partial.is_file() and partial.stat().st_size > len(b"[" + _END):  # from a killed run
            keep_unfinished(partial, path)
        file = partial.open("wb", buffering=0)
    results, is_complete = None, False
    try:
        yield (results := ResultsFile(file, path, category_ids))
        is_complete = True
    finally:
        with writing_to(path), file:
            if results and results.images:
                os.fsync(file.fileno())
                file.close()
                set_aside(path)
                partial.replace(path)
                if not is_complete:
                    tell(f"{path} has the results of the first {results.images} images.")
            else:
                file.close()
                partial.unlink()
