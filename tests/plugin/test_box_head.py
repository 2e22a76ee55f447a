"""`EdgeBBoxHead` and `ContextRoIHead`, against boxes that are worked out by hand."""

import pytest
import torch
from mmengine.registry import init_default_scope

from swin_det.plugin.box_head import EdgeBBoxHead
from tests.detectors import build_detector, tiny_config

from mmdet.models import ConvFCBBoxHead

SMALL = dict(in_channels=4, conv_out_channels=6, fc_out_channels=8, num_classes=3)
BOX = torch.tensor([[100.0, 200.0, 200.0, 400.0]])


@pytest.fixture(autouse=True)
def in_mmdets_scope():
    init_default_scope("mmdet")


def silenced(**options):
    """A head whose cells vote with their four features, and whose linear layer moves nothing."""
    head = EdgeBBoxHead(**SMALL, num_shared_fcs=1, reg_class_agnostic=True, **options)
    for weight in (*head.fc_reg.parameters(), *head.edges.parameters()):
        weight.data.zero_()
    return head


def test_cells_that_see_nothing_leave_the_box():
    _, deltas = silenced()(torch.randn(5, 4, 7, 7))
    torch.testing.assert_close(deltas, torch.zeros(5, 4))


@pytest.mark.parametrize("edge", range(4))
def test_an_edge_goes_to_the_cell_that_is_sure_of_it(edge):
    """Seven cells span 1.4 sides, so the next cell to the right or below is a fifth further."""
    head, boxes = silenced(), []
    head.edges.weight.data[edge, 0] = 1
    for step in (0, 1):
        region, place = torch.zeros(1, 4, 7, 7), (0 if edge < 2 else 5) + step
        region[(0, 0, place, 3) if edge % 2 else (0, 0, 3, place)] = 1000
        boxes.append(head.bbox_coder.decode(BOX, head(region)[1])[0])
    (near, far), (next_near, next_far) = (box.split(2) for box in boxes)
    shift, growth = torch.zeros(2), torch.zeros(2)
    shift[edge % 2] = 20 if edge % 2 else 10  # the centre goes half as far as the edge
    growth[edge % 2] = -0.2 if edge < 2 else 0.2  # which the coder takes as a logarithm
    torch.testing.assert_close((next_near + next_far - near - far) / 2, shift, atol=1e-3, rtol=0)
    torch.testing.assert_close((next_far - next_near) / (far - near), growth.exp())


@pytest.mark.parametrize("regions", [0, 5])
@pytest.mark.parametrize(
    "options",
    [
        dict(num_shared_convs=2, num_shared_fcs=1, reg_class_agnostic=True),
        dict(num_shared_convs=1, num_cls_fcs=1, num_reg_convs=1),
        dict(num_shared_fcs=2, roi_feat_size=(5, 9)),
        dict(num_shared_convs=1, num_shared_fcs=1, with_avg_pool=True),
    ],
)
def test_it_takes_the_options_of_mmdets_head(options, regions):
    ours, theirs = EdgeBBoxHead(**SMALL, **options), ConvFCBBoxHead(**SMALL, **options)
    pooled = torch.randn(regions, 4, *ours.roi_feat_size)
    outputs = ours(pooled)
    assert [each.shape for each in outputs] == [each.shape for each in theirs(pooled)]
    sum(each.sum() for each in outputs).backward()
    assert all(weight.grad is not None for weight in ours.parameters())  # as DDP requires


def test_only_an_edge_head_gets_a_margin():
    model = tiny_config("mask_rcnn_swin_t_lite").model
    model.roi_head.bbox_head[1].type = "ConvFCBBoxHead"
    roi_head, pooled = build_detector(model).roi_head, []
    levels = [torch.randn(1, 4, side, side) for side in (128, 64, 32, 16)]
    for stage, extractor in enumerate(roi_head.bbox_roi_extractor):
        extractor.register_forward_pre_hook(lambda _, inputs: pooled.append(inputs[1][0].tolist()))
        roi_head._bbox_forward(stage, levels, torch.tensor([[0.0, *BOX[0]]]))
    assert pooled == [[0, 80, 160, 220, 440], [0, 100, 200, 200, 400]]
