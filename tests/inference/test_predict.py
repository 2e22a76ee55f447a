import json
import os
import shutil
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor
from uuid import UUID

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as rle

from swin_det import Detector, InputError, evaluate
from swin_det.data.media.images import read_image
from swin_det.evaluation.results_file import score
from swin_det.inference.torch_predictor.model_view import view_of
from swin_det.inference.torch_predictor.predictor import TorchPredictor, as_list
from swin_det.models.bypass import is_unwatched
from tests.datasets import annotation_file, write_source
from tests.predictions import assert_same, results, run


@pytest.fixture(scope="module")
def checkpoint(trained):
    return trained[0] / "last.pth"


@pytest.fixture(scope="module")
def detector(checkpoint):
    return Detector.load(checkpoint)


def test_results_score_as_test_does(checkpoint, shapes, tmp_path):
    assert run(checkpoint, shapes / "val", "--out", tmp_path, "--score=0.05", "--batch-size=2") == 0
    scores = score(annotation_file(shapes, "val"), tmp_path / "results.json")
    expected = evaluate("demo", checkpoint, data=shapes, work_dir=tmp_path / "test")
    assert scores == pytest.approx(expected, abs=5.1e-4)  # which is rounded
    assert scores["coco/segm_mAP_50"] > 0.3


def test_a_path_an_array_or_a_picture(detector, shapes):
    path = shapes / "val/0001.png"
    expected = detector.predict(path)
    pixels = np.asarray(Image.open(path))
    for photo in (str(path), Image.open(path).convert("RGBA"), pixels, pixels * np.uint16(257)):
        assert_same(detector.predict(photo), expected)
    nothing = detector.predict(pixels[:50], score=1)
    assert (nothing.boxes.shape, nothing.masks.shape) == ((0, 4), (0, 50, 128))
    for photo in (pixels / 255, pixels.transpose(2, 0, 1), None, "gone.jpg"):
        with pytest.raises(InputError, match="image"):
            detector.predict(photo)


