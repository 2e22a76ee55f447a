"""YOLO, VOC, labelme and instance masks, against supervision's writers and hand-made files."""

import json
import shutil
from base64 import b64encode
from io import BytesIO

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as rle

from swin_det import InputError
from swin_det.cli.main import main
from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.data.geometry.masks import to_rle
from swin_det.data.labels.annotations import read_annotations
from swin_det.data.labels.source import DataSource
from swin_det.data.labels.summary import check
from tests.datasets import annotation_file, checked_splits, edited_copy, folder_of
from tests.label_files import BOX, CAT, ONE_CAT, labelme, objects, problems, voc


def pixels_of(item, height=60, width=80):
    return rle.decode(to_rle(item.segmentation, height, width)) > 0


@pytest.mark.parametrize("kind", ONE_CAT)
@pytest.mark.parametrize(
    "resave",
    [str, lambda text: "\ufeff" + text, lambda text: ("\n" + text).replace("\n", " \r\n\r\n")],
    ids=["clean", "byte-order mark", "Windows line ends and blank lines"],
)
def test_resaved_files_read_as_clean_ones(kind, resave, tmp_path):
    files = {name: text and resave(text) for name, text in ONE_CAT[kind].items()}
    (labels,) = checked_splits(folder_of(tmp_path, files))
    assert (objects(labels), problems(labels)) == ([("a.jpg", "cat", [30, 9, 20, 12])], "")
    assert sum(path.is_file() for path in tmp_path.rglob("*")) == len(files)


@pytest.mark.slow
def test_supervisions_three_forms_hold_the_same_boxes(shapes, tmp_path):
    import supervision

    expected = objects(read_annotations(annotation_file(shapes, "val")))
    written = supervision.DetectionDataset.from_coco(
        str(shapes / "val"), str(annotation_file(shapes, "val"))
    )
    for detections in written.annotations.values():
        detections.mask = None  # or YOLO's form would hold traced outlines, and no boxes
    places = {kind: str(tmp_path / kind) for kind in ("coco", "yolo", "voc")}
    written.as_coco(f"{places['coco']}/images", f"{places['coco']}/instances.json")
    written.as_yolo(*(f"{places['yolo']}/{part}" for part in ("images", "labels", "data.yaml")))
    written.as_pascal_voc(f"{places['voc']}/images", f"{places['voc']}/annotations")
    for place in places.values():
        (labels,) = checked_splits(place)
        found = [(*rest, np.round(box, 2).tolist()) for *rest, box in objects(labels)]
        assert sorted(found) == expected


@pytest.mark.parametrize(
    ("paths", "layout"),
    [
        ("train: ../train/images\nval: ../valid/images\ntest: ../test/images", "{split}/{kind}"),
        ("path: /home/x/set\ntrain: images/train\nval: images/valid", "{kind}/{split}"),
        ("train: C:\\set\\train\\images\nval: [C:\\set\\valid\\images]", "{split}/{kind}"),
        ("path: ../datasets/set\ntrain: train.txt\nval: valid.txt", "{kind}/{split}"),
    ],
)
def test_the_paths_in_a_data_yaml(paths, layout, tmp_path):
    files = {"data.yaml": f"{paths}\nnames: [no, '007']\n", "../train/images/stale.jpg": None}
    for split in ("train", "valid"):
        images, labels = (layout.format(split=split, kind=kind) for kind in ("images", "labels"))
        files |= {f"{images}/{split}{n}.png": None for n in "123"}
        files |= {f"{labels}/{split}1.txt": BOX, f"{labels}/{split}2.txt": ""}
        files[f"{split}.txt"] = "".join(f"/old/set/{images}/{split}{n}.png\n" for n in "123")
    source = DataSource(folder_of(tmp_path / "set", files))
    for split, place in zip(("train", "valid"), source.for_training(), strict=True):
        labels = read_annotations(*place[:2])
        assert objects(labels) == [(f"{split}1.png", "no", [30, 9, 20, 12])]
        assert (len(labels.images), labels.classes, place.part) == (3, ("no", "007"), None)


def test_a_validation_split_that_repeats_training_is_held_out_instead(tmp_path):
    files = ONE_CAT["yaml"] | {"data.yaml": "train: images\nval: images\nnames: [cat]"}
    assert [p.part for p in DataSource(folder_of(tmp_path, files)).for_training()] == [
        "train",
        "val",
    ]


