"""What training saw, `test`, `predict` and `export` see too: a range of values, and tiles."""

import json
import shutil
from copy import deepcopy

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from swin_det import Detector, InputError, evaluate, train
from swin_det.data.geometry.cropped_mask import CroppedMask
from swin_det.data.labels.source import DataSource
from swin_det.data.labels.summary import check
from swin_det.export.writing import export
from swin_det.inference.predict import predict
from swin_det.plugin.cropping import as_crops, choose_crop
from swin_det.plugin.dataset import NamedCocoDataset
from tests.datasets import annotation_file, folder_of, noise, squares

pytestmark = pytest.mark.usefixtures("without_report")
EVERYTHING = {"model.test_cfg.rcnn.score_thr": 0.0}


def validated(file, image_id=1):
    found = [item["score"] for item in json.loads(file.read_text()) if item["image_id"] == image_id]
    assert found
    return sorted(found, reverse=True)


@pytest.mark.slow
def test_twelve_bit_images_train_as_their_pictures_do(tiny, shapes, tmp_path):
    import onnxruntime

    plain, deep = (shutil.copytree(shapes, tmp_path / name) for name in ("plain", "deep"))
    for file in plain.glob("*/*.png"):
        pixels = np.array(Image.open(file))
        pixels[0, :9], pixels[1, :9] = 0, 255
        Image.fromarray(pixels).save(file)
        tifffile.imwrite(deep / file.relative_to(plain), pixels * np.uint16(16) + 7)
    for data in (plain, deep):
        options = EVERYTHING | {"val_evaluator.outfile_prefix": str(data / "val")}
        work_dir = tmp_path / f"{data.name}_run"
        scores = train(tiny, data=data, epochs=1, seed=0, work_dir=work_dir, cfg_options=options)
    assert (expected := validated(deep / "val.bbox.json")) == validated(plain / "val.bbox.json")

    checkpoint, file = tmp_path / "deep_run/last.pth", deep / "val/0001.png"
    assert torch.load(checkpoint)["meta"]["run"]["value_range"] == (7, 4087)
    for config in ((), (tiny,)):
        again = EVERYTHING | {"test_evaluator.outfile_prefix": str(tmp_path / "test")}
        assert (
            evaluate(*config, checkpoint, data=deep, work_dir=tmp_path / "t", cfg_options=again)
            == scores
        )
        assert validated(tmp_path / "test.bbox.json") == expected
    detector, values = Detector.load(checkpoint), tifffile.imread(file)
    for image in (file, values, values.astype(np.float32)):
        assert detector.predict(image, score=0).scores == pytest.approx(expected, abs=1e-6)

    export(checkpoint, tmp_path / "deep.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "deep.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["value_range"]) == [7, 4087]
    small = values[:64, :64]
    _, found, *_ = session.run(None, {"image": small.transpose(2, 0, 1)[None].astype(np.float32)})
    assert found == pytest.approx(detector.predict(small, score=0).scores, abs=1e-4)


def test_a_checkpoint_with_no_range_says_how_it_reads_an_image(trained, tmp_path, capsys):
    tifffile.imwrite(tmp_path / "a.tif", np.full((40, 40), 4000, np.uint16))
    predict(trained[0] / "last.pth", [tmp_path / "a.tif"], tmp_path / "out")
    assert "is read as 12-bit" in capsys.readouterr().err


@pytest.mark.parametrize("as_rle", [False, True])
def test_a_crops_labels_are_what_it_shows(as_rle, tmp_path):
    folder = squares(tmp_path, (700, 500), 6, 30, as_rle, splits=["train"])
    steps = [dict(type="LoadImageFromFile"), dict(type="mmdet.LoadAnnotations", with_mask=True)]
    crops = NamedCocoDataset(
        ann_file=str(annotation_file(folder, "train")),
        data_prefix=dict(img=str(folder / "train")),
        metainfo=dict(classes=("square",)),
        pipeline=[*steps, dict(type="mmdet.PackDetInputs")],
        tile=64,
    )
    np.random.seed(0)
    sizes = []
    for number in list(range(len(crops))) * 5:
        sample = crops[number]
        truth, bright = sample["data_samples"].gt_instances, sample["inputs"][0].numpy() > 0
        assert bright.shape == (64, 64) and len(truth) == (bright.sum() >= 0.2 * 30 * 30)
        for mask, box in zip(truth.masks.masks, truth.bboxes.tensor.tolist(), strict=True):
            assert np.array_equal(mask, bright)
            assert tuple(box) == Image.fromarray(bright).getbbox()
        sizes.append(bright.sum())
    assert max(sizes) == 30 * 30 and len(set(sizes)) > 9
    assert 0 < sizes.count(0) < len(sizes) / 2  # though most of the image is empty


