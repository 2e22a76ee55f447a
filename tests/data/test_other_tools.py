"""Data sets as labelling tools and libraries really write them."""

import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle

from swin_det import InputError
from swin_det.data.media.drawn import save_drawn
from swin_det.data.media.files import find_media
from swin_det.data.media.paths import NameIndex
from tests.datasets import edited_copy, folder_of, for_each, noise
from tests.label_files import BOX, Checked
from tests.runs import Planned


def coco_file(names, annotations, **category):
    images = [dict(id=n, file_name=name, width=80, height=60) for n, name in enumerate(names)]
    annotations = [dict(category_id=1, bbox=[10, 10, 30, 20]) | each for each in annotations]
    categories = [dict(id=1, name="cat", **category)]
    return json.dumps(dict(images=images, annotations=annotations, categories=categories))


def test_percent_encoded_label_files_find_their_images(tmp_path):
    stems = {"café": "caf%C3%A9", "two words": "two%20words", "50%25": "50%25", "plain": "plain"}
    files = {f"images/{s}.png": noise(n) for n, s in enumerate(stems)} | {"classes.txt": "cat"}
    found = Checked(folder_of(tmp_path, files | {f"labels/{s}.txt": BOX for s in stems.values()}))
    assert (found.images, found.objects, found.problems) == ([4], [4], "")


def test_images_beside_and_in_the_image_folder(tmp_path):
    labels = coco_file(["a.png", "b.png"], [dict(image_id=0), dict(image_id=1)])
    files = {"a.png": noise(0), "images/b.png": noise(1), "_annotations.coco.json": labels}
    found = Checked(folder_of(tmp_path, files))
    assert found.problems == "" and found.account.endswith("unused: none.")


def yolo_set(folder, rows):
    lines = "\n".join(" ".join(["0", *(f"{n:.6f}" for n in row)]) for row in rows)
    return folder_of(folder, {"classes.txt": "cat", "images/a.png": None, "labels/a.txt": lines})


@pytest.mark.parametrize("flag", [[], [1], [0.83]], ids=["plain", "flags", "scores"])
@pytest.mark.parametrize(
    ("points", "is_centred"), [(1, False), (2, False), (17, False), (21, True)]
)
def test_keypoints_are_not_read_as_polygons(points, is_centred, flag, tmp_path):
    random, rows = np.random.default_rng(points), []
    for _ in range(8):
        box = [0.5, 0.5, 0.6, 0.6] if is_centred else [*random.uniform(0.3, 0.8, 2), 0.15, 0.2]
        inside = box[:2] + random.uniform(-0.5, 0.5, (points, 2)) * box[2:]
        rows.append([*box, *(n for point in inside for n in [*point, *flag])])
    assert "error: lines of YOLO pose labels (8)" in Checked(yolo_set(tmp_path, rows)).problems


@pytest.mark.parametrize("corners", [3, 4, 5, 8])
def test_polygons_of_one_length_are_no_keypoints(corners, tmp_path):
    random = np.random.default_rng(corners)
    for number in range(15):
        radius, angles = random.uniform(0.02, 0.4), np.arange(corners) * 2 * np.pi / corners
        centres, turns = random.uniform(radius, 1 - radius, (3, 2)), random.uniform(0, 7, 3)
        rows = [
            (centre + radius * np.stack([np.cos(angles + turn), np.sin(angles + turn)], 1)).ravel()
            for centre, turn in zip(centres, turns, strict=True)
        ]
        assert Checked(yolo_set(tmp_path / str(number), rows)).objects == [3]


@pytest.mark.parametrize(("parent", "crowds"), [("common-objects", 0), ("animal", 1)])
def test_supervisions_masks_with_holes_are_objects(parent, crowds, tmp_path):
    ring = np.zeros((60, 80), np.uint8, order="F")
    ring[10:30, 10:40], ring[15:25, 15:35] = 1, 0
    mask = dict(size=[60, 80], counts=rle.encode(ring)["counts"].decode())
    labels = coco_file(
        ["a.png"], [dict(image_id=0, iscrowd=1, segmentation=mask)], supercategory=parent
    )
    (read,) = Checked(folder_of(tmp_path, {"a.png": None, "annotations.json": labels})).splits
    assert [item.iscrowd for item in read.instances] == [crowds]