def test_an_oriented_box_is_a_polygon(tmp_path):
    files = ONE_CAT["yolo"] | {"labels/a.txt": "1 0.5 0 1 0.5 0.5 1 0 0.5"}
    (labels,) = checked_splits(folder_of(tmp_path, files))
    assert labels.instances[0].segmentation == [[40, 0, 80, 30, 40, 60, 0, 30]]
    assert objects(labels) == [("a.jpg", "dog", [0, 0, 80, 60])]


@pytest.mark.parametrize(
    ("kind", "files", "message"),
    [
        ("yolo", {"labels/a.txt": BOX + "0 0,5 0,5 0,1 0,1"}, r"malformed lines.*a\.txt:2"),
        ("yolo", {"labels/a.txt": BOX + "\n0 .5 .5 nan .1"}, r"malformed lines.*a\.txt:3"),
        ("yolo", {"labels/a.txt": "2 .5 .5 .1 .1"}, r"class with no name.*a\.txt:1"),
        ("yolo", {"labels/a.txt": "0 40 30 10 10"}, r"not normalised.*a\.txt:1"),
        ("yolo", {"labels/a.txt": "0 .5 .5 .1 .1 .5 .5 2 .4 .4 0"}, r"YOLO pose.*a\.txt:1"),
        ("yolo", {"labels/a.txt": BOX.encode("utf-16")}, r"a\.txt is not text in UTF-8"),
        ("yolo", {"labels/b.txt": BOX}, r"'b\.jpg'.*--skip-missing"),
        ("yaml", {"data.yaml": "train: images\nnames: [cat]\nkpt_shape: [17, 3]"}, "YOLO pose"),
        ("yaml", {"data.yaml": "train: images\nnames: [cat]\nnc: 2"}, "as many as its `nc`"),
        ("voc", {"Annotations/a.xml": voc(CAT)[:-9]}, r"cannot be read.*a\.xml \(.*line 4"),
        ("voc", {"Annotations/a.xml": voc(CAT, ("x", (1, "", 3, 4), ""))}, r"a\.xml, object 2"),
        ("voc", {"ImageSets/Main/train.txt": "a\nb"}, r"no label file.*'b' \(line 2\)"),
        (
            "labelimg",
            {"b.xml": '<!DOCTYPE a [<!ENTITY e "x">]>' + voc(("&e;", CAT[1], ""))},
            "entit",
        ),
        ("labelme", {"a.json": labelme(("polygon", [[1, 2], [3]], {}))}, r"a\.json, shape 1"),
        ("labelme", {"a.json": labelme(("spline", [[1, 2]], {}))}, "type is 'spline'"),
        ("labelme", {"b.json": labelme()[:-3]}, r"b\.json is not JSON"),
        ("labelme", {"a.xml": voc(CAT)}, r"several formats: Pascal VOC \(.\); labelme.*#labelme"),
    ],
)
def test_a_fault_is_named_with_its_place(kind, files, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_annotations(
            *DataSource(folder_of(tmp_path, ONE_CAT[kind] | files)).for_training()[0][:2]
        )


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"annotations.xml": "<annotations><image/></annotations>"}, "CVAT's own XML.*COCO JSON"),
        ({"train/_annotations.csv": "a,b", "train/a.jpg": None}, r"1 \.csv, 1 \.jpg files.*CSV"),
        ({"labels/a.txt": BOX, "images/a.jpg": None}, "YOLO labels.*classes.txt"),
        ({"masks/a.png": None}, "no images.*--images"),
    ],
)
def test_what_is_not_read_is_described(files, message, tmp_path):
    with pytest.raises(InputError, match=message):
        checked_splits(folder_of(tmp_path, files))


def test_one_of_several_formats_is_chosen_by_name_or_is_coco(shapes, tmp_path):
    folder_of(tmp_path / "two", ONE_CAT["labelme"] | {"a.xml": voc(CAT, ("cat", (1, 1, 9, 9), ""))})
    assert [
        len(checked_splits(f"{tmp_path}/two#{n}")[0].instances) for n in ("voc", "labelme")
    ] == [2, 1]
    folder = folder_of(shutil.copytree(shapes, tmp_path / "coco") / "more", ONE_CAT["voc"]).parent
    (first, summary), _ = check(DataSource(folder))
    assert first.path.suffix == ".json" and "Pascal VOC" in summary.notes[-1]