@pytest.mark.parametrize("factor", [3, 36])
def test_results_are_at_the_images_own_size(factor, detector, shapes):
    pixels = np.asarray(Image.open(shapes / "val/0001.png"))
    small, large = (
        detector.predict(pixels),
        detector.predict(pixels.repeat(factor, 0).repeat(factor, 1)),
    )
    np.testing.assert_allclose(large.boxes[0] / factor, small.boxes[0], atol=0.5)
    assert large.masks.shape[1:] == (128 * factor,) * 2
    assert (
        large.masks[0, factor // 2 :: factor, factor // 2 :: factor] != small.masks[0]
    ).mean() < 0.01


def test_a_batch_changes_nothing(detector, shapes):
    pixels = np.asarray(Image.open(shapes / "val/0001.png"))
    photos = [pixels, pixels[:, ::-1], pixels[:90], pixels[:, :70]]
    for found, photo in zip(
        detector.predict_each(photos, score=0.1, batch_size=4), photos, strict=True
    ):
        assert_same(found, detector.predict(photo, score=0.1))


def test_tiles_find_what_is_too_small_in_the_whole(detector, trained):
    folder = trained[0] / "shapes"
    photos = [np.asarray(Image.open(folder / f"val/{n:04}.png")) for n in range(1, 17)]
    mosaic = np.vstack([np.hstack(photos[row : row + 4]) for row in range(0, 16, 4)])
    truth = [
        [x + (item["image_id"] - 1) % 4 * 128, y + (item["image_id"] - 1) // 4 * 128, w, h]
        for item in json.loads(annotation_file(folder, "val").read_text())["annotations"]
        for x, y, w, h in [item["bbox"]]
        if item["image_id"] <= 16
    ]

    def share_found_once(found):
        boxes = np.hstack([found.boxes[:, :2], found.boxes[:, 2:] - found.boxes[:, :2]])
        iou = np.reshape(rle.iou(boxes.astype(float), truth, [0] * len(truth)), (-1, len(truth)))
        by_class = [(iou[found.labels == label] > 0.5).sum(0) for label in range(3)]
        return (np.max(by_class, 0) == 1).mean()

    assert share_found_once(detector.predict(mosaic, tile=128)) > 0.8
    assert share_found_once(detector.predict(mosaic)) < 0.3


def test_namesakes_and_an_unreadable_file(checkpoint, shapes, tmp_path, capsys):
    for name, source in (("a", "0001.png"), ("b", "0002.png")):
        (tmp_path / name).mkdir()
        shutil.copy(shapes / "val" / source, tmp_path / name / "photo.png")
    (tmp_path / "a/broken.jpg").write_text("no picture")
    out = tmp_path / "a/found"
    for _ in range(2):  # the second run does not take in the first's pictures
        assert run(checkpoint, tmp_path / "a", tmp_path / "b/photo.png", "--out", out) == 1
        assert "broken.jpg" in capsys.readouterr().err
    assert (out / "a/photo.png").read_bytes() != (out / "b/photo.png").read_bytes()
    assert {(r["image_id"], r["file_name"]) for r in results(out)} == {
        (1, "a/photo.png"),
        (2, "b/photo.png"),
    }

    assert run(checkpoint, tmp_path / "a/broken.jpg", "--out", out) == 2
    assert results(out)
    assert run(checkpoint, tmp_path / "b", "--out", tmp_path / "b") == 2
    assert "overwrite" in capsys.readouterr().err


def test_ids_from_an_annotation_file(checkpoint, shapes, tmp_path):
    names = ["triangle", "square", "disc"]
    contents = dict(
        images=[dict(id="x", file_name="C:\\val\\0002.png")],
        categories=[dict(id=70 + n, name=name) for n, name in enumerate(names)],
    )
    (tmp_path / "ids.json").write_text(json.dumps(contents))
    run(checkpoint, shapes / "val/0002.png", "--out", tmp_path, "--ids", tmp_path / "ids.json")
    assert {r["image_id"] for r in results(tmp_path)} == {"x"}
    assert all(names[r["category_id"] - 70] == r["category_name"] for r in results(tmp_path))


def test_a_video(checkpoint, shapes, tmp_path, capsys):
    writer = cv2.VideoWriter(
        str(tmp_path / "film.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, (128, 128)
    )
    for path in sorted((shapes / "val").iterdir()):
        writer.write(cv2.imread(str(path)))
    writer.release()
    (tmp_path / "broken.mp4").write_text("no film")
    assert (
        run(checkpoint, tmp_path, "--out", tmp_path / "out", "--batch-size=2", "--score=0.1") == 1
    )
    assert "broken.mp4" in capsys.readouterr().err
    drawn = cv2.VideoCapture(str(tmp_path / "out/film.avi.mp4"))
    assert (drawn.get(cv2.CAP_PROP_FRAME_COUNT), drawn.get(cv2.CAP_PROP_FPS)) == (5, 10)
    assert {record["frame"] for record in results(tmp_path / "out")} == set(range(5))


def test_images_are_let_go(checkpoint, trained, tmp_path, monkeypatch):
    photos, alive = [], []

    def read(*arguments):
        alive.append(sum(photo() is not None for photo in photos))
        photos.append(weakref.ref(pixels := read_image(*arguments)))
        return pixels

    monkeypatch.setattr("swin_det.inference.pixels.read_image", read)
    run(checkpoint, trained[0] / "shapes/val", "--out", tmp_path, "--batch-size=2")
    assert len(alive) == 40 and max(alive) <= 4


def edited(checkpoint, path, edit):
    contents = torch.load(checkpoint, weights_only=True)
    edit(contents["meta"])
    torch.save(contents, path)
    return path


def test_mmdets_config_text_is_read_as_data(checkpoint, detector, shapes, tmp_path):
    def as_mmdet_saves(meta):
        del meta["cfg_dict"]
        meta["cfg"] += f"\nmarker = open({str(tmp_path / 'marker')!r}, 'w')"

    photo = shapes / "val/0001.png"
    loaded = Detector.load(edited(checkpoint, tmp_path / "a.pth", as_mmdet_saves))
    assert_same(loaded.predict(photo), detector.predict(photo))
    assert not (tmp_path / "marker").exists()

    bare = edited(
        checkpoint, tmp_path / "b.pth", lambda meta: [meta.pop("cfg"), meta.pop("cfg_dict")]
    )
    with pytest.raises(InputError, match="Its weights fit demo, but"):
        Detector.load(bare)
    assert_same(Detector.load(bare, config="demo").predict(photo), detector.predict(photo))
    torch.save(torch.load(bare)["state_dict"] | dict(extra=torch.ones(1)), tmp_path / "c.pth")
    with pytest.raises(InputError, match="--config"):
        Detector.load(tmp_path / "c.pth")


@pytest.mark.parametrize("place", ["neck", "nms", "pipeline"])
def test_a_saved_config_cannot_call_anything(place, checkpoint, tmp_path):
    marker = tmp_path / "marker"
    call = dict(type="os.mkdir", path=str(marker))

    def plant(meta):
        config = meta["cfg_dict"]
        if place == "neck":
            config["model"]["neck"] = call
        elif place == "nms":
            config["model"]["test_cfg"]["rcnn"]["nms"]["type"] = f"open({str(marker)!r}, 'w')"
        else:
            config["test_dataloader"]["dataset"]["pipeline"].insert(1, call)

    with pytest.raises(InputError, match="not built from a checkpoint alone"):
        Detector.load(edited(checkpoint, tmp_path / "a.pth", plant))
    assert not marker.exists()


@pytest.mark.parametrize("flag", ["--device=cuda:99", "--score=30", "--tile=4"])
def test_bad_flags(flag, checkpoint, shapes, tmp_path):
    assert run(checkpoint, shapes / "val", "--out", tmp_path / "out", flag) == 2
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_what_is_done(number, checkpoint, shapes, tmp_path, monkeypatch):
    def read(path, *more):
        if path.name == "0003.png":
            os.kill(os.getpid(), number)
        return read_image(path, *more)

    monkeypatch.setattr("swin_det.inference.pixels.read_image", read)
    assert run(checkpoint, shapes / "val", "--out", tmp_path, "--score=0.1") == 130
    assert {record["file_name"] for record in results(tmp_path)} == {"0001.png", "0002.png"}


def test_an_odd_image_and_a_second_run_lose_nothing(checkpoint, shapes, tmp_path, capsys):
    Image.new("RGB", (3000, 1)).save(shutil.copytree(shapes / "val", tmp_path / "in") / "0002a.png")
    assert run(checkpoint, tmp_path / "in", "--out", tmp_path, "--score=0.1", "--batch-size=3") == 1
    assert "0002a.png" in capsys.readouterr().err
    first = results(tmp_path)
    assert len({record["file_name"] for record in first}) == 5
    assert run(checkpoint, shapes / "train/0008.png", "--out", tmp_path) == 0
    assert "results_before_1.json" in capsys.readouterr().err
    assert (
        json.loads((tmp_path / "results_before_1.json").read_text()) == first != results(tmp_path)
    )


def test_a_video_that_cannot_be_written_fails_and_keeps_the_results(
    checkpoint, tmp_path, capsys, monkeypatch
):
    source = write_source(tmp_path / "a.mov", (64, 64), range(0, 200, 40))
    monkeypatch.setattr("swin_det.files.uuid4", lambda: UUID(int=0))
    (tmp_path / "out").mkdir()
    (tmp_path / "out/a.mov.mp4.00000000.partial").symlink_to("/dev/full")
    assert run(checkpoint, source, "--out", tmp_path / "out", "--score=0") == 1
    assert "No space left" in capsys.readouterr().err
    assert {record["frame"] for record in results(tmp_path / "out")} == set(range(5))
    assert not (tmp_path / "out/a.mov.mp4").exists()


def test_each_thread_gets_its_own_threshold(detector, shapes):
    def count(score):
        return len(detector.predict(shapes / "val/0001.png", score=score))

    scores = [0.05, 0.9] * 10
    expected = list(map(count, scores[:2]))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, scores)) == expected * 10
    assert expected[0] > expected[1]


def test_a_view_keeps_the_models_fast_paths(detector):
    assert is_unwatched(view_of(detector._predictor.model, None, as_list))


def test_the_model_is_never_changed(detector, shapes):
    model = detector._predictor.model

    def state():
        return [(type(m), set(vars(m)), repr(vars(m).get("test_cfg"))) for m in model.modules()]

    before, during = state(), []
    with model.roi_head.mask_head.conv_logits.register_forward_hook(
        lambda *_: during.append(state())
    ):
        found = detector.predict(shapes / "val/0001.png", score=0, max_detections=30, nms_iou=0.9)
    assert len(found) == 30 and during == [before] == [state()]


@pytest.mark.parametrize("options", [{}, dict(tta=True), dict(tile=64), dict(max_detections=1)])
@pytest.mark.filterwarnings("ignore:An image reached")
def test_the_batched_heads_serve_every_option(options, checkpoint, detector, shapes, monkeypatch):
    photo = shapes / "val/0001.png"
    expected = detector.predict(photo, **options)
    monkeypatch.delattr(TorchPredictor, "_by_mmdet")
    assert_same(Detector.load(checkpoint, execution="batched").predict(photo, **options), expected)


@pytest.mark.usefixtures("without_report")
def test_the_batched_heads_score_the_same(checkpoint, shapes, tmp_path, monkeypatch):
    options = dict(data=shapes, work_dir=tmp_path, batch_size=2)
    expected = evaluate(checkpoint, **options)
    monkeypatch.delattr(TorchPredictor, "_by_mmdet")
    assert evaluate(checkpoint, execution="batched", **options) == expected


def test_amp_and_execution_from_the_command_line(checkpoint, shapes, tmp_path, capsys):
    photo = shapes / "val/0001.png"
    for name, flags in dict(plain=[], mixed=["--amp"]).items():
        assert run(checkpoint, photo, "--out", tmp_path / name, *flags) == 0
    plain, mixed = (results(tmp_path / name)[0]["score"] for name in ("plain", "mixed"))
    assert 0 < abs(plain - mixed) < 0.05
    assert run(checkpoint, photo, "--out", tmp_path, "--execution=graphed", "--device=cpu") == 2
    assert "needs a CUDA GPU" in capsys.readouterr().err
