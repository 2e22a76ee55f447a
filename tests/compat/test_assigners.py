"""Those of mmdet's assigners that go wrong on a GPU, each beside its mended form."""

import pytest
import torch
from mmengine.structures import InstanceData
from torch.overrides import TorchFunctionMode

from swin_det.compat import assigners
from swin_det.config.loading import load_config
from tests.detectors import build_detector

from mmdet.models.task_modules import HungarianAssigner, PointAssigner


def test_mask_costs_do_not_overflow_under_autocast():
    """Summed over 12,544 points, the cost of a sure and wrong mask is beyond fp16."""
    costs = [dict(type="mmdet.CrossEntropyLossCost", use_sigmoid=True)]
    wanted = (torch.rand(2, 12544) < 0.5).float()
    found = InstanceData(masks=(60 * (wanted[[1, 0]] - 0.4)).half())
    found.masks[:, :4000] *= -1
    truth = InstanceData(masks=wanted, labels=torch.arange(2))
    with torch.autocast("cpu", torch.float16):
        with pytest.raises(ValueError, match=r"infeasible|invalid"):
            HungarianAssigner(costs).assign(found, truth)
        assert assigners.Fp32HungarianAssigner(costs).assign(found, truth).gt_inds.tolist() == [
            2,
            1,
        ]


def test_the_point_assigner_makes_its_tensors_where_the_points_are():
    class Seen(Exception):
        pass

    class StoppingAtArange(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function is torch.arange:
                raise Seen(result.device.type)
            return result

    with torch.device("meta"):
        points = InstanceData(priors=torch.ones(4, 3))
        truth = InstanceData(bboxes=torch.ones(1, 4), labels=torch.zeros(1).long())
    for kind, device in ((PointAssigner, "cpu"), (assigners.SameDevicePointAssigner, "meta")):
        with pytest.raises(Seen, match=device), StoppingAtArange():
            kind().assign(points, truth)


@pytest.mark.parametrize(
    ("config", "head", "name", "kind"),
    [
        ("reppoints_swin_t", "bbox_head", "init_assigner", assigners.SameDevicePointAssigner),
        ("mask2former_swin_t", "panoptic_head", "assigner", assigners.Fp32HungarianAssigner),
    ],
)
def test_a_built_detector_has_the_mended_one(config, head, name, kind):
    model = build_detector(load_config(config).model)
    assert type(getattr(getattr(model, head), name)) is kind