@pytest.mark.parametrize(
    "size", ["", "<size><width>0</width></size>", "<size><width>80.2</width><height/></size>"]
)
def test_voc_sizes_names_and_flags(size, tmp_path):
    part = "<part><name>paw</name><bndbox><xmin>1</xmin></bndbox></part><difficult>1</difficult>"
    things = [CAT, ("cat", (0.5, 1, 8.25, 9), ""), ("dog", (1, 1, 80, 60), part)]
    files = {"a.xml": voc(*things, size=size, filename="b.jpg"), "a.png": None, "b.jpg": None}
    ((labels, summary),) = check(DataSource(folder_of(tmp_path, files)))
    boxes = [("a.png", [0.5, 1, 7.75, 8]), ("a.png", [30, 9, 20, 12]), ("a.png", [0, 0, 80, 60])]
    assert [(name, box) for name, _, box in objects(labels)] == boxes
    assert [item.iscrowd for item in labels.instances] == [0, 0, 1]
    assert "no labels that are read, and are left out: b.jpg" in str(summary.notes)


def test_labelmes_shapes(tmp_path):
    Image.fromarray(np.array([[1, 0, 1], [1, 1, 1]], np.uint8)).save(png := BytesIO(), "PNG")
    painted = dict(mask=b64encode(png.getvalue()).decode(), group_id=4)
    shapes = [
        ("circle", [[40, 30], [46, 38]], {}),
        ("polygon", [[0, 0], [4, 0], [4, 4], [0, 4]], dict(group_id=4)),
        ("line", [[0, 0], [9, 9]], {}),
        ("mask", [[78, 50], [80, 51]], painted),  # its last column is off the image
        ("polygon", [[0, 0], [4, 0], [4, 4]], dict(group_id=4, label="dog")),
        ("point", [[3, 3]], {}),
    ]
    files = {"json/a.json": labelme(*shapes, imagePath="..\\images\\a.jpg"), "images/a.jpg": None}
    (labels,) = checked_splits(folder_of(tmp_path, files))
    circle, group, _ = labels.instances
    assert circle.bbox == [30, 20, 20, 20] and circle.area == pytest.approx(314, abs=6)
    expected = np.zeros((60, 80), bool)
    expected[:4, :4] = expected[50:52, 78] = expected[51, 79] = True
    assert np.array_equal(pixels_of(group), expected) and group.bbox == [0, 0, 80, 52]
    assert labels.notes == ["2 shapes are left out: lines and points have no area."]


@pytest.mark.parametrize(
    ("mask", "image", "scale"),
    [
        ("masks/a.png", "images/a.jpg", 1),
        ("masks/train/a_mask.png", "images/train/a.png", 300),
        ("a_masks.tif", "a.tif", 70_000),
        ("drawn/a.png", "elsewhere/a.jpg", (1, 50, 9)),
    ],
)
def test_each_value_of_a_mask_is_an_object(mask, image, scale, tmp_path):
    values = np.random.default_rng(0).choice([0, 1, 3], (60, 80))
    stored = np.squeeze(values[..., None] * scale)
    folder_of(tmp_path, {image: None, mask: b""})
    if mask.endswith(".tif"):
        tifffile.imwrite(tmp_path / mask, stored.astype(np.int32))
    else:
        folder_of(tmp_path, {mask: stored.astype(np.uint16 if scale == 300 else np.uint8)})
    is_apart = mask.startswith("drawn")
    flags = dict(images=tmp_path / "elsewhere") if is_apart else {}
    (labels,) = checked_splits(tmp_path / "drawn" if is_apart else tmp_path, **flags)
    assert (len(labels.images), labels.classes, problems(labels)) == (1, ("object",), "")
    assert np.array_equal(list(map(pixels_of, labels.instances)), [values == 1, values == 3])


def test_a_mask_that_is_only_black_and_white_is_pointed_out(tmp_path):
    stripes = np.tile(np.uint8([0, 0, 255, 255]), (60, 20))
    (labels,) = checked_splits(folder_of(tmp_path, {"masks/a.png": stripes, "images/a.jpg": None}))
    assert "warning: masks with one value over separate regions" in problems(labels)