@pytest.mark.parametrize(
    ("ends", "has_mask"),
    [((5, 300, 995, 300), False), ((5, 300, 995, 380), True), ((5, 5, 995, 590), True)],
)
def test_each_crop_that_a_cable_crosses_has_its_part(ends, has_mask):
    left, top, right, bottom = ends
    outline = [left, top, right, bottom, right, bottom + 4, left, top + 4]
    cable = dict(bbox=[left, top, right, bottom + 4]) | (dict(mask=[outline]) if has_mask else {})
    pixels, crossed = CroppedMask.decode([outline], 600, 1000), 0
    np.random.seed(0)
    for sample in as_crops(dict(height=600, width=1000, instances=[cable]), 128) * 9:
        choose_crop(sample := deepcopy(sample))
        if (area := pixels.within(*sample["crop"]).sum()) > 4 * 6:  # over a corner's worth
            assert len(sample["instances"]) == 1
            crossed += 1
        assert area or not sample["instances"]
    assert crossed > 50


@pytest.mark.slow
def test_validation_test_and_predict_use_the_tile_of_training(tiny, tmp_path):
    data, run = squares(tmp_path / "data", (150, 100), 4, 20), tmp_path / "run"
    options = EVERYTHING | {"val_evaluator.outfile_prefix": str(tmp_path / "val")}
    options = dict(data=data, epochs=1, seed=0, work_dir=run, cfg_options=options)
    scores = train(tiny, tile=64, **options)
    expected = validated(tmp_path / "val.bbox.json")
    assert evaluate(run / "last.pth", data=data, work_dir=tmp_path / "test") == scores
    detector = Detector.load(run / "last.pth")
    tiled, whole = (detector.predict(data / "val/a.png", score=0, tile=t) for t in (None, 0))
    assert tiled.scores == pytest.approx(expected, abs=1e-6) and len(whole) < len(tiled)
    with pytest.raises(InputError, match="was trained with --tile 64"):
        train(tiny, resume=True, tile=0, image_size=(64, 64), **options)
    with pytest.raises(InputError, match="was trained without --no-flip"):
        train(tiny, resume=True, tile=64, no_flip=True, **options)
    merged = detector.predict(data / "val/a.png", score=0, whole_image=True)
    assert set(merged.scores) - set(tiled.scores) <= set(whole.scores)
    assert set(merged.scores) & set(whole.scores) and set(merged.scores) & set(tiled.scores)
    with pytest.raises(InputError, match="needs --tile"):
        detector.predict(data / "val/a.png", tile=0, whole_image=True)


@pytest.mark.parametrize(("side", "is_suggested"), [(30, True), (90, False)])
def test_check_suggests_tiles_for_objects_that_would_vanish(side, is_suggested, tmp_path):
    ((_, summary),) = check(DataSource(squares(tmp_path, (4000, 3000), 5, side, splits=["train"])))
    assert any("--tile 800" in note for note in summary.notes) == is_suggested


def test_yolo_trains_and_scores_with_an_image_missing(tiny, tmp_path):
    files = {"classes.txt": "cat"} | {f"labels/{n}.txt": "0 .3 .3 .6 .3 .6 .8" for n in range(6)}
    data = folder_of(tmp_path / "data", files | {f"images/{n}.jpg": noise(n) for n in range(5)})
    options = dict(data=data, work_dir=tmp_path / "run")
    with pytest.raises(InputError, match="--skip-missing"):
        train(tiny, **options)
    scores = train(tiny, epochs=1, skip_missing=True, **options)
    assert 0 <= scores["coco/segm_mAP"] <= scores["coco/segm_mAP_50"] <= 1
    assert evaluate(tmp_path / "run/last.pth", skip_missing=True, **options) == scores
