"""What a packed batch keeps of mmdet's, and the memory that a crowded image takes."""

import pickle
from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from mmengine.structures import InstanceData
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from swin_det.batched.packing import PACKED, Packer, PackingCollate
from swin_det.plugin.fast_heads import AcceleratedMaxIoUAssigner
from tests.batched.cases import IMAGES, random_batch, small_model

from mmdet.models.task_modules import MaxIoUAssigner

PACKER = Packer(divisor=32, pads_masks=True, with_masks=True)


@settings(max_examples=10)
@given(IMAGES)
def test_hooks_still_get_mmdets_batch(images):
    original = random_batch(images)
    batch = pickle.loads(pickle.dumps(PackingCollate(deepcopy, PACKER)(original)))
    torch.testing.assert_close(batch["inputs"], original["inputs"], rtol=0, atol=0)
    for found, expected in zip(batch["data_samples"], original["data_samples"], strict=True):
        masks = found.gt_instances.masks
        assert "masks" not in vars(masks)  # no whole mask was sent
        np.testing.assert_array_equal(masks.to_ndarray(), expected.gt_instances.masks.masks)
    torch.testing.assert_close(PACKER.pack(batch), batch[PACKED], rtol=0, atol=0)


@pytest.mark.parametrize(("count", "room"), [(0, 128), (128, 128), (129, 512), (2100, 8192)])
def test_no_image_has_too_many_objects(count, room):
    labels = PACKER.pack(random_batch([(20, 30, count), (20, 20, 1)])).labels
    assert labels.shape == (2, room) and (labels >= 0).sum(1).tolist() == [count, 1]


class Largest(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        sizes = [each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        self.values = max([self.values, *sizes])
        return result


def test_a_crowded_image_is_assigned_as_by_mmdet_in_bounded_memory():
    """The batched step uses the same function. mmdet's heads get it through this class."""
    head = small_model("mask").cpu().rpn_head
    assert type(head.assigner) is AcceleratedMaxIoUAssigner
    sizes = [(-(-200 // stride), -(-300 // stride)) for stride, _ in head.prior_generator.strides]
    anchors = InstanceData(priors=torch.cat(head.prior_generator.grid_priors(sizes, device="cpu")))
    corners = (torch.rand(400, 2) * 180).round()
    boxes = torch.cat([corners, corners + torch.randint(4, 60, (400, 2))], 1)
    truth = InstanceData(bboxes=boxes, labels=torch.randint(3, (400,)))
    with Largest() as largest:
        found = head.assigner.assign(anchors, truth)
    expected = MaxIoUAssigner.assign(head.assigner, anchors, truth)
    assert largest.values <= 2**21 < len(anchors) * len(truth) / 4
    for name in ("gt_inds", "max_overlaps", "labels"):
        assert getattr(found, name).equal(getattr(expected, name)), name
