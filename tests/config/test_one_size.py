"""Validation, `test` in both forms, `predict` and the export resize alike. Nothing is trained."""

import numpy as np
import pytest
import torch
from mmengine.dataset import Compose
from mmengine.registry import DefaultScope

from swin_det.choices import Request
from swin_det.config.apply import apply
from swin_det.config.pixels import resizing_steps
from swin_det.constants import CONFIGS
from swin_det.data.labels.source import DataSource
from swin_det.export.exportable import plain_resize
from swin_det.export.resizing import Fit
from swin_det.inference.torch_predictor.saved_model import load_model
from swin_det.planning.reading import read_test_data
from swin_det.planning.trained import plan_testing, read_detector, trained_config
from swin_det.weights.checkpoint import write_checkpoint
from swin_det.weights.zoo import GROUNDING_DINO_RECIPE
from tests.runs import Planned

# Grounding DINO's recipe cannot be planned without a start; see `tests/planning/test_hub.py`.
NAMES = sorted({path.stem for path in CONFIGS.glob("*.py")} - {GROUNDING_DINO_RECIPE})
QUICK = ("demo", "mask2former_swin_t", "mask_rcnn_swin_t_lite")
IMAGES = [np.zeros((height, width, 3), np.uint8) for height, width in [(30, 90), (50, 40)]]


@pytest.fixture(autouse=True)
def without_a_model(monkeypatch):
    module = "swin_det.inference.torch_predictor.saved_model"
    monkeypatch.setattr(f"{module}.build_for_inference", lambda *_: torch.nn.Conv2d(3, 1, 1))
    monkeypatch.setattr(f"{module}.load_every_weight", lambda *_: None)


def sizes_from(steps):
    with DefaultScope.overwrite_default_scope("mmdet"):
        return [Compose(steps)(dict(img=image))["img"].shape[:2] for image in IMAGES]


def sizes_in_test(file, config, data):
    checkpoint, flags = read_detector(file), Request()
    cfg = trained_config(checkpoint, config)
    run_data = read_test_data(cfg, flags, DataSource(data), checkpoint, cfg)
    plan, _ = plan_testing(cfg, flags, run_data, checkpoint)
    return sizes_from(resizing_steps(apply(cfg, plan).test_dataloader.dataset))


@pytest.mark.parametrize("image_size", [None, (448, 320)], ids=["as shipped", "448x320"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in NAMES]
)
def test_every_road_resizes_alike(name, image_size, shapes, tmp_path):
    plan = Planned(name, shapes, image_size=image_size)
    write_checkpoint(plan.contents(), file := tmp_path / "last.pth")
    validated = sizes_from(resizing_steps(plan.cfg.val_dataloader.dataset))
    long_side, short_side = image_size or ((128, 128) if name == "demo" else (1333, 800))
    assert validated[0][1] == long_side and (validated[1][1] == short_side or name == "demo")

    for config in (None, name):
        assert sizes_in_test(file, config, shapes) == validated
        saved = load_model(file, config)
        assert sizes_from(saved.resizing) == validated
        assert plain_resize(saved).scale == (long_side, short_side)
    exported = Fit(plain_resize(saved).scale, saved.reader)
    assert [exported(torch.from_numpy(image))[0].shape[:2] for image in IMAGES] == validated
