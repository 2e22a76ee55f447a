"""CARAFE, masked convolution, the RoI pools, NMS groups, the softmax focal loss and MMSyncBN,
through mmcv's own wrappers and against their definitions."""

from itertools import product
from math import ceil, floor

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import swin_det  # noqa: F401
from tests.compat.definitions import assert_same_with_gradients, bilinear, random_boxes
from tests.helpers import DEVICE, assert_all_close, assert_close, weighted_sum

from mmcv import ops
from mmdet.evaluation.functional import bbox_overlaps


@pytest.mark.parametrize(("kernel", "groups", "factor"), [(3, 2, 2), (5, 1, 3), (1, 4, 1)])
def test_carafe(kernel, groups, factor):
    def definition(maps, kernels):
        output, padded = torch.zeros(2, 4, *kernels.shape[2:]), F.pad(maps, [kernel // 2] * 4)
        for channel, y, x in product(*map(range, output.shape[1:])):
            around = padded[:, channel, y // factor :, x // factor :][:, :kernel, :kernel]
            weights = kernels.chunk(groups, 1)[channel * groups // 4][..., y, x]
            output[:, channel, y, x] = (around.flatten(1) * weights).sum(1)
        return output

    inputs = [torch.randn(2, 4, 2, 3), torch.rand(2, groups * kernel**2, 2 * factor, 3 * factor)]
    assert_same_with_gradients(ops.CARAFE(kernel, groups, factor), definition, inputs)
    assert_close(ops.CARAFENaive(kernel, groups, factor)(*inputs), definition(*inputs))


@pytest.mark.parametrize("kernel", [(1, 1), (3, 3), (3, 5)])
@torch.no_grad()
def test_masked_convolution_is_the_plain_one_where_the_mask_is_on(kernel):
    layer = ops.MaskedConv2d(3, 4, kernel, padding=(kernel[0] // 2, kernel[1] // 2)).to(DEVICE)
    maps, mask = torch.randn(1, 3, 6, 7).to(DEVICE), (torch.rand(1, 6, 7) > 0.5).to(DEVICE)
    assert_close(layer(maps, mask), layer(maps) * mask)


def rois_across_the_edges(count):
    boxes = random_boxes(count, 60) - 8
    return torch.cat([torch.randint(2, (count, 1)), boxes], 1)


@settings(max_examples=10)
@given(size=st.tuples(st.integers(1, 4), st.integers(1, 4)))
def test_roi_pool_takes_each_bins_maximum(size):
    rois = torch.cat([rois_across_the_edges(4), torch.tensor([[0, 20, 4, 9, 30.0]])])

    def definition(maps):
        output = torch.zeros(len(rois), 2, *size)
        for (number, (image, *box)), i, j in product(
            enumerate(rois[:-1].tolist()), *map(range, size)
        ):
            spans = []
            for low, high, cell, cells in (
                (box[1], box[3], i, size[0]),
                (box[0], box[2], j, size[1]),
            ):
                edges = [(low + n * (high + 1 - low) / cells) / 4 for n in (cell, cell + 1)]
                spans.append(slice(max(floor(edges[0]), 0), max(ceil(edges[1]), 0)))
            if (region := maps[int(image), :, spans[0], spans[1]]).numel():
                output[number, :, i, j] = region.amax((1, 2))
        return output

    pool = ops.RoIPool(size, 0.25)
    inputs = [torch.randn(2, 2, 9, 11)]
    assert_same_with_gradients(lambda maps: pool(maps, rois.to(DEVICE)), definition, inputs)


@pytest.mark.parametrize("ratio", [0, 2])
def test_deformable_roi_pooling_moves_each_bin(ratio):
    rois, size = rois_across_the_edges(4), (2, 3)

    def definition(maps, offsets):
        output = torch.zeros(4, 2, *size)
        for number, i, j in product(range(4), *map(range, size)):
            start, sides = rois[number, 1:3] / 4 - 0.5, (rois[number, 3:] - rois[number, 1:3]) / 4
            step = sides / torch.tensor(size[::-1])
            corner = start + step * torch.tensor([j, i]) + 0.2 * sides * offsets[number, :, i, j]
            grid = torch.tensor([ratio or ceil(side) for side in step])
            for point in product(*map(range, grid)):
                x, y = corner + (torch.tensor(point) + 0.5) * step / grid
                if -1 <= x <= 11 and -1 <= y <= 9:
                    value = bilinear(maps[int(rois[number, 0])], y.clamp(0, 8), x.clamp(0, 10))
                    output[number, :, i, j] += value / grid.prod()
        return output

    pool, maps = ops.DeformRoIPool(size, 0.25, ratio, gamma=0.2), torch.randn(2, 2, 9, 11)
    op = lambda maps, offsets=None: pool(maps, rois.to(DEVICE), offsets)  # noqa: E731
    assert_same_with_gradients(op, definition, [maps, torch.randn(4, 2, *size)])
    aligned = ops.RoIAlign(size, 0.25, ratio)
    assert_same_with_gradients(op, lambda maps: aligned(maps, rois), [maps])


@pytest.mark.parametrize("pool", [ops.RoIPool(2), ops.DeformRoIPool(2)])
def test_pooling_no_rois(pool):
    maps = torch.randn(1, 3, 4, 4, requires_grad=True)
    (output := pool(maps, torch.zeros(0, 5))).sum().backward()
    assert output.shape == (0, 3, 2, 2) and not maps.grad.any()


@given(count=st.integers(0, 40), threshold=st.floats(0.1, 0.9))
def test_nms_match_groups_each_box_under_the_first_kept_one_that_it_overlaps(count, threshold):
    boxes, scores = random_boxes(count, 20), torch.rand(count)
    overlap, expected = bbox_overlaps(boxes.numpy(), boxes.numpy()), []
    for index in scores.argsort(descending=True).tolist():
        if group := next((g for g in expected if overlap[index, g[0]] >= threshold), None):
            group.append(index)
        else:
            expected.append([index])
    groups = ops.nms_match(torch.cat([boxes, scores[:, None]], 1), threshold)
    assert [group.tolist() for group in groups] == expected


@pytest.mark.parametrize("weight", [None, torch.tensor([0.5, 2, 3])])
def test_softmax_focal_loss(weight):
    labels = torch.tensor([0, 2, -1, 1, 2])

    def definition(logits):
        entropy = F.cross_entropy(logits, labels, reduction="none", ignore_index=-1)
        loss = 0.3 * (1 - (-entropy).exp()) ** 2 * entropy
        return (loss if weight is None else loss * weight[labels]).mean()

    arguments = (labels.to(DEVICE), 2.0, 0.3, weight if weight is None else weight.to(DEVICE))
    op = lambda logits: ops.softmax_focal_loss(logits, *arguments)  # noqa: E731
    assert_same_with_gradients(op, definition, [2 * torch.randn(5, 3)])


def test_mmsyncbn_in_a_group_of_one_is_batch_norm():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        ours, theirs = ops.SyncBatchNorm(3), torch.nn.BatchNorm2d(3)
        theirs.load_state_dict(ours.state_dict())
        maps, results = 2 * torch.randn(4, 3, 5, 2) + 1, []
        for norm in (ours, theirs):
            output = norm(leaf := maps.clone().requires_grad_())
            weighted_sum([output]).backward()
            results.append([output, leaf.grad, norm.weight.grad, norm.bias.grad, *norm.buffers()])
        assert_all_close(*results)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("modulated", [False, True])
def test_a_tap_at_minus_one_gives_its_offset_no_gradient(modulated):
    """Zero offsets put the first row and column of a padded kernel there."""
    maps, weight = torch.rand(1, 1, 3, 4) + 1, torch.ones(1, 1, 3, 3)
    offsets = torch.zeros(1, 18, 3, 4, requires_grad=True)
    if modulated:
        ops.modulated_deform_conv2d(
            maps, offsets, torch.ones(1, 9, 3, 4), weight, None, 1, 1
        ).sum().backward()
    else:
        ops.deform_conv2d(maps, offsets, weight, 1, 1).sum().backward()
    slopes, padded = offsets.grad.view(3, 3, 2, 3, 4), F.pad(maps[0, 0], (0, 2, 0, 2))
    for i, j, y, x in product(range(3), range(3), range(3), range(4)):
        row, column, expected = y + i - 1, x + j - 1, torch.zeros(2)
        if row >= 0 and column >= 0:
            expected = padded[[row + 1, row], [column, column + 1]] - padded[row, column]
        assert torch.allclose(slopes[i, j, :, y, x], expected, atol=1e-6)
