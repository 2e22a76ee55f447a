"""Time `check` on generated YOLO and VOC sets of 10,000 and 100,000 images."""

from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from PIL import Image

from swin_det.data.labels.source import DataSource
from swin_det.data.labels.summary import check

_OBJECTS = 7  # an image, as in COCO
_CORNERS = "<xmin>{}</xmin><ymin>9</ymin><xmax>40</xmax><ymax>30</ymax>"
_OBJECT = f"<object><name>cat</name><bndbox>{_CORNERS}</bndbox></object>"
_LABELS = {
    "YOLO": (".txt", "".join(f"0 0.5{n} 0.5 0.25 0.25\n" for n in range(_OBJECTS))),
    "VOC": (
        ".xml",
        f"<annotation>{''.join(map(_OBJECT.format, range(1, _OBJECTS + 1)))}</annotation>",
    ),
}


def seconds_to_check(root: Path, count: int, suffix: str, text: str) -> float:
    Image.new("RGB", (64, 48)).save(picture := BytesIO(), "JPEG")
    for folder in ("images", "labels"):
        (root / folder).mkdir()
    (root / "classes.txt").write_text("cat")
    for number in range(count):
        (root / "images" / f"{number}.jpg").write_bytes(picture.getvalue() + str(number).encode())
        (root / "labels" / f"{number}{suffix}").write_text(text)
    start = perf_counter()
    ((_, summary),) = check(DataSource(root))
    assert summary.instances == count * _OBJECTS and not summary.problems
    return perf_counter() - start


def main() -> None:
    for name, labels in _LABELS.items():
        for count in (10_000, 100_000):
            with TemporaryDirectory() as folder:
                seconds = seconds_to_check(Path(folder), count, *labels)
                print(
                    f"{name}, {count:,} files: {seconds:.1f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
