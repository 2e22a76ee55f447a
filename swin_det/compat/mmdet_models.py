"""Workarounds for those of mmdet 3.3's models that do not run as they are."""

from typing import Any

import torch
from torch import nn


def adapt_ssd(detector: nn.Module) -> None:
    """Let `SSDHead` predict: its base class reads a `loss_cls` that it never sets."""
    head = getattr(detector, "bbox_head", None)
    if type(head).__name__.endswith("SSDHead") and not hasattr(head, "loss_cls"):
        vars(head)["loss_cls"] = None


def adapt_bert(language_model: Any) -> None:
    """Let the text models, GLIP and Grounding DINO, run on transformers 5."""
    tokenizer = language_model.tokenizer
    if not hasattr(tokenizer, "batch_encode_plus"):  # a plain call replaced it
        tokenizer.batch_encode_plus = tokenizer.__call__
    bert = language_model.language_backbone.body.model
    bert.register_forward_pre_hook(_with_additive_mask, with_kwargs=True)


def _with_additive_mask(bert: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """A mask for each pair of tokens, [B, T, T], is now taken only as [B, 1, T, T]."""
    mask = kwargs.get("attention_mask")
    if mask is not None and mask.ndim == 3:
        dtype = next(bert.parameters()).dtype
        kwargs["attention_mask"] = (mask[:, None] == 0).to(dtype) * torch.finfo(dtype).min


def swaps_channels(preprocessor: Any) -> bool:
    """Return whether an `ImgDataPreprocessor` swaps red and blue."""
    return preprocessor._channel_conversion
