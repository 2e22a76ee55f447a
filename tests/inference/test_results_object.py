"""`Detections`, and the forms of input and the options of `Detector`."""

import json
import pickle
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as rle
from torchvision.ops import box_iou

from swin_det import Detections, Detector, InputError
from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.data.geometry.objects import Detection
from tests.datasets import write_source
from tests.manual import for_each_version
from tests.predictions import assert_same


@pytest.fixture(scope="module")
def detector(trained):
    return Detector.load(trained[0] / "best.pth")


@pytest.fixture
def path(shapes):
    return shapes / "val/0001.png"


@pytest.fixture
def found():
    """Forty squares in a row, of which every fourth is a cat."""
    square = np.ones((9, 9), bool)
    items = [
        Detection(
            np.array([x, 30, x + 9, 39]), 1 - x / 1000, int(x % 40 > 0), CroppedMask(square, x, 30)
        )
        for x in range(0, 400, 10)
    ]
    return Detections.of(items, ["cat", "dog"], (50, 400), has_masks=True)


@pytest.mark.parametrize(
    "index",
    [3, -1, slice(2, 9, 3), slice(0), [5, 1], np.arange(40) % 3 == 0, torch.tensor([7]), []],
)
def test_selecting_is_numpys(index, found):
    rows, part = np.atleast_1d(np.arange(40)[index]), found[index]
    for field in ("boxes", "scores", "labels", "masks", "class_names"):
        np.testing.assert_array_equal(getattr(part, field), np.array(getattr(found, field))[rows])


def test_counts_and_printing(found):
    assert list(found.counts().items()) == [("dog", 30), ("cat", 10)]
    assert len(list(found)) == 40
    assert str(found).splitlines()[:2] == [
        "Detections in 400x50 pixels, with masks: 30 dog, 10 cat",
        "  1.00 cat [0, 30, 9, 39]",
    ]
    assert len(str(found)) < 300
    assert str(found[:0]).endswith("nothing")
    assert pickle.loads(pickle.dumps(found)).counts() == found.counts()
    for index in ("cat", 40, True):
        with pytest.raises(IndexError):
            found[index]


def test_neighbours_of_a_class_are_drawn_apart(found):
    black = np.zeros((50, 400, 3), np.uint8)
    picture = found.draw(black)
    inside = [picture.getpixel((x + 4, 35)) for x in (10, 20, 30)]
    assert len({*inside, (0, 0, 0)}) == 4
    assert not black.any()
    with pytest.raises(InputError, match="400x50 image, and this one is 400x20"):
        found.draw(black[:20])


def test_tensors_bytes_and_opencvs_order(detector, path):
    expected, pixels = detector.predict(path), np.array(Image.open(path))
    for photo in (path.read_bytes(), torch.from_numpy(pixels).permute(2, 0, 1)):
        assert_same(detector.predict(photo), expected)
    assert_same(detector.predict(cv2.imread(str(path)), bgr=True), expected)
    assert not np.array_equal(detector.predict(cv2.imread(str(path))).scores, expected.scores)
    for photo in (b"", b"no image", torch.rand(3, 9, 9)):
        with pytest.raises(InputError, match="image"):
            detector.predict(photo)


def test_each_of_one_image_a_folder_or_a_video(detector, path, tmp_path):
    for photo in (path, str(path), path.read_bytes(), np.array(Image.open(path)), Image.open(path)):
        (found,) = detector.predict_each(photo)
        assert_same(found, detector.predict(path))
    assert len(list(detector.predict_each(np.zeros((2, 32, 32, 3), np.uint8)))) == 2

    shutil.copy(path, tmp_path / "a.png")
    write_source(tmp_path / "b.mov", (64, 48), [0, 40, 80])
    frames = [found.frame for found in detector.predict_each(tmp_path / "b.mov")]
    assert frames == [0, 1, 2]
    names = [found.path.name for found in detector.predict_each(str(tmp_path), batch_size=3)]
    assert names == ["a.png", *["b.mov"] * len(frames)]
    with pytest.raises(InputError, match="predict_each"):
        detector.predict(tmp_path)


def test_classes(detector, path):
    everything = detector.predict(path, score=0.01)
    name = everything.class_names[-1]
    expected = everything[np.isin(everything.class_names, [name])]
    assert len(expected) < len(everything)
    assert_same(detector.predict(path, score=0.01, classes=name), expected)
    with pytest.raises(InputError, match=r"no class 'cat'\. It has 'disc'"):
        detector.predict(path, classes=["cat"])


@pytest.mark.filterwarnings("ignore:An image reached")
def test_overlaps(detector, path):
    def largest(is_across, **options):
        found = detector.predict(path, score=0.001, **options)
        overlaps = box_iou(*[torch.from_numpy(found.boxes)] * 2).triu(1).numpy()
        return overlaps[(found.labels[:, None] != found.labels) == is_across].max()

    assert largest(False, nms_iou=0.1) <= 0.1 < largest(False) <= 0.5 < largest(False, nms_iou=0.9)
    assert largest(True, agnostic_nms=True) <= 0.5 < largest(True)


@for_each_version("predict.md")
def test_the_line_to_supervision(page, detector, path):
    found = detector.predict(path)
    exec(next(each for each in page["python"] if "supervision" in each), names := dict(found=found))
    assert names["detections"].area.tolist() == found.masks.sum((1, 2)).tolist() != []


def test_to_dict_is_json_and_loses_nothing(detector, path):
    found = detector.predict(path)
    plain = json.loads(json.dumps(found.to_dict()))
    assert plain == found.to_dict() and (plain["path"], plain["frame"]) == (str(path), None)
    for name in ("boxes", "scores", "labels", "class_names", "size"):
        np.testing.assert_array_equal(plain[name], getattr(found, name))
    np.testing.assert_array_equal(rle.decode(plain["masks"]).transpose(2, 0, 1), found.masks)
    assert found[:0].to_dict()["masks"] == []
    assert replace(found, patches=None).to_dict()["masks"] is None
