"""Small R-CNNs and awkward batches, and mmdet's losses for them with the same boxes drawn."""

from contextlib import contextmanager
from copy import deepcopy
from unittest.mock import patch

import numpy as np
import torch
from hypothesis import strategies as st
from mmengine.structures import InstanceData
from scipy.optimize import linear_sum_assignment

from swin_det.batched import rpn, sampling, stages
from swin_det.batched.detector import batched_losses
from swin_det.batched.packing import Packer
from swin_det.config.classes import set_class_count
from swin_det.config.masks import drop_masks
from swin_det.config_dicts import nested_dicts
from swin_det.plugin.detectors import plain_name
from tests.detectors import build_detector, tiny_config
from tests.helpers import DEVICE, randomized

from mmdet.models.task_modules import RandomSampler
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import HorizontalBoxes
from mmdet.structures.mask import BitmapMasks

CLASSES = 3
CONFIGS = dict(
    faster="faster_rcnn_swin_t",
    mask="mask_rcnn_swin_t",
    cascade="cascade_mask_rcnn_swin_t",
    finetune="mask_rcnn_swin_t_finetune",
    lite="mask_rcnn_swin_t_lite",
)
# For each image: its height, its width, and its objects. 140 is more than the least room.
IMAGES = st.lists(
    st.tuples(st.integers(40, 130), st.integers(40, 130), st.sampled_from([0, 1, 3, 9, 140])),
    min_size=1,
    max_size=3,
)


def small_config(name, boxes_only=False, changes=None):
    cfg = tiny_config(CONFIGS[name], width=8)
    set_class_count(cfg.model, CLASSES)
    cfg.model.rpn_head.anchor_generator.scales = [2, 3]  # some fit the image, and no two coincide
    for node in nested_dicts(cfg.model):
        node.update(dict.fromkeys(node.keys() & {"nms_pre", "max_per_img"}, 30))
        node.update(dict.fromkeys(node.keys() & {"num"}, 24))
    if boxes_only:
        drop_masks(cfg)
    cfg.merge_from_dict(changes or {})
    return cfg


def small_model(name, **options):
    return randomized(build_detector(small_config(name, **options).model)).to(DEVICE)


def twins(name, **options):
    """Our model, and one of mmdet's own classes with the same weights."""
    cfg = small_config(name, **options)
    ours = randomized(build_detector(cfg.model))
    with torch.no_grad():
        for key, weight in ours.named_parameters():  # boxes then stay near enough to be positive
            weight *= 0.1 if "_reg." in key or ".edges." in key else 1
    theirs = build_detector({**cfg.model, "type": plain_name(cfg.model.type)})
    theirs.load_state_dict(ours.state_dict())
    # At a ReLU's kink, a difference in the last bit would switch a whole gradient on or off.
    for module in (*ours.modules(), *theirs.modules()):
        if type(module) is torch.nn.ReLU:
            module.__class__ = torch.nn.SiLU
    return ours.to(DEVICE), theirs.to(DEVICE)


def random_batch(images, lacks_masks=False):
    """Noise, with ellipses of all sizes as objects."""
    inputs, samples = [], []
    for height, width, count in images:
        corners = torch.rand(count, 2) * 0.7
        far = corners + 0.1 + torch.rand(count, 2) * (0.9 - corners)
        boxes = torch.cat([corners, far], 1) * torch.tensor([width, height] * 2)
        y, x = np.mgrid[:height, :width]
        masks = np.zeros((count, height, width), np.uint8)
        for mask, (x1, y1, x2, y2) in zip(masks, boxes.tolist(), strict=True):
            mask[:] = np.hypot((2 * x - x1 - x2) / (x2 - x1), (2 * y - y1 - y2) / (y2 - y1)) < 1.1
        sample = DetDataSample(metainfo=dict(img_shape=(height, width), img_path="noise"))
        sample.gt_instances = InstanceData(
            bboxes=HorizontalBoxes(boxes),
            labels=torch.randint(CLASSES, (count,)),
            masks=BitmapMasks(masks, height, width),
        )
        if lacks_masks:
            sample.gt_instances.has_mask = torch.rand(count) < 0.5
        inputs.append(torch.randint(256, (3, height, width), dtype=torch.uint8))
        samples.append(sample)
    return dict(inputs=inputs, data_samples=samples)


def _results(model, losses):
    total, values = model.parse_losses(losses)
    weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
    gradients = torch.autograd.grad(total, list(weights.values()), materialize_grads=True)
    return dict(values), dict(zip(weights, gradients, strict=True))


def both_results(ours, theirs, batch):
    """Each one's logged values and gradients. mmdet is made to draw the boxes that we drew."""
    drawn, state = [], torch.get_rng_state()

    def recording(*arguments):
        sample = sampling.sample_boxes(*arguments)
        drawn.extend(zip(sample.boxes, sample.is_positive, sample.is_real, strict=True))
        return sample

    with (
        patch.object(rpn, "sample_boxes", recording),
        patch.object(stages, "sample_boxes", recording),
    ):
        seed = int(torch.randint(2**31, ()))
        torch.manual_seed(seed)  # for stochastic depth
        found = _results(ours, batched_losses(ours, Packer.of(ours).pack(batch).to(DEVICE)))
    with _drawing(drawn):
        torch.manual_seed(seed)
        losses = theirs(**theirs.data_preprocessor(deepcopy(batch), True), mode="loss")
    assert not drawn
    torch.set_rng_state(state)
    return found, _results(theirs, losses)


@contextmanager
def _drawing(drawn):
    """Each box that we drew must be one that mmdet could draw, and we must draw as many as it."""

    def choose(is_allowed, limit, candidates, boxes):
        allowed = is_allowed.nonzero()[:, 0]
        assert len(boxes) == min(limit, len(allowed))
        distances = (boxes[:, None] - candidates[allowed]).abs().amax(2).cpu()
        rows, columns = linear_sum_assignment(distances)
        assert (distances[rows, columns] < 0.01).all()
        return allowed[columns]

    def positives(sampler, assigned, limit, bboxes, **_):
        boxes, is_positive, _ = drawn[0]
        return choose(assigned.gt_inds > 0, limit, bboxes, boxes[is_positive])

    def negatives(sampler, assigned, limit, bboxes, **_):
        boxes, is_positive, is_real = drawn.pop(0)
        return choose(assigned.gt_inds == 0, limit, bboxes, boxes[is_real & ~is_positive])

    with patch.multiple(RandomSampler, _sample_pos=positives, _sample_neg=negatives):
        yield
