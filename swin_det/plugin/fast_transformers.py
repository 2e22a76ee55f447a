"""The slow layers of DINO and Mask2Former, computed faster. See `fast_heads.py`."""

from math import ceil
from typing import Any

import torch
from mmengine.structures import InstanceData
from torch import Tensor, nn

from swin_det.models.bypass import has_global_hooks, is_unwatched, is_wrapped
from swin_det.ops.attention_choice import without_cudnn_attention
from swin_det.ops.deformable import deformable_attention
from swin_det.ops.uploads import without_waiting
from swin_det.plugin.fast_layers import is_plain_fp32

from mmcv.cnn.bricks.transformer import FFN
from mmcv.ops import MultiScaleDeformableAttention
from mmdet.models import DetDataPreprocessor, MaskFormerFusionHead, MSDeformAttnPixelDecoder
from mmdet.structures.mask import mask2bbox

_HIDDEN_VALUES = 2**21  # of a chunk of tokens, which should stay in cache


class AcceleratedFFN(FFN):
    def forward(self, x: Tensor, identity: Tensor | None = None) -> Tensor:  # mmcv's names
        """[B, tokens, C] to the same, a chunk of tokens at a time unless they draw dropout."""
        tokens = max(_HIDDEN_VALUES // self.feedforward_channels, 1)
        is_large = x.ndim == 3 and x.shape[1] > tokens and identity is None
        if not (is_large and is_plain_fp32(x) and is_unwatched(self)) or self._draws_dropout():
            return super().forward(x, identity)
        chunks = x.tensor_split(ceil(x.shape[1] / tokens), dim=1)
        return torch.cat([FFN.forward(self, chunk) for chunk in chunks], dim=1)

    def _draws_dropout(self) -> bool:
        rates = (getattr(layer, name, 0) for layer in self.modules() for name in ("p", "drop_prob"))
        return self.training and any(rates)


class AcceleratedMultiheadAttention(nn.MultiheadAttention):
    def forward(self, *args: Any, **options: Any) -> Any:
        """mmcv's layer asks for the attention weights and drops them. Without them, attention is
        one fused kernel."""
        is_watched = is_wrapped(self) or has_global_hooks()
        if args or "need_weights" in options or is_watched or (self.training and self.dropout):
            return super().forward(*args, **options)
        with without_cudnn_attention():
            return super().forward(**options, need_weights=False)


class AcceleratedMultiScaleDeformableAttention(MultiScaleDeformableAttention):
    def forward(self, query: Tensor, *others: Any, **given: Any) -> Tensor:
        """In an encoder, mmcv places the samples by broadcasting over pairs of numbers, which a CPU
        cannot vectorise. This does it over all of a head's numbers, and in place."""
        points = given.get("reference_points")  # [B, Q, levels, 2]
        is_encoder = not others and points is not None and points.shape[-1] == 2
        is_plain = is_plain_fp32(query) and not torch.is_autocast_enabled("cpu")
        may_overwrite = not torch.is_grad_enabled() and is_unwatched(self)
        if not (is_encoder and is_plain and may_overwrite and self.batch_first):
            return super().forward(query, *others, **given)
        value, identity = (
            query if given.get(name) is None else given[name] for name in ("value", "identity")
        )
        if given.get("query_pos") is not None:
            query = query + given["query_pos"]
        value = self.value_proj(value)
        if given.get("key_padding_mask") is not None:
            value.masked_fill_(given["key_padding_mask"][..., None], 0)

        sizes, by_head = given["spatial_shapes"], (self.num_heads, -1)
        sides = sizes.flip(1).repeat(1, self.num_points).flatten().to(query.dtype)
        centres = given["reference_points"].repeat(1, 1, 1, self.num_points).flatten(2)
        places = self.sampling_offsets(query).unflatten(2, by_head)  # [B, Q, heads, samples·2]
        places.div_(sides).add_(centres[:, :, None])
        weights = self.attention_weights(query).unflatten(2, by_head).softmax(3)
        by_level = (self.num_levels, self.num_points)
        sampled = deformable_attention(
            value.unflatten(2, by_head),
            sizes,
            places.unflatten(3, (*by_level, 2)),
            weights.unflatten(3, by_level),
        )
        return self.dropout(self.output_proj(sampled)).add_(identity)


class AcceleratedDetDataPreprocessor(DetDataPreprocessor):
    def forward(self, data: Any, training: bool = False) -> Any:
        with without_waiting(self.device):
            return super().forward(data, training)


class AcceleratedMSDeformAttnPixelDecoder(MSDeformAttnPixelDecoder):
    def forward(self, feats: list[Tensor]) -> Any:  # mmdet's name
        with without_waiting(feats[0].device):
            return super().forward(feats)


class AcceleratedMaskFormerFusionHead(MaskFormerFusionHead):
    def instance_postprocess(self, mask_cls: Tensor, mask_pred: Tensor) -> Any:  # mmdet's names
        """From class logits [queries, classes + 1] and mask logits [queries, H, W] to objects.

        mmdet makes four copies of all the masks as floats. This reads each query's mask once.
        """
        if not is_plain_fp32(mask_pred) or mask_pred.requires_grad:
            return super().instance_postprocess(mask_cls, mask_pred)
        pairs = mask_cls.softmax(-1)[:, :-1].flatten()  # of a query and a class
        limit = min(self.test_cfg.get("max_per_image", 100), len(pairs))
        scores, best = pairs.topk(limit, sorted=False)
        is_thing = best % self.num_classes < self.num_things_classes
        scores, best = scores[is_thing], best[is_thing]
        queries, of_object = (best // self.num_classes).unique(return_inverse=True)
        masks = mask_pred.new_empty(len(queries), *mask_pred.shape[1:], dtype=torch.bool)
        certainty = scores.new_empty(len(queries))  # the mean probability within each mask
        for number, query in enumerate(queries.tolist()):
            inside = torch.gt(mask_pred[query], 0, out=masks[number])
            total = mask_pred[query].sigmoid().masked_fill_(~inside, 0).sum()
            certainty[number] = total / (inside.count_nonzero() + 1e-6)
        return InstanceData(
            bboxes=mask2bbox(masks)[of_object],
            labels=best % self.num_classes,
            scores=scores * certainty[of_object],
            masks=masks[of_object],
        )
