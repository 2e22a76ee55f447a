"""A COCO `results.json` that is written as results come, and kept however the run ends."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from swin_det.data.values import Id
from swin_det.errors import tell
from swin_det.files import replacing, set_aside
from swin_det.predictor.detections import Detections

RESULTS = "results.json"


class ResultsFile:
    def __init__(self, file: BinaryIO, category_ids: Sequence[Id]) -> None:
        self._file, self._category_ids = file, category_ids
        self.images = self.objects = 0  # images count frames too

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
        self._file.write("".join(lines).encode())  # at once, so that no image is kept in part
        self.images, self.objects = self.images + 1, self.objects + len(lines)


@contextmanager
def writing_results(folder: Path, category_ids: Sequence[Id]) -> Iterator[ResultsFile]:
    """An earlier file is renamed. With no image done, it stays as it is."""
    path, failure = folder / RESULTS, None
    with replacing(path) as file:
        file.write(b"[")
        results = ResultsFile(file, category_ids)
        try:
            yield results
        except BaseException as error:
            if not results.images:
                raise
            failure = error
        file.write(b"\n]\n")
        file.flush()
        set_aside(path)
    if failure is not None:
        tell(f"{path} has the results of the first {results.images} images.")
        raise failure
