"""Both published detectors, narrowed, on COCO images: 80 classes, crowds and empty images."""

import pytest
import torch

from swin_det.commands.evaluate import evaluate
from swin_det.config.loading import load_config
from swin_det.engine.train import train
from tests.detectors import narrow_heads
from tests.helpers import NARROW, one_and_sweep

NARROWED = {
    "model.backbone": NARROW | dict(init_cfg=None),
    "model.neck.in_channels": [8, 16, 32, 64],
    "val_dataloader.dataset.indices": 8,
    "test_dataloader.dataset.indices": 8,
    "model.test_cfg.rpn.max_per_img": 8,
    "model.test_cfg.rcnn": dict(score_thr=0.0, max_per_img=5),
    "model.train_cfg.rpn_proposal.max_per_img": 20,
    "train_dataloader.dataset.indices": 4,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", one_and_sweep("mask_rcnn_swin_t", "cascade_mask_rcnn_swin_t"))
@pytest.mark.usefixtures("without_report")
def test_trains_and_is_scored(name, real_data, tmp_path):
    narrow_heads((cfg := load_config(name)).model)
    cfg.dump(config := tmp_path / "narrow.py")
    options = dict(data=real_data / "tiny_coco", work_dir=tmp_path)
    scores = train(config, epochs=1, image_size=(160, 96), cfg_options=NARROWED, seed=0, **options)
    assert {"coco/bbox_mAP", "coco/segm_mAP"} <= scores.keys()

    checkpoint = torch.load(tmp_path / "last.pth", weights_only=True)
    assert len(checkpoint["meta"]["dataset_meta"]["classes"]) == 80
    assert all(weight.isfinite().all() for weight in checkpoint["state_dict"].values())
    assert all(state["step"] == 2 for state in checkpoint["optimizer"]["state"].values())

    for_testing = {
        key: value for key, value in NARROWED.items() if key.startswith(("model", "test"))
    }
    assert evaluate(config, tmp_path / "last.pth", cfg_options=for_testing, **options) == scores
