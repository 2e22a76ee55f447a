"""The example of docs/backbone.md, narrowed."""

import pytest
import torch
from mmengine import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.optim import build_optim_wrapper
from mmengine.registry import DefaultScope
from mmengine.structures import PixelData

from swin_det import SwinBackbone
from tests.helpers import NARROW
from tests.manual import for_each_version


@pytest.mark.slow
@for_each_version("backbone.md")
def test_upernet_trains_a_step(page, tmp_path):
    from mmseg.registry import MODELS
    from mmseg.structures import SegDataSample

    (tmp_path / "upernet.py").write_text(page["python"][1])
    cfg = Config.fromfile(tmp_path / "upernet.py")
    cfg.model.backbone.update(NARROW, init_cfg=None)
    cfg.model.decode_head.update(in_channels=[8, 16, 32, 64], channels=8)
    cfg.model.auxiliary_head.update(in_channels=32, channels=8)
    cfg.model.data_preprocessor.size = (64, 96)
    with DefaultScope.overwrite_default_scope("mmseg"):
        model = revert_sync_batchnorm(MODELS.build(cfg.model))
        model.init_weights()
        optimizer = build_optim_wrapper(model, cfg.optim_wrapper)
    assert type(model.backbone) is SwinBackbone

    samples = [SegDataSample(), SegDataSample()]
    for sample in samples:
        sample.gt_sem_seg = PixelData(data=torch.randint(150, (1, 64, 96)))
    images = list(torch.randint(256, (2, 3, 64, 96), dtype=torch.uint8))
    before = {name: weight.clone() for name, weight in model.backbone.named_parameters()}
    losses = model.train_step(dict(inputs=images, data_samples=samples), optimizer)
    assert losses["loss"].isfinite()
    assert not any(torch.equal(w, before[name]) for name, w in model.backbone.named_parameters())
