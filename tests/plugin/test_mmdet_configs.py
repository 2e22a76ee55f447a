"""Every Swin config that mmdet ships, with only `type` changed."""

from pathlib import Path

import pytest
import torch
from mmengine import Config
from mmengine.optim import build_optim_wrapper
from torch import nn

from swin_det.weights.layouts import split_at
from tests.helpers import assert_all_close, one_and_sweep, randomized

import mmdet
from mmdet.registry import MODELS

CONFIGS = Path(mmdet.__file__).parent / ".mim" / "configs"


def distinct_swin_configs(folders):
    """Many configs share a backbone and its optimizer rules."""
    distinct = {}
    for path in sorted(CONFIGS.glob(f"{folders}/*.py")):
        if "swin" in str(path.relative_to(CONFIGS)):
            cfg = Config.fromfile(path, import_custom_modules=False)
            if cfg.model.get("backbone", {}).get("type") == "SwinTransformer":
                rules = (cfg.get("optim_wrapper") or {}).get("paramwise_cfg")
                distinct[repr((cfg.model.backbone, rules))] = (path.name, cfg.model.backbone, rules)
    return list(distinct.values())


def rates_and_decays(backbone, rules):
    model = nn.ModuleDict(dict(backbone=backbone))
    optimizer = dict(type="AdamW", lr=1.0, weight_decay=1.0)
    wrapper = build_optim_wrapper(model, dict(optimizer=optimizer, paramwise_cfg=rules))
    groups = {id(p): group for group in wrapper.optimizer.param_groups for p in group["params"]}
    settings = {
        name: torch.tensor([groups[id(p)]["lr"], groups[id(p)]["weight_decay"]])
        for name, p in backbone.named_parameters()
        if p.requires_grad
    }
    return split_at(settings, "").swin


@pytest.mark.slow
@pytest.mark.parametrize("folders", one_and_sweep("rtmdet", "**"))
def test_same_outputs_and_weight_decay(folders):
    configs = distinct_swin_configs(folders)
    assert {4, 5} == {len(backbone.depths) for _, backbone, _ in configs}
    images = torch.randn(1, 3, 70, 50)
    for name, backbone, rules in configs:
        with torch.device("meta"):
            MODELS.build(dict(backbone, type="SwinBackbone"))
        # The same model with heads two channels wide, to be quick
        narrow = dict(backbone, embed_dims=2 * backbone.num_heads[0], init_cfg=None)
        theirs, ours = (
            MODELS.build(narrow | dict(type=t)) for t in ("SwinTransformer", "SwinBackbone")
        )
        ours.load_state_dict(randomized(theirs).state_dict())
        try:
            theirs.train()  # which is when mmdet freezes stages
            assert_all_close(rates_and_decays(ours, rules), rates_and_decays(theirs, rules), 0)
            theirs.eval()
            with torch.no_grad():
                assert_all_close(ours.eval()(images), theirs(images))
        except AssertionError as error:
            pytest.fail(f"{name}: {error}")