def as_rectangle(record):
    x, y, w, h = record["bbox"]
    record["segmentation"] = [[x, y, x + w, y, x + w, y + h, x, y + h]]


def test_polygons_that_are_their_own_boxes_are_no_masks(shapes, tmp_path):
    data = edited_copy(shapes, tmp_path, for_each("annotations", as_rectangle))
    assert "Every polygon is only its own box" in Checked(data).notes
    assert Planned("demo", data).record.boxes_only


@pytest.mark.parametrize("polygons", [[], [[10, 10, 40, 10, 40, 30, 10, 30]]])
def test_boxes_joined_to_masks_stay_boxes(polygons, shapes, tmp_path):
    names = [f"{n}.png" for n in range(5)]
    labels = coco_file(names, [dict(image_id=n, segmentation=polygons) for n in range(5)])
    files = {name: noise(n) for n, name in enumerate(names)} | {"annotations.json": labels}
    sets = [folder_of(tmp_path, files), shapes]
    run = Planned("demo", sets)
    (union,) = run.data.training_labels
    assert "sets with no masks, beside sets with masks" in run.notes
    assert all((i.segmentation is None) == (i.category_id == 1) for i in union.instances)
    with pytest.raises(InputError, match="would learn their boxes as masks"):
        Planned("mask2former_swin_t", sets)


def test_class_maps_are_not_trained_as_merged_objects(tmp_path):
    mask = np.zeros((60, 80), np.uint8)
    for left in (5, 30, 55):
        mask[5:20, left : left + 15], mask[35:50, left : left + 15] = 1, 2
    folder_of(
        tmp_path,
        {f"images/{n}.png": noise(n) for n in range(4)}
        | {f"masks/{n}.png": mask for n in range(4)},
    )
    with pytest.raises(InputError, match=r"look like class maps.*#regions.*#masks"):
        Planned("demo", tmp_path)
    for selector, objects in dict(regions=6, masks=2).items():
        assert (
            Planned("demo", f"{tmp_path}#{selector}").data.training_labels[0].most_objects
            == objects
        )


def test_an_image_that_is_listed_twice_has_all_its_objects(tmp_path):
    labels = coco_file(["a.png"] * 2, [dict(image_id=0), dict(image_id=1, bbox=[50, 5, 9, 9])])
    (read,) = Checked(folder_of(tmp_path, {"a.png": None, "annotations.json": labels})).splits
    assert list(map(len, read.by_image().values())) == [2, 2]


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_drawn_copies_are_neither_training_data_nor_inputs(suffix, tmp_path):
    folder_of(tmp_path, {"classes.txt": "cat", "images/a.png": None, "labels/a.txt": BOX})
    save_drawn(Image.new("RGB", (80, 60)), drawn := tmp_path / f"images/found/b{suffix}")
    found = Checked(tmp_path)
    assert found.images == [1] and "warning: copies that swin-det drew on (1)" in found.problems
    assert [item.name for item in find_media([tmp_path])] == ["images/a.png"]
    with pytest.raises(InputError, match="Give the original"):
        find_media([drawn])
    folder_of(tmp_path, {"labels/found/b.txt": BOX})
    with pytest.raises(InputError, match="labelled copies that swin-det drew on"):
        Planned("demo", tmp_path)


def test_finding_a_name_does_not_visit_its_namesakes():
    index = NameIndex(f"case{n}/image.png" for n in range(50_000))
    for n in range(50_000):  # one by one, this would take an hour
        assert index.closest(f"/elsewhere/case{n}/image.png") == [f"case{n}/image.png"]
