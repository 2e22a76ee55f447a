"""`predict --save`: what is written reads back as the same objects, here and in supervision."""

import csv
import shutil
from collections import Counter

import numpy as np
import pytest
import supervision
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from swin_det import Detector, train
from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.data.geometry.objects import Detection
from swin_det.data.geometry.outlines import joined, polygons_of
from swin_det.data.media.files import find_media
from swin_det.inference.detections import Detections
from swin_det.inference.saving import saving_labels
from tests.datasets import checked_splits, write_source
from tests.predictions import results, run

SETS = ["coco", "yolo", "labelme"]
CLASSES = ["=1+1", "no", "café, au lait", "unused"]
SIZE = (120, 160)


def drawn(polygons, size):
    return in_full(CroppedMask.decode([each.ravel().tolist() for each in polygons], *size), size)


def in_full(patch, size=SIZE):
    return Detections.of([Detection(np.zeros(4), 1, 0, patch)], ["a"], size, True).masks[0]


def iou(mask, other):
    return (mask & other).sum() / (mask | other).sum()


def hard_masks():
    """A ring, an object in two parts, and one in the image's corner."""
    y, x = np.mgrid[: SIZE[0], : SIZE[1]]
    radius = np.hypot(x - 40, y - 40)
    parts = (abs(y - 90) < 15) & ((abs(x - 30) < 12) | (abs(x - 80) < 12))
    return [(radius > 14) & (radius < 30), parts, (x > 130) & (y > 100)]


def save(folder, has_masks=True):
    """Two images of one name, of which the second has nothing."""
    patches = [CroppedMask.of(mask) for mask in hard_masks()]
    items = [Detection(np.array(p.box), 0.9 - n / 10, n, p) for n, p in enumerate(patches)]
    pixels = np.zeros((*SIZE, 3), np.uint8)
    (folder / "in").mkdir()
    for name in ("a.jpg", "a.png"):
        Image.fromarray(pixels).save(folder / "in" / name)
    with saving_labels(folder, [*SETS, "csv"], CLASSES, [1, 2, 3, 4]) as sets:
        for item, objects in zip(find_media([folder / "in"]), (items, []), strict=True):
            sets.add(item, None, pixels, Detections.of(objects, CLASSES, SIZE, has_masks))
    return items


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=9)).filter(np.any))
def test_polygons_draw_their_mask(mask):
    polygons = polygons_of(CroppedMask.of(mask))
    assert iou(drawn(polygons, mask.shape), mask) >= 0.98
    assert iou(drawn([joined(polygons)], mask.shape), mask) >= 0.98


def test_many_holes_and_many_parts():
    y, x = np.mgrid[:200, :200]
    sieve = (y % 6 < 3) | (x % 6 < 3) | (y > 196) | (x > 196)
    (polygon,) = polygons_of(CroppedMask.of(sieve))
    assert iou(drawn([polygon], sieve.shape), sieve) >= 0.98
    specks = polygons_of(CroppedMask.of(~sieve))
    assert len(specks) == 33 * 33 and iou(drawn(specks, sieve.shape), ~sieve) >= 0.98


@pytest.mark.parametrize("has_masks", [True, False])
@pytest.mark.parametrize("name", SETS)
def test_check_reads_the_same_objects(name, has_masks, tmp_path):
    items = save(tmp_path, has_masks)
    (labels,) = checked_splits(tmp_path / name)
    assert len(labels.images) == 2
    assert [labels.categories[each.category_id] for each in labels.instances] == CLASSES[:3]
    for record, item, mask in zip(labels.instances, items, hard_masks(), strict=True):
        corners = np.reshape(record.bbox, (2, 2)).cumsum(0).ravel()
        np.testing.assert_allclose(corners, item.box, atol=1 if has_masks else 0.01)
        assert bool(record.segmentation) == has_masks
        if has_masks:
            assert iou(in_full(CroppedMask.decode(record.segmentation, *SIZE)), mask) >= 0.97


@pytest.mark.parametrize("name", ["coco", "yolo"])
def test_supervision_reads_them(name, tmp_path):
    save(tmp_path)
    files = dict(coco=["annotations/instances_default.json"], yolo=["labels", "data.yaml"])[name]
    load = getattr(supervision.DetectionDataset, f"from_{name}")
    found = load(*(str(tmp_path / name / part) for part in ("images", *files)), force_masks=True)
    assert found.classes == CLASSES
    nothing, objects = sorted(found.annotations.values(), key=len)
    assert (len(nothing), objects.class_id.tolist()) == (0, [0, 1, 2])
    # It draws polygons with OpenCV, which adds the pixels that their lines touch.
    assert min(map(iou, objects.mask, hard_masks())) > 0.85


def test_text_stays_text_in_the_table(tmp_path):
    save(tmp_path)
    with (tmp_path / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["class"] for row in rows] == ["'=1+1", "no", "café, au lait", ""]
    assert [row["file_name"] for row in rows] == ["a.jpg"] * 3 + ["a.png"]
    assert [float(rows[2][key]) for key in ("left", "bottom", "mask_area")] == [131, 120, 29 * 19]


@pytest.mark.usefixtures("without_report")
@pytest.mark.slow
def test_predict_save_check_and_train(trained, tiny, shapes, tmp_path, capsys):
    shutil.copytree(shapes / "train", tmp_path / "in")
    write_source(tmp_path / "in/film.mov", (64, 48), [0, 40])
    out = tmp_path / "out"
    assert run(trained[0] / "best.pth", tmp_path / "in", "--out", out, "--save", *SETS) == 0
    counts, printed = Counter(r["category_name"] for r in results(out)), capsys.readouterr().out
    assert all(f"{name} | {n} |" in " ".join(printed.split()) for name, n in counts.items())
    assert "images/s" in printed
    for name in SETS:
        splits = checked_splits(out / name)
        assert f"Images: {sum(len(labels.images) for labels in splits)}." in printed
        assert Counter(s.categories[i.category_id] for s in splits for i in s.instances) == counts
        # Predictions that nobody has edited are never scored.
        assert train(tiny, data=out / name, epochs=1, work_dir=tmp_path / name) == {}
        assert set(Detector.load(tmp_path / name / "last.pth").classes) >= counts.keys()


def test_corrected_labels_are_not_overwritten(trained, shapes, tmp_path):
    (tmp_path / "yolo").mkdir()
    (tmp_path / "yolo/mine.txt").write_text("corrected")
    assert run(trained[0] / "best.pth", shapes / "val", "--out", tmp_path, "--save=yolo") == 0
    assert (tmp_path / "yolo_before_1/mine.txt").read_text() == "corrected"
    assert len(list((tmp_path / "yolo/labels").iterdir())) == 5
