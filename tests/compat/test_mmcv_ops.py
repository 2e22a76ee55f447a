"""Through mmcv's own wrappers, against the ops' definitions."""

import subprocess
import sys
from math import ceil

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from swin_det.compat.mmcv_ops import MissingOpError
from tests.helpers import DEVICE, assert_close, weighted_sum

from mmcv import ops
from mmdet.evaluation.functional import bbox_overlaps


def random_boxes(count, extent):
    corner = torch.rand(count, 2) * extent / 2
    return torch.cat([corner, corner + 1 + torch.rand(count, 2) * (extent / 2 - 1)], dim=1)


@given(count=st.integers(0, 60), threshold=st.floats(0.1, 0.9), offset=st.integers(0, 1))
def test_nms_is_greedy_suppression(count, threshold, offset):
    boxes, scores = random_boxes(count, 20), torch.rand(count)
    overlap = bbox_overlaps(boxes.numpy(), boxes.numpy(), use_legacy_coordinate=bool(offset))
    expected = []
    for index in scores.argsort(descending=True).tolist():
        if all(overlap[index, kept] <= threshold for kept in expected):
            expected.append(index)
    assert ops.nms(boxes.to(DEVICE), scores.to(DEVICE), threshold, offset)[1].tolist() == expected


def sampled_and_averaged(features, box, size, ratio):
    """[C, H, W] and a box in its coordinates to [C, *size]."""
    axes = []
    for start, end, bins, side in zip(
        box[:2], box[2:], size[::-1], features.shape[:0:-1], strict=True
    ):
        points = bins * (ratio or ceil((end - start) / bins))
        places = start + (torch.arange(points) + 0.5) * (end - start) / points
        axes.append(places * 2 / side - 1)
    grid = torch.stack(torch.meshgrid(*axes, indexing="xy"), dim=-1)
    sampled = F.grid_sample(features[None], grid[None], padding_mode="border", align_corners=False)
    return F.adaptive_avg_pool2d(sampled[0], size)


@given(size=st.tuples(st.integers(1, 7), st.integers(1, 7)), ratio=st.integers(0, 3))
def test_roi_align_averages_bilinear_samples(size, ratio):
    features = torch.randn(2, 3, 20, 26, requires_grad=True)
    boxes, images = random_boxes(5, 80), torch.tensor([0, 1, 1, 0, 1])
    rois = torch.cat([images[:, None], boxes], dim=1)
    actual = ops.RoIAlign(size, 0.25, ratio)(features.to(DEVICE), rois.to(DEVICE))
    pairs = zip(images, boxes / 4, strict=True)
    expected = torch.stack([sampled_and_averaged(features[i], b, size, ratio) for i, b in pairs])
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(weighted_sum([x]), features)[0] for x in (actual, expected)))


def test_an_op_that_we_lack_is_named():
    with pytest.raises(MissingOpError, match=r"box_iou_rotated.*compiled mmcv"):
        ops.box_iou_rotated(torch.ones(1, 5), torch.ones(1, 5))
    with pytest.raises(MissingOpError, match="max"):
        ops.RoIAlign(2, pool_mode="max")(torch.ones(1, 1, 4, 4), torch.ones(1, 5))


def test_an_installed_extension_is_left_alone(tmp_path):
    (tmp_path / "_ext.py").write_text("__getattr__ = lambda name: 'installed'")
    program = (
        f"import mmcv; mmcv.__path__.append({str(tmp_path)!r})\n"
        "import swin_det, mmcv._ext; print(mmcv._ext.nms)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "installed\n"
