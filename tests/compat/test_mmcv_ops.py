"""Through mmcv's own wrappers, against the ops' definitions."""

import subprocess
import sys
from itertools import product
from math import ceil, exp

import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from swin_det.errors import MissingOpError
from tests.compat.definitions import assert_same_with_gradients, bilinear, random_boxes
from tests.helpers import DEVICE, assert_close, weighted_sum

from mmcv import ops
from mmcv.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction
from mmdet.evaluation.functional import bbox_overlaps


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


@given(
    count=st.integers(0, 40),
    method=st.sampled_from(["naive", "linear", "gaussian"]),
    offset=st.integers(0, 1),
)
def test_soft_nms_lowers_the_scores_of_overlaps(count, method, offset):
    boxes, scores = random_boxes(count, 20), torch.rand(count)
    overlap = bbox_overlaps(boxes.numpy(), boxes.numpy(), use_legacy_coordinate=bool(offset))
    factor = {
        "naive": lambda iou: iou < 0.3,
        "linear": lambda iou: 1 if iou < 0.3 else 1 - iou,
        "gaussian": lambda iou: exp(-(iou**2) / 0.5),
    }[method]
    left, expected = dict(enumerate(scores.tolist())), {}
    while left:
        best = max(left, key=left.get)
        expected[best] = left.pop(best)
        left = {index: score * factor(overlap[best, index]) for index, score in left.items()}
        left = {index: score for index, score in left.items() if score >= 0.05}
    found, kept = ops.soft_nms(boxes.to(DEVICE), scores.to(DEVICE), 0.3, 0.5, 0.05, method, offset)
    assert kept.tolist() == list(expected)
    assert found[:, 4].tolist() == pytest.approx(list(expected.values()), rel=1e-4)
    assert torch.equal(found[:, :4].cpu(), boxes[kept.cpu()])


@given(gamma=st.floats(1, 3), alpha=st.floats(0.125, 0.875), weighted=st.booleans())
def test_focal_loss(gamma, alpha, weighted):
    labels, weight = torch.tensor([0, 2, 3, 1, 3]), torch.tensor([0.5, 2, 3])  # 3 is background

    def definition(logits):
        p, is_label = logits.sigmoid(), F.one_hot(labels)[:, :3].bool()
        as_label = -alpha * (1 - p) ** gamma * p.log()
        loss = torch.where(is_label, as_label, (alpha - 1) * p**gamma * (1 - p).log())
        return loss * torch.tensor([0.5, 3, 1, 2, 1])[:, None] if weighted else loss

    arguments = (labels.to(DEVICE), gamma, alpha, weight.to(DEVICE) if weighted else None, "none")
    op = lambda logits: ops.sigmoid_focal_loss(logits, *arguments)  # noqa: E731
    assert_same_with_gradients(op, definition, [2 * torch.randn(5, 3)])


@pytest.mark.parametrize("modulated", [False, True])
def test_deformable_convolution(modulated):
    stride, padding, dilation, kernel, size = (2, 1), (1, 0), (1, 2), (3, 2), (3, 4)
    inputs = [torch.randn(2, 4, 5, 6), torch.randn(2, 2 * 6 * 2, *size), torch.randn(6, 2, *kernel)]
    inputs += [torch.rand(2, 2 * 6, *size), torch.randn(6)] if modulated else []

    def op(maps, offsets, weight, mask=None, bias=None):
        geometry = (stride, padding, dilation, 2, 2)
        if modulated:
            return ops.modulated_deform_conv2d(maps, offsets, mask, weight, bias, *geometry)
        return ops.deform_conv2d(maps, offsets, weight, *geometry)

    def definition(maps, offsets, weight, mask=None, bias=None):
        output = torch.zeros(2, 6, *size)
        for image, group, y, x, i, j in product(*map(range, (2, 2, *size, *kernel))):
            tap = group * 6 + i * kernel[1] + j
            dy, dx = offsets[image, 2 * tap : 2 * tap + 2, y, x]
            row = y * stride[0] - padding[0] + i * dilation[0] + dy
            column = x * stride[1] - padding[1] + j * dilation[1] + dx
            sample = bilinear(maps[image].chunk(2)[group], row, column)
            sample = sample * mask[image, tap, y, x] if modulated else sample
            output[image, 3 * group : 3 * group + 3, y, x] += (
                weight.chunk(2)[group][..., i, j] @ sample
            )
        return output + bias[:, None, None] if modulated else output

    assert_same_with_gradients(op, definition, inputs)


