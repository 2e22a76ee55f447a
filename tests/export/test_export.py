import json
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

from swin_det import Detector, RunError, SwinBackbone, SwinV2Backbone, train
from swin_det.cli.main import main
from swin_det.export.tracing import backbone_to_onnx
from swin_det.export.writing import export
from tests.detectors import tiny_config
from tests.export.runtimes import RUNTIMES, assert_within_tensorrts_list, session
from tests.helpers import NARROW, assert_all_close, one_and_sweep, randomized


def outputs(path, array):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: np.asarray(array, np.float32)})


@pytest.mark.slow
def test_a_configs_backbone_at_any_batch_and_size(tmp_path):
    backbone = randomized(SwinBackbone(**NARROW)).eval()
    torch.save(backbone.state_dict(), tmp_path / "weights.pth")
    options = NARROW | dict(init_cfg=dict(checkpoint=str(tmp_path / "weights.pth")))
    model = dict(backbone=options | dict(out_indices=(0, 1, 2, 3)))
    (tmp_path / "mine.py").write_text(f"_base_ = 'swin_det::retinanet_swin_t.py'\nmodel = {model}")
    assert main(["export", str(tmp_path / "mine.py"), str(tmp_path / "new/a.onnx")]) == 0
    for shape in [(1, 3, 1, 1), (4, 3, 28, 56), (2, 3, 29, 5), (1, 3, 113, 250)]:
        images = torch.randn(shape)
        actual = map(torch.from_numpy, outputs(tmp_path / "new/a.onnx", images))
        assert_all_close(list(actual), backbone(images))


@pytest.mark.parametrize(
    "options",
    [
        dict(position_embedding="learned", window_size=(3, 5)),
        *one_and_sweep(
            dict(version=2, position_embedding="sine"),
            {},
            dict(strides=(4, 2, 1, 2), qkv_bias=False, patch_norm=False),
            dict(shift_windows=False, relative_bias=False, out_indices=(1,)),
        ),
    ],
    ids=str,
)
@pytest.mark.slow
def test_every_kind_of_backbone_in_each_runtime(options):
    options = NARROW | dict(depths=(2, 2, 1, 1), out_indices=(0, 1, 2, 3)) | options
    kind = SwinV2Backbone if options.pop("version", 1) == 2 else SwinBackbone
    backbone = randomized(kind(**options)).eval()
    assert_within_tensorrts_list(graph := backbone_to_onnx(backbone))
    for run in (session(graph, runtime) for runtime in RUNTIMES):
        for shape in [(1, 3, 113, 90), (3, 3, 28, 56), (2, 3, 29, 5)]:
            images = torch.randn(shape)
            actual = map(torch.tensor, run(images=images.numpy()))
            assert_all_close(list(actual), backbone(images))


@pytest.mark.slow
def test_a_users_own_export_of_the_backbone_has_no_dropout(tmp_path):
    backbone, path = SwinBackbone(**NARROW).eval(), tmp_path / "a.onnx"
    torch.onnx.export(backbone, (torch.zeros(1, 3, 32, 32),), path, dynamo=False)
    assert "Dropout" not in {node.op_type for node in onnx.load(path).graph.node}


@pytest.mark.slow
def test_mask_rcnn_finds_what_the_detector_does(trained, shapes, tmp_path):
    checkpoint, file = trained[0] / "last.pth", tmp_path / "a.onnx"
    export(checkpoint, file)
    detector = Detector.load(checkpoint)
    metadata = onnxruntime.InferenceSession(file).get_modelmeta().custom_metadata_map
    assert tuple(json.loads(metadata["classes"])) == detector.classes
    pixels = np.asarray(Image.open(shapes / "val/0001.png"))
    for photo in (pixels, pixels[:101], pixels[:, 45:]):  # none needs resizing
        boxes, scores, labels, masks = outputs(file, photo.transpose(2, 0, 1)[None])
        expected = detector.predict(photo, score=0.05)
        assert labels.tolist() == expected.labels.tolist() != []
        np.testing.assert_allclose(boxes, expected.boxes, atol=1e-2)
        np.testing.assert_allclose(scores, expected.scores, atol=1e-4)
        assert (masks != expected.masks).mean() < 1e-4


@pytest.mark.usefixtures("without_report")
@pytest.mark.parametrize("name", one_and_sweep("demo", "faster_rcnn_swin_t"))
@pytest.mark.slow
def test_finding_nothing(name, shapes, tmp_path):
    cfg = tiny_config(name)
    cfg.model.test_cfg.rcnn.score_thr = 0.99
    cfg.dump(tmp_path / "tiny.py")
    train(tmp_path / "tiny.py", data=shapes, epochs=1, seed=0, work_dir=tmp_path)
    export(tmp_path / "last.pth", tmp_path / "a.onnx")
    shapes = [array.shape for array in outputs(tmp_path / "a.onnx", np.zeros((1, 3, 9, 40)))]
    assert shapes == [(0, 4), (0,), (0,), *[(0, 9, 40)] * (name == "demo")]


@pytest.mark.parametrize(
    ("part", "target"),
    [("backbone", "backbone_graph"), ("detector", "detector_graph")],
)
@pytest.mark.slow
def test_a_frozen_size_is_caught(part, target, trained, tmp_path, monkeypatch):
    def frozen(tensor):
        return torch.tensor([int(side) for side in tensor.shape])

    monkeypatch.setattr(f"swin_det.export.{target}.sizes_of", frozen)
    with pytest.raises(RunError, match="was not kept"):
        export(trained[0] / "last.pth", tmp_path / "a.onnx", part)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("config", "mention"),
    [
        ("reppoints_swin_t", "RepPointsHead"),
        ("sparse_rcnn_swin_t", "SparseRoIHead"),
        ("demo", "untrained"),
    ],
)
@pytest.mark.slow
def test_refusals(config, mention, tmp_path, capsys):
    assert main(["export", config, str(tmp_path / "a.onnx"), "--part", "detector"]) == 2
    assert mention in capsys.readouterr().err


def test_without_the_extra(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert main(["export", "demo", str(tmp_path / "a.onnx")]) == 2
    assert 'pip install "swin-det[onnx]"' in capsys.readouterr().err


@pytest.mark.slow
def test_the_authors_model_with_its_empty_proposals(real_data, tmp_path):
    folder = real_data / "official"
    verdict = export(folder / "mask_rcnn.pth", tmp_path / "a.onnx", config=folder / "mask_rcnn.py")
    assert "of 200 detections equal torch's" in verdict
