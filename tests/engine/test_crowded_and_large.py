"""Images with hundreds of objects, and with tens of megapixels."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from mmengine.registry import init_default_scope
from PIL import Image

from swin_det import Detector, evaluate, train
from swin_det.choices import Plan, Request
from swin_det.cli.main import main
from swin_det.config.apply import apply
from swin_det.config.image_size import set_image_size
from swin_det.config.limits import describe_limit, max_detections_of
from swin_det.config.loading import load_config
from swin_det.inference.torch_predictor.predictor import TorchPredictor
from swin_det.inference.torch_predictor.saved_model import SavedModel
from swin_det.plugin.dataset import NamedCocoDataset
from swin_det.plugin.shrinking import largest_size
from tests.datasets import annotation_file, squares
from tests.detectors import labelled_batch
from tests.manual import ROOT

pytestmark = pytest.mark.usefixtures("without_report")


@pytest.mark.parametrize("scorer", [[], ["--scorer=pycocotools"], ["--scorer=hotcoco"]])
def test_the_limit_follows_the_labels_unless_it_is_given(scorer, tmp_path, capsys):
    file = str(annotation_file(squares(tmp_path, (200, 200), 150, 8), "val"))
    command = ["eval", file, file, "--json", *scorer]
    assert main([*command, "--max-detections", "100"]) == 0
    scores, told = capsys.readouterr()
    assert json.loads(scores)["coco/bbox_AR@100"] == pytest.approx(100 / 150)
    assert "warning" in told and "--max-detections 150" in told
    assert main(command) == 0
    scores, told = capsys.readouterr()
    keys = ("coco/bbox_mAP", "coco/segm_mAP", "coco/bbox_AR@100")
    assert [json.loads(scores)[key] for key in keys] == pytest.approx([1] * 3)
    assert "at most 300 detections" in told and "warning" not in told


def test_training_fits_the_limits_and_later_commands_keep_them(tiny, tmp_path, capsys):
    data, run = squares(tmp_path / "data", (200, 200), 150, 8), tmp_path / "run"
    train(tiny, data=data, epochs=1, image_size=(200, 200), work_dir=run)
    log = capsys.readouterr().out
    assert "150 objects, so --max-detections is set to 300" in log and "finds at most" not in log
    for config in (None, tiny):
        with pytest.warns(UserWarning, match="reached 300 detections"):
            found = Detector.load(run / "last.pth", config=config).predict(
                data / "val/a.png", score=0
            )
        assert len(found) == 300
    evaluate(run / "last.pth", max_detections=40, work_dir=tmp_path / "test")
    assert "finds at most 40. Raise it with --max-detections 150" in capsys.readouterr().err


def test_predict_names_the_limit_and_the_flag_lifts_it(trained, shapes, tmp_path, capsys):
    command = ["predict", trained[0] / "last.pth", shapes / "val/0001.png", "--out", tmp_path]
    for flags, count in (["--score=0"], 20), (["--score=0", "--max-detections=150"], 150):
        assert main([*map(str, command), *flags]) == 0
        assert len(json.loads((tmp_path / "results.json").read_text())) == count
        assert f"reached {count} detections" in capsys.readouterr().err
    assert main([*map(str, command), "--score=0.5"]) == 0
    assert "--max-detections" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "limit"),
    [("retinanet_swin_t", 2000), ("dino_swin_t", 900), ("mask2former_swin_t", 100)],
)
def test_a_model_of_queries_says_that_they_are_its_limit(name, limit):
    cfg = apply(load_config(name), Plan.of(Request(max_detections=2000)))
    assert max_detections_of(cfg.model) == limit
    assert ("queries" in (describe_limit(cfg.model, 1500) or "")) == (limit < 2000)


def test_masks_pasted_within_their_boxes_are_mmdets(trained, shapes, tmp_path, monkeypatch):
    checkpoint, results = trained[0] / "last.pth", []
    image = np.asarray(Image.open(shapes / "val/0001.png").resize((400, 300)))
    for by_mmdet in (False, True):
        for module in ("inference.torch_predictor.model_view", "plugin.fast_heads") * by_mmdet:
            monkeypatch.setattr(f"swin_det.{module}.pasted_masks", lambda *_: None)
        scores = evaluate(checkpoint, data=shapes, work_dir=tmp_path, out=tmp_path / "a.pkl")
        dumped = pickle.loads((tmp_path / "a.pkl").read_bytes())[0]["pred_instances"]["masks"]
        results.append((scores, len(dumped), Detector.load(checkpoint).predict(image, score=0.1)))
    assert results[0][:2] == results[1][:2]
    assert np.array_equal(results[0][2].boxes, results[1][2].boxes)
    assert results[0][2].masks.any() and (results[0][2].masks != results[1][2].masks).sum() <= 2


def test_a_whole_image_head_predicts_at_the_size_that_it_sees():
    (sample,) = (batch := labelled_batch([(100, 150)]))["data_samples"]
    sample.set_metainfo(dict(ori_shape=(2000, 3000), scale_factor=(0.05, 0.05)))

    class Model(torch.nn.Module):
        def test_step(self, batch):
            (seen,) = batch["data_samples"]
            assert seen.ori_shape == (100, 150)
            seen.pred_instances = found = sample.gt_instances[:1]
            found.masks = found.masks.to_tensor(torch.bool, "cpu")
            return [seen]

    (model := Model()).panoptic_head = torch.nn.Linear(1, 1)
    predictor = TorchPredictor(SavedModel(model, {}))
    (result,) = predictor.predict_batch(batch, lambda masks, *_: list(masks))
    found = result.pred_instances
    assert found.bboxes.tolist() == [[200, 240, 1200, 1400]] == [list(found.masks[0].box)]
    assert result.ori_shape == sample.ori_shape == (2000, 3000)


@pytest.mark.parametrize("as_rle", [False, True])
def test_shrunk_labels_still_lie_on_their_objects(as_rle, tmp_path, monkeypatch):
    monkeypatch.setattr("swin_det.plugin.shrinking._MAX_MASK_BYTES", 0)
    data, cfg = squares(tmp_path, (900, 600), 6, 180, as_rle), load_config("demo")
    set_image_size(cfg, (150, 100))
    init_default_scope("mmdet")
    sample = NamedCocoDataset(
        ann_file=str(annotation_file(data, "train")),
        data_prefix=dict(img=str(data / "train")),
        metainfo=dict(classes=["square"]),
        pipeline=cfg.train_dataloader.dataset.pipeline,
    )[0]
    truth, is_bright = sample["data_samples"].gt_instances, sample["inputs"][0].numpy() > 127
    assert sample["data_samples"].ori_shape[1] < 200
    assert (truth.masks.masks.any(0) != is_bright).mean() < 0.03
    torch.testing.assert_close(
        truth.masks.get_bboxes("hbox").tensor, truth.bboxes.tensor, atol=1.01, rtol=0
    )


def test_a_pipeline_that_crops_first_keeps_the_images_own_scale():
    resize, crop = (
        dict(type="RandomResize", scale=(200, 100), ratio_range=(0.1, 2)),
        dict(type="RandomCrop"),
    )
    assert (largest_size([resize, crop]), largest_size([crop, resize])) == ((400, 200), None)


@pytest.mark.slow
def test_35_megapixels_with_300_objects_in_under_3_gb(tiny, tmp_path):
    data = squares(tmp_path / "data", (7000, 5000), 300, 200)
    program = """
import sys, swin_det, tests.helpers
tests.helpers.speed_up_mmengine(setattr)
swin_det.train(sys.argv[1], data=sys.argv[2], work_dir=sys.argv[3], epochs=1, image_size=(448, 320))
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    output = subprocess.check_output(
        [sys.executable, "-c", program, tiny, data, tmp_path / "run"], cwd=ROOT
    )
    assert int(output.split()[-1]) * 1024 < 3e9
    assert (tmp_path / "run/report/worst_1.png").exists()
