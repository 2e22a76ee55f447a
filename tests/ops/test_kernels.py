"""Each kernel against its twin, and each twin against something independent.

Without a GPU, Triton's interpreter runs the kernels.
"""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from swin_det.ops import add_norm, boxes, kernels, pooling
from tests.helpers import DEVICE, assert_all_close, assert_close, one_and_sweep, weighted_sum

pytest.importorskip("triton")
torchvision = pytest.importorskip("torchvision")
pytestmark = pytest.mark.slow


def by_kernel_and_twin(function, *arguments):
    twin = function.__wrapped__
    return kernels.launcher_of(twin)(*arguments), twin(*arguments)


def random_boxes(*shape, side=60.0, grid=None):
    """On a grid, many are alike and many IoUs tie."""
    corners = torch.rand(*shape, 2, 2, device=DEVICE) * side
    corners = corners if grid is None else (corners / grid).round() * grid
    return corners.sort(-2).values.flatten(-2)


@pytest.mark.parametrize("use_kernels", [False, True])
@settings(max_examples=15)
@given(
    rows=st.integers(1, 40),
    width=st.sampled_from([3, 32, 96, 1100]),
    kind=st.sampled_from(["norm alone", "norm of the sum", "norm of the branch"]),
    is_scaled=st.booleans(),
    used=st.sampled_from([[0], [1], [0, 1]]),
)
def test_add_norm_and_its_gradients_equal_autograds(
    use_kernels, rows, width, kind, is_scaled, used, monkeypatch
):
    monkeypatch.setattr(kernels, "run_on", lambda device: use_kernels)
    monkeypatch.setattr("swin_det.ops.kernels.add_norm._BACKWARD_PROGRAMS", 2)
    shapes = [(3 * rows, width), (3 * rows, width), (width,), (width,)]
    leaves = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]
    tokens, branch, gain, offset = leaves
    scale = torch.tensor([1.5, 0, 0.7], device=DEVICE) if is_scaled else None
    factors = scale.repeat_interleave(rows)[:, None] if is_scaled else 1
    norm = add_norm.Norm(gain, offset, 1e-3, kind == "norm of the branch")
    if norm.is_on_branch:
        expected = [tokens + factors * F.layer_norm(branch, [width], gain, offset, 1e-3)] * 2
    else:
        branch = None if kind == "norm alone" else branch
        total = tokens if branch is None else tokens + factors * branch
        expected = [total, F.layer_norm(total, [width], gain, offset, 1e-3)]
    found = add_norm.differentiable_add_norm(tokens, branch, scale, norm, torch.float32)
    assert_all_close(found, expected, 1e-5)
    gradients = [
        torch.autograd.grad(weighted_sum([each[n] for n in used]), leaves, materialize_grads=True)
        for each in (found, expected)
    ]
    assert_all_close(*gradients)


@pytest.mark.usefixtures("interpreter_knows_bf16")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_on_branch", [False, True])
def test_add_norm_keeps_the_stream_in_fp32(dtype, is_on_branch):
    tokens, branch, grad = torch.randn(3, 10, 24, device=DEVICE).to(dtype)
    norm = add_norm.Norm(*torch.randn(2, 24, device=DEVICE), 1e-5, is_on_branch)
    scale, rounding = torch.tensor([0.0, 1.25], device=DEVICE), torch.finfo(dtype).eps
    found, expected = by_kernel_and_twin(add_norm.add_norm, tokens, branch, scale, norm, dtype)
    assert [each.dtype for each in (*found, *expected)] == [torch.float32, dtype] * 2
    assert_close(found[0], expected[0], 1e-6)
    assert_close(found[1], expected[1], rounding)
    arguments = (branch, found[0], grad, scale, norm, dtype)
    found, expected = by_kernel_and_twin(add_norm.add_norm_gradients, *arguments)
    assert [each.dtype for each in found] == [each.dtype for each in expected]
    assert_all_close(found, expected, rounding)


@settings(max_examples=15)
@given(
    length=st.sampled_from([1, 37, 600]),
    counts=st.lists(st.integers(0, 12), min_size=1, max_size=3),
    grid=st.sampled_from([None, 15.0]),
    min_claim=st.sampled_from([None, 0.0, 0.3]),
    shares_boxes=st.booleans(),
)
def test_match(length, counts, grid, min_claim, shares_boxes, monkeypatch):
    monkeypatch.setattr(boxes, "_MAX_PAIRS", 5 * length)
    candidates = random_boxes(len(counts), length, grid=grid)
    candidates = candidates[:1].expand_as(candidates) if shares_boxes else candidates
    objects = random_boxes(len(counts), 13, grid=grid)
    is_box = torch.rand(len(counts), length, device=DEVICE) < 0.8
    arguments = (candidates, is_box, objects, torch.tensor(counts, device=DEVICE), min_claim)
    found, expected = by_kernel_and_twin(boxes.match, *arguments)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    for image, count in enumerate(counts):
        iou = torchvision.ops.box_iou(candidates[image], objects[image, :count]).nan_to_num()
        best = F.pad(iou, (0, 1)).amax(1) * is_box[image]
        torch.testing.assert_close(expected[0][image], best)


