"""A box head that looks for each edge of an object, and the cascade that shows it past them."""

from typing import Any

import torch
from torch import Tensor, nn

from mmdet.models import CascadeRoIHead, ConvFCBBoxHead
from mmdet.registry import MODELS

_CONTEXT = 1.4  # the side of the region that the head sees, as a multiple of its box's
_USUAL_STDS = (0.1, 0.1, 0.2, 0.2)


@MODELS.register_module()
class EdgeBBoxHead(ConvFCBBoxHead):
    """`ConvFCBBoxHead`, in which the cells of a region also vote on where each edge lies.

    A linear layer must learn what an edge looks like at each cell anew. Here one 1x1 convolution
    serves all cells: for each edge, it gives a cell a weight and an offset from its own place.
    The arguments and the outputs are those of mmdet's class.
    """

    places: Tensor
    prior: Tensor
    stds: Tensor

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        # mmdet's `forward` then starts after the convolutions, whose result is needed here too.
        self.convs: nn.ModuleList = self.shared_convs  # type: ignore[has-type]
        self.shared_convs = nn.ModuleList()
        self.edges = nn.Conv2d(self.conv_out_channels if self.convs else self.in_channels, 8, 1)
        nn.init.normal_(self.edges.weight, std=0.01)
        nn.init.constant_(self.edges.bias, 0)  # type: ignore[arg-type]

        # Lengths are in sides of the box, from its centre. Edges go left, top, right, bottom.
        stds = getattr(self.bbox_coder, "stds", _USUAL_STDS)
        self.offset_scale = stds[0]
        axes = [((torch.arange(n) + 0.5) / n - 0.5) * _CONTEXT for n in self.roi_feat_size]
        y, x = torch.meshgrid(*axes, indexing="ij")
        places = torch.stack([x, y, x, y]).flatten(1)  # [4, cells]
        distances = places - torch.tensor([[-0.5], [-0.5], [0.5], [0.5]])
        prior = -((distances / (2 * stds[0])) ** 2) / 2  # at first, cells near the edge count
        places = places - (prior.softmax(1) * places).sum(1, keepdim=True)  # and they move nothing
        constants = dict(places=places, prior=prior, stds=torch.tensor(stds).float())
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:  # mmdet's name for the argument
        """Turn regions [K, C, h, w] into class logits and box deltas."""
        for conv in self.convs:
            x = conv(x)
        logits, deltas = super().forward(x)
        votes = self.edges(x).float().reshape(-1, 8, self.roi_feat_area)
        weights, offsets = votes.split(4, dim=1)  # each [K, 4, cells]
        places = self.places + offsets * self.offset_scale
        moves = ((weights + self.prior).softmax(2) * places).sum(2)  # [K, 4]
        near, far = moves.split(2, dim=1)
        voted = torch.cat([(near + far) / 2, far - near], dim=1) / self.stds  # centre and growth
        if not self.reg_class_agnostic:
            voted = voted.repeat(1, self.num_classes)
        return logits, deltas + voted


@MODELS.register_module()
class ContextRoIHead(CascadeRoIHead):
    """`CascadeRoIHead`, which pools a margin around each box for an `EdgeBBoxHead`.

    An edge that lies outside the proposal could not be seen otherwise.
    """

    def regions(self, stage: int, boxes: Tensor) -> Tensor:
        """Return the regions [K, 4] that this stage's box head sees for boxes [K, 4]."""
        if not isinstance(self.bbox_head[stage], EdgeBBoxHead):
            return boxes
        near, far = boxes.split(2, 1)
        margins = (far - near) * ((_CONTEXT - 1) / 2)
        return torch.cat([near - margins, far + margins], 1)

    def _bbox_forward(self, stage: int, x: tuple[Tensor, ...], rois: Tensor) -> dict[str, Any]:
        rois = torch.cat([rois[:, :1], self.regions(stage, rois[:, 1:])], 1)
        return super()._bbox_forward(stage, x, rois)
