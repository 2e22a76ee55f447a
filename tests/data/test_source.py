import random
from dataclasses import replace

import pytest

from swin_det.data.labels.annotations import read_annotations
from swin_det.data.labels.earlier_holdout import divide
from swin_det.data.labels.source import DataSource
from swin_det.data.media.paths import ImageFinder
from swin_det.errors import InputError
from tests.datasets import annotation_file


def lay_out(folder, paths):
    for path in map(folder.joinpath, paths.split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}" if path.stem == "notes" else '{"images": [], "annotations": []}')


@pytest.mark.parametrize(
    ("paths", "training", "validation"),
    [
        (
            "annotations/instances_train2017.json annotations/instances_val2017.json "
            "annotations/captions_val2017.json train2017/a.jpg val2017/a.jpg",
            "annotations/instances_train2017.json train2017",
            "annotations/instances_val2017.json val2017",
        ),
        (
            "train/_annotations.coco.json valid/_annotations.coco.json test/_annotations.coco.json",
            "train/_annotations.coco.json train",
            "valid/_annotations.coco.json valid",
        ),
        (
            "annotations/instances_Train.json annotations/instances_Validation.json "
            "images/Train/a.jpg images/Validation/a.jpg",
            "annotations/instances_Train.json images/Train",
            "annotations/instances_Validation.json images/Validation",
        ),
        ("train.json val.json images/a.jpg", "train.json images", "val.json images"),
        (
            "annotations/instances_default.json images/a.jpg",
            "annotations/instances_default.json images",
            None,
        ),
        ("result.json notes.json ._result.json images/a.jpg", "result.json images", None),
        ("export/labels.json export/a.jpg", "export/labels.json export", None),
    ],
    ids=["coco", "roboflow", "cvat project", "home-made", "cvat", "label studio", "unzipped"],
)
def test_layouts(paths, training, validation, tmp_path):
    lay_out(tmp_path, paths)
    parts = (None, None) if validation else ("train", "val")
    assert DataSource(tmp_path).for_training() == tuple(
        (*map(tmp_path.joinpath, split.split()), part, part is not None, ())
        for split, part in zip((training, validation or training), parts, strict=True)
    )


def test_never_guesses(tmp_path):
    lay_out(tmp_path, "monday.json tuesday.json")
    with pytest.raises(InputError, match=r"monday\.json, .*tuesday\.json.*--train-file"):
        DataSource(tmp_path).for_training()
    training, validation = DataSource(tmp_path, "tuesday.json", "monday.json").for_training()
    assert (training.file.stem, validation.file.stem) == ("tuesday", "monday")


def test_a_namesake_is_not_taken_for_a_missing_image(tmp_path):
    lay_out(tmp_path, "train/1.jpg val/2.jpg a/3.jpg b/3.jpg")
    assert ImageFinder(tmp_path, None).find("val\\1.jpg") == []
    assert ImageFinder(tmp_path, "val").find("1.jpg") == []
    assert len(ImageFinder(tmp_path, None).find("3.jpg")) == 2
    assert ImageFinder(tmp_path, None).find("D:\\b\\3.jpg") == [tmp_path / "b/3.jpg"]


def test_the_held_out_images_do_not_depend_on_order(shapes):
    labels = read_annotations(annotation_file(shapes, "train"))
    shuffled = replace(labels, images=random.Random(0).sample(labels.images, 8))
    training, held_out, again = (
        {image.id for image in divide(whole, True)[part].images}
        for whole, part in ((labels, "train"), (labels, "val"), (shuffled, "val"))
    )
    assert (len(training), len(held_out), len(training | held_out)) == (6, 2, 8)
    assert held_out == again
