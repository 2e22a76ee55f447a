"""What the tests of mmcv's ops share."""

from itertools import product
from math import floor

import torch

from tests.helpers import DEVICE, assert_all_close, assert_close, weighted_sum


def random_boxes(count, extent):
    corner = torch.rand(count, 2) * extent / 2
    return torch.cat([corner, corner + 1 + torch.rand(count, 2) * (extent / 2 - 1)], dim=1)


def assert_same_with_gradients(op, definition, inputs):
    inputs = [tensor.requires_grad_() for tensor in inputs]
    outputs = op(*(tensor.to(DEVICE) for tensor in inputs)), definition(*inputs)
    assert_close(*outputs)
    assert_all_close(*(torch.autograd.grad(weighted_sum([out]), inputs) for out in outputs))


def bilinear(image, y, x):
    """[C, H, W] at one place, with zeros outside."""
    corners = product((floor(y.item()) + n for n in (0, 1)), [floor(x.item()) + n for n in (0, 1)])
    return sum(
        (
            image[:, row, column] * (1 - abs(y - row)) * (1 - abs(x - column))
            for row, column in corners
            if 0 <= row < image.shape[1] and 0 <= column < image.shape[2]
        ),
        start=torch.zeros(len(image)),
    )
