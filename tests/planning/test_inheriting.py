"""What a run takes from the checkpoint that it starts from or resumes."""

import pytest
import torch

from swin_det import Detector, InputError
from swin_det.commands.convert import convert
from swin_det.config.image_size import test_scale as scale_of
from swin_det.config.loading import load_config
from swin_det.planning.building import weights_outline
from swin_det.planning.saved import saved_config
from swin_det.weights.checkpoint import Checkpoint
from tests.predictions import assert_same
from tests.runs import Planned


def second_run(data, first_flags, resume=False, **flags):
    first = Planned("demo", data, **first_flags)
    start = first.checkpoint(weights_outline(first.cfg.model, 3))
    flags |= {} if resume else dict(started_from="last.pth")
    return Planned("demo", data, start, resume=resume, **flags)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (dict(image_size=(256, 192)), {}, ((256, 192), None, False)),
        (dict(image_size=(256, 192)), dict(resume=True), ((256, 192), None, False)),
        (dict(image_size=(256, 192)), dict(image_size=(96, 64)), ((96, 64), None, False)),
        (dict(image_size=(256, 192)), dict(tile=64), ((64, 64), 64, False)),
        (dict(tile=96, no_flip=True), {}, ((96, 96), 96, True)),
        (dict(tile=96, no_flip=True), dict(resume=True), ((96, 96), 96, True)),
        (dict(tile=96, no_flip=True), dict(tile=0, no_flip=False), ((128, 128), None, False)),
        (dict(tile=96, image_size=(64, 64)), {}, ((64, 64), 96, False)),
        (
            dict(cfg_options={"test_dataloader.dataset.pipeline.1.scale": (80, 80)}),
            {},
            ((80, 80), None, False),
        ),
    ],
)
def test_size_tiles_and_flips_are_inherited(first, second, expected, shapes):
    run = second_run(shapes, first, **second)
    assert (scale_of(run.cfg), run.record.tile, run.record.no_flip) == expected


def test_anchors_are_never_guessed():
    weights = weights_outline(load_config("mask_rcnn_swin_t_3x").model, 80)
    with pytest.raises(InputError, match="fit mask_rcnn_swin_t_3x, but their shapes do not show"):
        saved_config(Checkpoint("bare.pth", weights, {}, {}))
    anchors = dict(
        type="AnchorGenerator", scales=[4], ratios=[0.5, 1, 2], strides=[4, 8, 16, 32, 64]
    )
    of_mmdet_2 = dict(config=f"model = dict(rpn_head=dict(anchor_generator={anchors}))")
    cfg = saved_config(Checkpoint("official.pth", weights, of_mmdet_2, {}))
    assert cfg.model.rpn_head.anchor_generator == anchors


@pytest.mark.parametrize("layout", ["swin-det", "mmdet"])
def test_a_safetensors_copy_predicts_the_same(layout, trained, shapes, tmp_path):
    convert(best := trained[0] / "best.pth", copy := tmp_path / "copy.safetensors", layout)
    found, expected = (
        Detector.load(f).predict(shapes / "val/0001.png", score=0.1) for f in (copy, best)
    )
    assert_same(found, expected)
    assert Detector.load(copy).threshold == torch.load(best)["meta"].get("score_threshold")
