"""One file from an image to its objects, and the manual's programs for both forms."""

import shutil

import cv2
import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from swin_det import Detector, InputError, RunError, train
from swin_det.cli.main import main
from swin_det.export import end_to_end
from swin_det.export.tracing import _traced
from swin_det.export.writing import export
from swin_det.predictor.pixels import PixelReader
from tests.detectors import tiny_config
from tests.helpers import one_and_sweep
from tests.manual import examples
from tests.predictions import assert_same, results

import mmcv

SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def checkpoint(trained):
    return trained[0] / "best.pth"


@pytest.fixture(scope="module")
def file(checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    assert main(["export", str(checkpoint), str(path), "--part", "end-to-end"]) == 0
    return path


@pytest.fixture
def photo(shapes, tmp_path):
    Image.open(shapes / "val/0001.png").resize((331, 250)).save(tmp_path / "photo.jpg")
    return tmp_path / "photo.jpg"


@pytest.mark.parametrize("color_type", ["color", "grayscale"])
@pytest.mark.parametrize("size", [(128, 128), (448, 320)])
@pytest.mark.slow
def test_the_graph_resizes_as_mmdet_does_to_the_last_bit(size, color_type):
    reader, axes = PixelReader(color_type), dict(image={0: "H", 1: "W"}, out={}, factors={})
    graph = _traced(end_to_end.Fit(size, reader), axes, torch.zeros(50, 60, 3, dtype=torch.uint8))
    session = onnxruntime.InferenceSession(graph)

    @given(st.integers(8, 1500), st.integers(8, 1500))
    @example(250, 331)
    @example(256, 256)
    def compare(height, width):
        image = torch.randint(256, (height, width, 3), dtype=torch.uint8).numpy()
        grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
        expected = mmcv.imrescale(image if color_type == "color" else grey, size)
        np.testing.assert_array_equal(
            session.run(None, dict(image=image))[0], np.atleast_3d(expected)
        )

    compare()


@SLOW
def test_it_gives_what_predict_does(file, checkpoint, shapes):
    shipped, source = Detector.load(file), Detector.load(checkpoint)
    assert (shipped.classes, shipped.threshold) == (source.classes, source.threshold)
    picture = Image.open(shapes / "val/0001.png")
    for size in [(128, 128), (256, 256), (701, 613), (77, 90)]:
        for score in (0.01, "auto"):
            image = picture.resize(size)
            assert_same(shipped.predict(image, score=score), source.predict(image, score=score))
    large = picture.resize((200, 200))
    assert_same(shipped.predict(large, tile=128), source.predict(large, tile=128))
    assert shipped.predict(picture.resize((9, 1)), score=1).masks.shape == (0, 1, 9)


@SLOW
def test_the_command_runs_it(file, checkpoint, shapes, tmp_path):
    found = []
    for model in (file, checkpoint):
        assert main(["predict", str(model), str(shapes / "val"), "--out", str(tmp_path)]) == 0
        found.append([(r["file_name"], r["category_id"]) for r in results(tmp_path)])
    assert found[0] == found[1] != []


@SLOW
@pytest.mark.parametrize("part", ["end-to-end", "detector"])
def test_the_manuals_program(part, file, checkpoint, photo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(file, "model.onnx")
    if part == "detector":
        export(checkpoint, "detector.onnx")
        with pytest.raises(InputError, match="--part end-to-end"):
            Detector.load("detector.onnx")
    exec(examples("onnx.md")[part == "detector"], names := {})
    expected = Detector.load(checkpoint).predict(photo)
    assert names["labels"].tolist() == expected.labels.tolist() != []
    np.testing.assert_allclose(names["boxes"], expected.boxes, atol=1e-2)
    np.testing.assert_allclose(names["scores"], expected.scores, atol=1e-4)
    assert (names["masks"] != expected.masks).mean() < (0.01 if part == "detector" else 1e-4)


@SLOW
def test_what_a_file_cannot_do(file, photo, tmp_path, capsys):
    with pytest.raises(InputError, match="takes no --image-size"):
        Detector.load(file, image_size=(64, 64))
    with pytest.raises(InputError, match="NMS is fixed"):
        Detector.load(file).predict(photo, nms_iou=0.9)
    (tmp_path / "cut.onnx").write_bytes(file.read_bytes()[:999])
    with pytest.raises(InputError, match="onnxruntime cannot load"):
        Detector.load(tmp_path / "cut.onnx")
    assert main(["test", str(file)]) == 2
    assert "ONNX" in capsys.readouterr().err


@SLOW
@pytest.mark.usefixtures("without_report")
@pytest.mark.parametrize(
    ("name", "part"),
    one_and_sweep(
        ("cascade_mask_rcnn_swin_t", "detector"),
        ("cascade_mask_rcnn_swin_t", "end-to-end"),
        ("mask_rcnn_swin_t_lite", "end-to-end"),
        ("faster_rcnn_swin_t", "end-to-end"),
    ),
)
def test_other_detectors(name, part, shapes, tmp_path):
    tiny_config(name).dump(tmp_path / "tiny.py")
    train(tmp_path / "tiny.py", data=shapes, epochs=1, seed=0, work_dir=tmp_path)
    assert "detections equal" in export(tmp_path / "last.pth", tmp_path / "a.onnx", part)


@SLOW
def test_a_wrong_resize_is_caught(checkpoint, tmp_path, monkeypatch):
    right = end_to_end._taps
    monkeypatch.setattr(end_to_end, "_taps", lambda before, after: right(before - 2, after))
    with pytest.raises(RunError, match="equal predict's"):
        export(checkpoint, tmp_path / "a.onnx", "end-to-end")
    assert not list(tmp_path.iterdir())
