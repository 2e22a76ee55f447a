"""Small label files in each format, and what `check` makes of them."""

import json

from swin_det.data.labels.source import DataSource
from swin_det.data.labels.summary import check

BOX = "0 0.5 0.25 0.25 0.2\n"  # [30, 9, 20, 12] in an image of 80x60


def objects(labels):
    """Sorted: the image's name, the class and the box."""
    names = {image.id: image.file_name.rpartition("/")[2] for image in labels.images}
    return sorted(
        (names[i.image_id], labels.categories[i.category_id], i.bbox) for i in labels.instances
    )


def problems(labels):
    return "\n".join(f"{problem.severity}: {problem}" for problem in labels.problems)


class Checked:
    """All that `check` says of a folder."""

    def __init__(self, data, **flags):
        self.splits, summaries = zip(*check(DataSource(data, **flags)), strict=True)
        self.images = [len(labels.images) for labels in self.splits]
        self.objects = [len(labels.instances) for labels in self.splits]
        self.problems = "\n".join(filter(None, map(problems, summaries)))
        self.notes = "\n".join(note for summary in summaries for note in summary.notes)
        self.account = summaries[0].account


def voc(*things, size="<size><width>80</width><height>60</height></size>", filename="a.jpg"):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    parts = (
        f"<object><name>{name}</name>{more}\n<bndbox>{corners.format(*box)}</bndbox></object>"
        for name, box, more in things
    )
    return f"<annotation>\n<filename>{filename}</filename>{size}\n{''.join(parts)}</annotation>\n"


def labelme(*shapes, **fields):
    shapes = [
        dict(label="cat", shape_type=kind, points=points) | more for kind, points, more in shapes
    ]
    sizes = dict(imagePath="a.jpg", imageWidth=80, imageHeight=60)
    return json.dumps(dict(shapes=shapes) | sizes | fields, indent=1)


CAT = ("cat", (31, 10, 50, 21), "")
ONE_CAT = {
    "yolo": {"classes.txt": "cat\ndog\n", "labels/a.txt": BOX, "images/a.jpg": None},
    "yaml": {
        "data.yaml": "train: images\nnames:\n  0: cat\n",
        "labels/a.txt": BOX,
        "images/a.jpg": None,
    },
    "voc": {
        "Annotations/a.xml": voc(CAT),
        "JPEGImages/a.jpg": None,
        "ImageSets/Main/train.txt": "a\n",
    },
    "labelimg": {"a.xml": voc(CAT), "a.jpg": None},
    "labelme": {"a.json": labelme(("rectangle", [[50, 9], [30, 21]], {})), "a.jpg": None},
}