def test_vocs_object_masks_take_their_classes_and_leave_the_outline_out(tmp_path):
    numbers, classes = np.zeros((2, 60, 80), np.uint8)
    numbers[:9, :9], numbers[1:8, 1:8], numbers[20:30, 40:45] = 255, 1, 2
    classes[:9, :9], classes[1:8, 1:8], classes[20:30, 40:45] = 255, 12, 8
    files = {"SegmentationObject/a.png": numbers, "SegmentationClass/a.png": classes}
    (labels,) = checked_splits(folder_of(tmp_path, files | {"JPEGImages/a.jpg": None}))
    assert objects(labels) == [("a.jpg", "cat", [40, 20, 5, 10]), ("a.jpg", "dog", [1, 1, 7, 7])]


@settings(max_examples=60)
@given(st.integers(1, 9), st.integers(1, 9), st.floats(0, 1), st.integers(0, 99))
def test_a_patch_decodes_as_pycocotools_does(height, width, density, seed):
    mask = np.random.default_rng(seed).random((height, width)) < density
    patch = CroppedMask.decode(rle.encode(np.asfortranarray(mask, np.uint8)), height, width)
    assert np.array_equal(patch.within(0, 0, width, height), mask)


def test_cvats_turned_boxes_and_brush_masks(shapes, tmp_path):
    def edit(contents):
        turned, *brushed = contents["annotations"]
        turned.update(bbox=[20, 50, 80, 10], segmentation=[], attributes=dict(rotation=90.0))
        for item in brushed:
            runs = to_rle(item["segmentation"], 128, 128)["counts"].decode()
            item.update(segmentation=dict(size=[128, 128], counts=runs), iscrowd=1, **attributes)

    for attributes in (dict(attributes=dict(occluded=False)), {}):
        labels = read_annotations(annotation_file(edited_copy(shapes, tmp_path, edit), "val"))
        assert labels.instances[0].bbox == [55, 15, 10, 80]
        assert {item.iscrowd for item in labels.instances[1:]} == {0 if attributes else 1}
        assert ("mostly crowds" in problems(labels)) != bool(attributes)
        assert ("brush masks" in str(labels.notes)) == bool(attributes)


def test_skip_missing_says_how_many(shapes, tmp_path, capsys):
    folder = shutil.copytree(shapes, tmp_path / "data")
    (folder / "train/0002.png").unlink()
    assert main(["check", str(folder)]) == 2
    assert "--skip-missing" in capsys.readouterr().err
    assert main(["check", str(folder), "--skip-missing", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["images"] == 12 and report["problems"][0]["items"] == ["'0002.png' (image 2)"]


def test_eval_scores_one_format_against_another(tmp_path, capsys):
    yolo, xml = (str(folder_of(tmp_path / kind, ONE_CAT[kind])) for kind in ("yolo", "voc"))
    found = [dict(file_name="a.jpg", category_name="cat", bbox=[30, 9, 20, 12], score=0.5)]
    (tmp_path / "found.json").write_text(json.dumps(found))
    for arguments in ([yolo, xml], ["--data", xml, str(tmp_path / "found.json")]):
        assert main(["eval", *arguments, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["coco/bbox_mAP"] == pytest.approx(1)


def test_the_real_samples_counts(real_data):
    counts = [(len(s.images), len(s.instances)) for s in checked_splits(real_data / "bccd")]
    assert counts == [(205, 2804), (87, 1137), (72, 945)]  # without two boxes of no area
    train, valid = checked_splits(real_data / "formats/yolo_roboflow")
    names = [name for _, name, _ in objects(train) + objects(valid)]
    assert (len(train.images), len(valid.images), names.count("cone"), len(names)) == (
        16,
        8,
        35,
        58,
    )


@pytest.mark.parametrize("form", ["labelme", "voc_masks"])
def test_three_real_forms_agree_object_by_object(form, real_data):
    def masks(labels):
        images = {image.id: image for image in labels.images}
        for item in labels.instances:
            image = images[item.image_id]
            kind = image.file_name[-15:], labels.categories[item.category_id]
            yield kind, to_rle(item.segmentation, image.height, image.width)

    ours = list(masks(*checked_splits(real_data / "formats" / form)))
    theirs = list(masks(read_annotations(real_data / "formats/labelme_as_coco.json")))
    assert len(ours) == len(theirs) == 12
    for kind, mask in theirs:  # labelme draws an outline a pixel wider than pycocotools does
        overlaps = [rle.iou([mask], [other], [0]).item() for k, other in ours if k == kind]
        assert sum(iou > 0.85 for iou in overlaps) == 1