@settings(max_examples=8)
@given(st.sampled_from([1, 50, 128, 300]), st.sampled_from([0.1, 0.5, 0.7]), st.booleans())
@example(300, 0.5, False)
def test_nms(length, threshold, is_a_chain):
    lists = random_boxes(2, length)
    if is_a_chain:  # each box's fate hangs on that of the one before it
        steps = torch.arange(length, device=DEVICE)[:, None] * torch.tensor(
            [1.0, 0, 1, 0], device=DEVICE
        )
        lists[0] = steps + torch.tensor([0, 0, 6.5, 5], device=DEVICE)
    is_box = torch.rand(2, length, device=DEVICE) < 0.9
    for is_kept in by_kernel_and_twin(boxes.nms, lists, is_box, threshold):
        for corners, flags, kept in zip(lists, is_box, is_kept, strict=True):
            places = flags.nonzero()[:, 0]
            expected = places[torchvision.ops.nms(corners[places], -places.float(), threshold)]
            assert kept.nonzero()[:, 0].tolist() == expected.tolist()


AWKWARD = [
    [0.0, 0, 0, 0],  # padding
    [3, 2, 3, 9],  # no width
    [-6, -4, 9, 5],  # over the near edges
    [20, 3, 200, 11],  # over the far edges
    [300, 300, 320, 320],  # outside
    [0, 1, 110, 3],  # over 32 samples to a bin
    [4, 2, 10, 5],  # a whole number of samples
]


@pytest.mark.parametrize(("size", "ratio"), one_and_sweep((3, 0), (2, 1), (7, 2), (2, 3)))
def test_pool_and_its_gradient(size, ratio):
    levels = [torch.randn(1, 5, *sides, device=DEVICE) for sides in ((6, 110), (4, 3), (1, 1))]
    pixels = torch.cat([maps[0].flatten(1).T for maps in levels])
    corners = torch.cat([torch.tensor(AWKWARD, device=DEVICE), random_boxes(4, side=5.0)])
    level = torch.tensor([0] * len(AWKWARD) + [0, 1, 1, 2], device=DEVICE)
    maps = torch.tensor([[0, 6, 110], [660, 4, 3], [672, 1, 1]], device=DEVICE)[level]

    leaves = [each.requires_grad_() for each in levels]
    regions = [
        torchvision.ops.roi_align(leaves[n], [box[None]], size, 1.0, ratio, aligned=True)
        for n, box in zip(level, corners, strict=True)
    ]
    expected = torch.cat(regions).permute(0, 2, 3, 1)
    for found in by_kernel_and_twin(pooling.pool, pixels, corners, maps, size, ratio):
        assert_close(found, expected, 1e-5)
    grad = torch.randn_like(expected)
    expected = torch.cat([g[0].flatten(1).T for g in torch.autograd.grad(expected, leaves, grad)])
    for found in by_kernel_and_twin(pooling.pool_gradient, grad, corners, maps, 673, ratio):
        assert_close(found, expected, 1e-5)


@pytest.mark.parametrize("size", one_and_sweep(5, 28))
def test_pool_masks(size):
    whole = torch.zeros(3, 50, 70, dtype=torch.uint8, device=DEVICE)
    extents = [(0, 0, 70, 50), (22, 9, 31, 17), (0, 0, 0, 0)]  # left, top, width, height
    parts, crops = [whole.new_ones(1)], []
    for mask, (left, top, width, height) in zip(whole, extents, strict=True):
        part = mask[top : top + height, left : left + width]
        crops.append([sum(map(len, parts)), left, top, width, height])
        parts.append(part.copy_(torch.rand(part.shape) < 0.6).flatten())
    corners = torch.tensor([[0.0, 0, 70, 50], [0, 0, 0, 0], [22, 9, 53, 26]], device=DEVICE)
    corners = torch.cat([corners, random_boxes(5, side=50.0)])
    objects = torch.tensor([0, 0, 1, 0, 1, 1, 1, 2], device=DEVICE)
    rois = torch.cat([objects[:, None], corners], 1)
    expected = torchvision.ops.roi_align(whole[:, None].float(), rois, size, aligned=True)[:, 0]
    sides = corners.new_tensor([70, 50]).expand(8, 2)
    arguments = (
        torch.cat(parts),
        torch.tensor(crops, device=DEVICE)[objects],
        corners,
        sides,
        size,
    )
    for found in by_kernel_and_twin(pooling.pool_masks, *arguments):
        assert_close(found, expected, 1e-5)


@pytest.mark.parametrize("cases", one_and_sweep("few", "all"))
def test_kernels_compile_for_sm_80_and_sm_90(cases):
    compiling = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.ops.compile_kernels", cases]
    subprocess.run(command, env=compiling, check=True)