def test_deformable_attention():
    shapes, starts = torch.tensor([[4, 5], [2, 3]]), torch.tensor([0, 20])
    grid = (2, 3, 2, 2, 2)  # images, queries, heads, levels, points
    inputs = [torch.randn(2, 26, 2, 4), torch.rand(*grid, 2) * 1.2 - 0.1, torch.rand(grid)]

    def op(value, places, weights):
        levels = (shapes.to(DEVICE), starts.to(DEVICE))
        return MultiScaleDeformableAttnFunction.apply(value, *levels, places, weights, 64)

    def definition(value, places, weights):
        output = torch.zeros(2, 3, 2, 4)
        for index in product(*map(range, grid)):
            image, query, head, level, _ = index
            height, width = shapes[level].tolist()
            pixels = value[image, starts[level] :, head][: height * width]
            x, y = places[index] * torch.tensor([width, height]) - 0.5
            sample = bilinear(pixels.t().unflatten(1, (height, width)), y, x)
            output[image, query, head] += weights[index] * sample
        return output.flatten(2)

    assert_same_with_gradients(op, definition, inputs)


def test_an_op_that_we_lack_is_named():
    with pytest.raises(MissingOpError, match=r"box_iou_rotated.*compiled mmcv"):
        ops.box_iou_rotated(torch.ones(1, 5), torch.ones(1, 5))
    with pytest.raises(MissingOpError, match="max"):
        ops.RoIAlign(2, pool_mode="max")(torch.ones(1, 1, 4, 4), torch.ones(1, 5))


@pytest.mark.slow
def test_an_installed_extension_is_left_alone(tmp_path):
    (tmp_path / "_ext.py").write_text("__getattr__ = lambda name: 'installed'")
    program = (
        f"import mmcv; mmcv.__path__.append({str(tmp_path)!r})\n"
        "import swin_det, mmcv._ext; print(mmcv._ext.nms)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "installed\n"


def test_offsets_larger_than_the_output_are_read_from_their_start():
    """As DyHead passes them. mmcv's kernel indexes each image's by the output's size."""

    def op(maps, offsets, mask, weight):
        return ops.modulated_deform_conv2d(maps, offsets, mask, weight, None, 1, 1)

    def definition(maps, offsets, mask, weight):
        output = torch.zeros(2, 2, 2, 3)
        for image, y, x, tap in product(range(2), range(2), range(3), range(9)):
            dy, dx = (offsets[image].flatten()[(2 * tap + n) * 6 + y * 3 + x] for n in (0, 1))
            sample = bilinear(maps[image], y + tap // 3 - 1 + dy, x + tap % 3 - 1 + dx)
            factor = mask[image].flatten()[tap * 6 + y * 3 + x]
            output[image, :, y, x] += factor * weight[:, :, tap // 3, tap % 3] @ sample
        return output

    shapes = [(2, 2, 2, 3), (2, 18, 4, 5), (2, 9, 4, 5), (2, 2, 3, 3)]
    assert_same_with_gradients(op, definition, [torch.randn(shape) for shape in shapes])


def test_the_deterministic_roi_align_equals_torchvisions(monkeypatch):
    rois = torch.tensor([[0, 1.5, 2, 9, 8], [1, -3, 0, 30, 7]])

    def deterministic(maps):
        monkeypatch.setattr(
            "swin_det.compat.mmcv_ops.roi_align._must_be_deterministic", lambda _: True
        )
        return ops.roi_align(maps, rois.to(maps.device), 3, 0.5)

    def theirs(maps):
        return torchvision.ops.roi_align(maps, rois.to(maps.device), 3, 0.5, aligned=True)

    assert_same_with_gradients(deterministic, theirs, [torch.randn(2, 3, 6, 7)])
