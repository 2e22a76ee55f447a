"""Each shipped family, narrowed, through the real commands."""

import json
from functools import partial

import pytest
import torch

from swin_det import Detector
from swin_det.commands.evaluate import evaluate
from swin_det.config.loading import load_config
from swin_det.config_dicts import nested_dicts
from swin_det.engine.train import train
from swin_det.plugin.checkpointer import Checkpointer
from tests.detectors import narrow_heads
from tests.helpers import NARROW, one_and_sweep

pytestmark = [pytest.mark.usefixtures("without_report"), pytest.mark.slow]
FAMILIES = one_and_sweep(
    "mask2former_swin_t",
    "faster_rcnn_swin_t",
    "retinanet_swin_t",
    "atss_swin_t",
    "sparse_rcnn_swin_t",
    "reppoints_swin_t",
    "dino_swin_t",
    "cascade_mask_rcnn_swin_l_3x",
    "htc_swin_l",
)


def narrowed(name, folder):
    cfg = load_config(name)
    takes_maps = cfg.model.get("neck") or cfg.model.panoptic_head
    width = dict(tiny=96, large=192)[cfg.model.backbone.arch]
    stages = cfg.model.backbone.get("out_indices", range(4))
    assert takes_maps.in_channels == [width * 2**stage for stage in stages]
    takes_maps.in_channels = [NARROW["embed_dims"] * 2**stage for stage in stages]
    cfg.model.backbone.update(NARROW, init_cfg=None)
    if cfg.model.get("neck", {}).get("type") == "FPN":
        narrow_heads(cfg.model)
    fewer = dict(max_per_img=10, max_per_image=10, num_queries=20, num_proposals=10, num_points=200)
    for node in nested_dicts(cfg.model):
        node.update({key: min(fewer[key], node[key]) for key in node.keys() & fewer.keys()})
        if "score_thr" in node:
            node["score_thr"] = 0.0
    for phase, photos in dict(train=2, val=1, test=1).items():
        loader = cfg[f"{phase}_dataloader"]
        loader.update(num_workers=0, persistent_workers=False)
        loader.dataset.indices = photos
    cfg.dump(folder / "narrow.py")
    return folder / "narrow.py"


has_16_bits = torch.cuda.is_available() or torch.ops.mkldnn._is_mkldnn_bf16_supported()
needs_16_bits = pytest.mark.skipif(not has_16_bits, reason="emulated bf16 takes minutes")


@pytest.mark.parametrize(
    "amp", [False, pytest.param(True, marks=needs_16_bits)], ids=["fp32", "amp"]
)
@pytest.mark.parametrize("name", FAMILIES)
def test_trains_a_step_and_predicts(name, amp, shapes, tmp_path, monkeypatch):
    gradients = {}

    def record(hook, runner):
        for key, parameter in runner.model.named_parameters():
            if parameter.requires_grad:
                parameter.register_hook(partial(gradients.__setitem__, key))

    monkeypatch.setattr(Checkpointer, "before_train_epoch", record)
    found = {"val_evaluator.outfile_prefix": str(tmp_path / "found")}
    options = dict(data=shapes, epochs=1, image_size=(128, 100), seed=0, work_dir=tmp_path / "run")
    config = narrowed(name, tmp_path)
    scores = train(config, amp=amp, cfg_options=found, **options)

    assert all(gradient.isfinite().all() for gradient in gradients.values())
    assert gradients["backbone.patch_embed.proj.weight"].any()
    assert 0 <= scores["coco/bbox_mAP"] <= scores["coco/bbox_mAP_50"] <= 1
    assert '"bbox"' in (tmp_path / "found.bbox.json").read_text()
    assert torch.load(tmp_path / "run/last.pth", weights_only=True)["meta"]["iter"] == 1
    if not amp:
        again = {"test_evaluator.outfile_prefix": str(tmp_path / "again")}
        options = dict(data=shapes, work_dir=tmp_path, cfg_options=again)
        assert evaluate(config, tmp_path / "run/last.pth", **options) == scores
        results = [(tmp_path / f"{run}.bbox.json").read_text() for run in ("found", "again")]
        assert results[0] == results[1]
        found = Detector.load(tmp_path / "run/last.pth").predict(shapes / "val/0001.png", score=0)
        expected = sorted((record["score"] for record in json.loads(results[0])), reverse=True)
        assert found.scores.tolist() == pytest.approx(expected, abs=1e-5)
        assert (found.masks is not None) == ("coco/segm_mAP" in scores)
