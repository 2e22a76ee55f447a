"""mmdet's Grounding DINO at any width, with its classes as a list of words and a faster fusion."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor, nn

from swin_det.errors import InputError
from swin_det.models.bypass import is_stock
from swin_det.ops.uploads import upload, without_waiting
from swin_det.plugin.detectors import AcceleratedTransformer
from swin_det.plugin.fast_layers import faster_linear_layers
from swin_det.plugin.text_encoder import Caption, TextEncoder

from mmdet import models
from mmdet.models.layers.transformer.utils import (
    coordinate_to_encoding,
    get_text_sine_pos_embed,
    inverse_sigmoid,
)
from mmdet.models.utils.vlfuse_helper import BiMultiHeadAttention
from mmdet.registry import MODELS


class GroundingText(TextEncoder):
    @property
    def language_backbone(self) -> Any:
        """Where mmdet's detector looks for the width."""
        return SimpleNamespace(body=SimpleNamespace(language_dim=self.width))


class FoldedFusion(BiMultiHeadAttention):
    """mmdet projects each of thousands of image tokens three times, to meet a few text tokens.
    This multiplies in the other order, so only the text is projected."""

    def forward(
        self,
        vision: Tensor,  # [B, N, C]; the names are mmdet's
        lang: Tensor,  # [B, T, C], with no padding
        attention_mask_v: Tensor | None = None,  # [B, N], true for padding
        attention_mask_l: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        folded = (self.v_proj, self.out_v_proj, self.values_v_proj)
        if (self.training and self.dropout) or not all(
            is_stock(each, nn.Linear) for each in folded
        ):
            return super().forward(vision, lang, attention_mask_v, attention_mask_l)
        by_head = (self.num_heads, self.head_dim)
        keys = self.l_proj(lang).unflatten(2, by_head) * self.scale  # [B, T, heads, D]
        values = self.values_l_proj(lang).unflatten(2, by_head)
        offsets = torch.einsum("bthd,hd->bht", keys, self.v_proj.bias.view(by_head))
        keys = torch.einsum("bthd,hdc->bhtc", keys, self.v_proj.weight.unflatten(0, by_head))
        values = torch.einsum(
            "bthd,chd->bhtc", values, self.out_v_proj.weight.unflatten(1, by_head)
        )
        logits = torch.baddbmm(offsets.flatten(1)[..., None], keys.flatten(1, 2), vision.mT)

        to_text = (
            logits.unflatten(1, (self.num_heads, -1)).softmax(2).flatten(1, 2)
        )  # [B, heads·T, N]
        for_image = torch.baddbmm(self.out_v_proj.bias, to_text.mT, values.flatten(1, 2))

        if attention_mask_v is not None:
            logits = logits.masked_fill(attention_mask_v[:, None], -torch.inf)
        pooled = (logits.softmax(2) @ vision).unflatten(1, (self.num_heads, -1))  # [B, heads, T, C]
        pooled = torch.einsum(
            "bhtc,hdc->bthd", pooled, self.values_v_proj.weight.unflatten(0, by_head)
        )
        return for_image, self.out_l_proj(pooled.flatten(2) + self.values_v_proj.bias)


@MODELS.register_module()
class PromptedGroundingDINO(AcceleratedTransformer, models.GroundingDINO):
    """`prompt` has the name and the words of each class. A sample's `phrases` take its place.
    `language_model` has the arguments of `TextEncoder`."""

    def __init__(
        self,
        language_model: dict[str, Any],
        bbox_head: dict[str, Any],
        prompt: Sequence[Sequence[str]] = (),
        **options: Any,
    ) -> None:
        max_tokens = bbox_head["contrastive_cfg"]["max_text_len"]
        text = dict(language_model, type=GroundingText, max_tokens=max_tokens)
        # Only denoising counts classes. With a row for each token, no weight depends on the prompt.
        super().__init__(text, bbox_head=ConfigDict(bbox_head, num_classes=max_tokens), **options)
        self.phrases = tuple(words for _, words in prompt)
        for layer in self.encoder.fusion_layers:
            layer.attn.__class__ = FoldedFusion

    def loss(self, batch_inputs: Tensor, batch_data_samples: list[Any]) -> dict[str, Tensor]:
        caption, *others = self.language_model(self.phrases)
        if others:
            raise InputError(
                f"Training takes {self.bbox_head.max_text_len} tokens of words, which end at "
                f"{self.phrases[len(caption.tokens)]!r}. Give shorter words with --prompt, or "
                "train fewer classes."
            )
        targets = torch.zeros(len(caption.tokens), self.bbox_head.max_text_len)
        for row, tokens in zip(targets, caption.tokens, strict=True):
            row[tokens] = 1
        targets = upload(targets, batch_inputs.device)
        for sample in batch_data_samples:
            truth = sample.gt_instances
            truth.positive_maps = targets[truth.labels]
            truth.text_token_mask = targets.new_ones(
                len(truth), len(caption.features), dtype=torch.bool
            )
        states = self._states(self.extract_feat(batch_inputs), caption, batch_data_samples)
        return self.bbox_head.loss(**states, batch_data_samples=batch_data_samples)

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: list[Any], rescale: bool = True
    ) -> list[Any]:
        """A prompt that is too long for one pass takes several, over the same image features."""
        captions = self.language_model(batch_data_samples[0].get("phrases", self.phrases))
        features, by_caption, first_label = self.extract_feat(batch_inputs), [], 0
        metas = [sample.metainfo for sample in batch_data_samples]
        for caption in captions:
            outputs = self._last_layer(features, caption, batch_data_samples)
            tokens = [dict(enumerate(caption.tokens, 1))] * len(metas)
            by_caption.append(self.bbox_head.predict_by_feat(*outputs, metas, tokens, rescale))
            for found in by_caption[-1]:
                found.labels = found.labels + first_label
            first_label += len(caption.tokens)
        for sample, parts in zip(batch_data_samples, zip(*by_caption, strict=True), strict=True):
            found = InstanceData.cat(list(parts))
            sample.pred_instances = found[found.scores.topk(len(parts[0])).indices]
        return batch_data_samples

    def _forward(
        self, batch_inputs: Tensor, batch_data_samples: list[Any]
    ) -> tuple[Tensor, Tensor]:
        """Return the raw outputs for one word, whichever it is. `info` counts this."""
        caption = self.language_model.encoded([0] * 4, [True, False, True, True], [[1]])
        return self._last_layer(self.extract_feat(batch_inputs), caption, batch_data_samples)

    def _last_layer(
        self, features: Sequence[Tensor], caption: Caption, samples: list[Any]
    ) -> tuple[Tensor, Tensor]:
        """Return the logits [1, B, queries, tokens] and the boxes [1, B, queries, 4]."""
        states = self._states(features, caption, samples)
        classify = self.bbox_head.cls_branches[-2]  # the last branch is the encoder's
        text = states["memory_text"], states["text_token_mask"]
        queries, regress = states["hidden_states"][-1], self.bbox_head.reg_branches[-2]
        boxes = (regress(queries) + inverse_sigmoid(states["references"][-2])).sigmoid()
        return classify(queries, *text)[None], boxes[None]

    def _states(self, features: Sequence[Tensor], caption: Caption, samples: list[Any]) -> Any:
        batch = len(samples)
        text = dict(
            embedded=self.text_feat_map(caption.features).expand(batch, -1, -1),
            masks=caption.may_attend.expand(batch, -1, -1),
            positions=get_text_sine_pos_embed(
                caption.positions[None, :, None], self.embed_dims, exchange_xy=False
            ),
        )
        with faster_linear_layers(features[0]):
            return self.forward_transformer(features, text, samples)

    def pre_transformer(self, mlvl_feats: Sequence[Tensor], *others: Any, **options: Any) -> Any:
        with without_waiting(mlvl_feats[0].device):
            return super().pre_transformer(mlvl_feats, *others, **options)

    def pre_decoder(self, **given: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """mmdet makes a box of each of thousands of tokens, and then chooses the best tokens.
        Prediction chooses first."""
        if self.training:
            return super().pre_decoder(**given)
        memory, text, is_text = given["memory"], given["memory_text"], given["text_token_mask"]
        tokens, anchors = self.gen_encoder_output_proposals(
            memory, given["memory_mask"], given["spatial_shapes"]
        )
        logits = self.bbox_head.cls_branches[-1](tokens, text, is_text)[..., : text.shape[1]]
        best = logits.amax(2, keepdim=True).topk(self.num_queries, dim=1).indices
        offsets = self.bbox_head.reg_branches[-1](tokens.take_along_dim(best, 1))
        for_decoder = dict(
            query=self.query_embedding.weight.repeat(len(memory), 1, 1),
            reference_points=(anchors.take_along_dim(best, 1) + offsets).sigmoid(),
            memory=memory,
            memory_text=text,
            text_attention_mask=~is_text,
            dn_mask=None,
        )
        return for_decoder, dict(memory_text=text, text_token_mask=is_text)

    # mmdet's own forms of the next two fix the sine embeddings at 256 channels.
    def forward_encoder(
        self,
        feat: Tensor,
        feat_mask: Tensor | None,
        feat_pos: Tensor,
        text_dict: Any,
        **levels: Tensor,
    ) -> dict[str, Any]:
        text = text_dict["embedded"]
        memory, text = self.encoder(
            feat,
            feat_pos,
            feat_mask,
            **levels,
            memory_text=text,
            pos_text=text_dict["positions"].to(text.dtype),
            text_self_attention_masks=text_dict["masks"],
        )
        return dict(
            memory=memory,
            memory_mask=feat_mask,
            spatial_shapes=levels["spatial_shapes"],
            memory_text=text,
            text_token_mask=text.new_ones(text.shape[:2], dtype=torch.bool),
        )

    def forward_decoder(
        self,
        query: Tensor,
        memory: Tensor,
        memory_mask: Tensor | None,
        reference_points: Tensor,  # [B, queries, 4]
        dn_mask: Tensor | None,
        **others: Any,
    ) -> dict[str, Any]:
        decoder, states, boxes = self.decoder, [], [reference_points]
        ratios = others["valid_ratios"].repeat(1, 1, 2)[:, None]  # [B, 1, levels, 4]
        for layer, regress in zip(decoder.layers, self.bbox_head.reg_branches, strict=False):
            by_level = reference_points[:, :, None] * ratios
            places = coordinate_to_encoding(by_level[:, :, 0], self.embed_dims // 2)
            query = layer(
                query,
                query_pos=decoder.ref_point_head(places),
                value=memory,
                key_padding_mask=memory_mask,
                self_attn_mask=dn_mask,
                reference_points=by_level,
                **others,
            )
            boxes.append((regress(query) + inverse_sigmoid(reference_points)).sigmoid())
            reference_points = boxes[-1].detach()
            states.append(decoder.norm(query))
        return dict(hidden_states=torch.stack(states), references=boxes)
