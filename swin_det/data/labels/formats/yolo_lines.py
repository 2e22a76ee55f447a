"""The lines of YOLO's label files: a class, then a box or a polygon in normalised coordinates.

Predictions add a score, and tracking an id after that. A line alone cannot tell those from a
polygon that was cut short, so the whole split decides.
"""

from collections.abc import Iterator
from math import isfinite
from typing import NamedTuple

import numpy as np

from swin_det.data.labels.problems import Problems
from swin_det.data.values import Record

_BOX = 4  # numbers
_LOWEST, _HIGHEST = -0.5, 1.5  # beyond these, the numbers are hardly normalised
_POINT_REACH, _MOST = 0.55, 0.9  # of a box's side from its centre, and the share of points within
_SAMPLED_ROWS, _MAX_POSE = 200, 1500  # a face mesh has under 500 points


class Line(NamedTuple):
    image_id: int
    place: str
    text: str
    label: float
    values: list[float]  # none if it is not all numbers

    @classmethod
    def of(cls, image_id: int, place: str, text: str) -> "Line":
        try:
            label, *values = map(float, text.split())
        except ValueError:
            label, values = 0, []
        return cls(image_id, place, text, label, values if isfinite(sum(values)) else [])

    def __str__(self) -> str:
        return f"{self.place} ({self.text[:40]!r})"


def objects_in(lines: list[Line], names: dict[int, str], problems: Problems) -> Iterator[Record]:
    lines = _without_poses(lines, problems)
    tails = [line.values[-1] for line in lines if len(line.values) > _BOX]
    has_ids = _has_track_ids(lines, tails)
    rows = [_without_id(line.values) if has_ids else line.values for line in lines]
    has_scores, longer = all(len(row) % 2 for row in rows), 0
    for line, values in zip(lines, rows, strict=True):
        score = 1.0
        if len(values) == _BOX + 1 or (has_scores and values and 0 <= values[-1] <= 1):
            *values, score = values
        if len(values) < _BOX or len(values) % 2:
            remedy = "Write `class x y width height`, or `class x y x y ...` for a polygon."
            problems.error("malformed lines", str(line), remedy)
        elif line.label not in names:
            remedy = (
                f"There are {len(names)} names, counted from 0. Add the name, or mend the line."
            )
            problems.error("lines of a class with no name", str(line), remedy)
        elif min(values) < _LOWEST or max(values) > _HIGHEST:
            remedy = "Divide them by the image's width and height."
            problems.error("lines whose coordinates are not normalised", str(line), remedy)
        else:
            longer += len(values) < len(line.values)
            yield _record(line, values, score)
    if longer:
        problems.note(
            f"{longer} lines have a score or a track id after the coordinates, such as a sixth "
            "column after a box. It is left out of the labels."
        )


def _record(line: Line, values: list[float], score: float) -> Record:
    record: Record = dict(id=line.place, image_id=line.image_id, category_id=int(line.label))
    record["score"] = score
    if len(values) > _BOX:
        record["segmentation"] = [values]
    else:
        x, y, width, height = values
        record["bbox"] = [x - width / 2, y - height / 2, width, height]
    return record


def _without_poses(lines: list[Line], problems: Problems) -> list[Line]:
    """A box with one keypoint is as long as a triangle with an id, so other lines must agree."""
    longer = [line for line in lines if len(line.values) > _BOX]
    poses = [line for line in longer if _is_like_a_pose(line.values)]
    if len(poses) < len(longer):
        poses = [line for line in poses if len(line.values) > _BOX + 3]
    if _are_boxes_with_points([line.values for line in lines]):
        poses = lines
    for line in poses:
        remedy = "swin-det does not train keypoints. Export the labels as boxes or polygons."
        problems.error("lines of YOLO pose labels", line.place, remedy)
    refused = set(map(id, poses))
    return [line for line in lines if id(line) not in refused]


def _is_like_a_pose(values: list[float]) -> bool:
    flags = set(values[6::3])  # of each keypoint, whether it is visible
    is_no_polygon = len(values) % 2 == 1 or 2 in flags
    return len(values) % 3 == 1 and flags <= {0, 1, 2} and is_no_polygon


def _are_boxes_with_points(rows: list[list[float]]) -> bool:
    """Return whether rows as long as polygons are each a box, and keypoints that lie in it.

    A polygon's first four numbers make a box that holds its other corners too. But its second
    corner is then in that box as well, and its outline does not cross itself.
    """
    lengths = set(map(len, rows))
    if len(lengths) != 1 or not _BOX + 2 <= (length := lengths.pop()) <= _MAX_POSE:
        return False
    values = np.array(rows[:_SAMPLED_ROWS])
    centres, sides = values[:, None, :2], values[:, None, 2:_BOX]  # [rows, 1, 2]

    def in_box(points: np.ndarray) -> np.ndarray:
        return (abs(points - centres) <= _POINT_REACH * sides).all(2)

    for step in (2, 3):  # with three, each point has a flag or a score
        if (length - _BOX) % step == 0 and (values[:, :_BOX] <= 1).all():
            points = values[:, _BOX:].reshape(len(values), -1, step)[..., :2]
            is_given = points.any(2)  # one that is not labelled is at 0, 0
            if is_given.any() and in_box(points)[is_given].mean() >= _MOST:
                outlines = values[:, : length // 2 * 2].reshape(len(values), -1, 2)
                is_polygon = in_box(sides)[:, 0] & list(map(_is_simple, outlines))
                return bool(is_polygon.mean() < 0.5)
    return False


def _is_simple(outline: np.ndarray) -> bool:
    """Return whether no two edges of a polygon [N, 2] cross."""
    edges, offsets = np.roll(outline, -1, 0) - outline, outline[None] - outline[:, None]
    # [edge, corner]: on which side of each edge each corner lies
    sides = edges[:, None, 0] * offsets[..., 1] - edges[:, None, 1] * offsets[..., 0]
    straddles = sides * np.roll(sides, -1, 1) < -1e-12
    return not (straddles & straddles.T).any()


def _has_track_ids(lines: list[Line], tails: list[float]) -> bool:
    if any(tail > _HIGHEST and tail.is_integer() for tail in tails):
        return True
    # With one object to track, every line is a box, a score and the id 1.
    return len(lines) > 2 and all(line.values[_BOX + 1 :] == [1] for line in lines)


def _without_id(values: list[float]) -> list[float]:
    return values[:-1] if len(values) > _BOX and values[-1].is_integer() else values
