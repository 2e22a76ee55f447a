"""Rename and reorder other code bases' Swin weights into ours. Pure functions."""

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from swin_det.errors import InputError

Weights = dict[str, Tensor]

_DERIVED_BUFFERS = ("relative_position_index", "attn_mask")
_STEM = re.compile(
    r"(patch_embed\.proj(ection)?|embeddings\.patch_embeddings\.projection)\.weight$"
)

_FROM_MMDET = (
    (r"^patch_embed\.projection\.", "patch_embed.proj."),
    (r"\.attn\.w_msa\.", ".attn."),
    (r"\.ffn\.layers\.0\.0\.", ".mlp.fc1."),
    (r"\.ffn\.layers\.1\.", ".mlp.fc2."),
)
_FROM_HUB = (
    (r"^embeddings\.patch_embeddings\.projection\.", "patch_embed.proj."),
    (r"^embeddings\.norm\.", "patch_embed.norm."),
    (r"^encoder\.layers\.", "stages."),
    (r"\.layernorm_before\.", ".norm1."),
    (r"\.layernorm_after\.", ".norm2."),
    (r"\.attention\.self\.", ".attn."),
    (r"\.attention\.output\.dense\.", ".attn.proj."),
    (r"\.intermediate\.dense\.", ".mlp.fc1."),
    (r"\.output\.dense\.", ".mlp.fc2."),
)


def backbone_prefix(weights: Mapping[str, Tensor]) -> str:
    """Where the Swin lies in a file that may hold a whole classifier or detector."""
    prefixes = [name[: match.start()] for name in weights if (match := _STEM.search(name))]
    if not prefixes:
        raise InputError(
            "it holds no Swin in a layout that swin_det reads (its own, mmdet's, or that of "
            "the Hugging Face hub files)."
        )
    if len(prefixes) > 1:
        raise InputError(f"it holds several backbones; set init_cfg's prefix to one of {prefixes}.")
    return prefixes[0]


def under_prefix(weights: Mapping[str, Tensor], prefix: str) -> Weights:
    return {
        name.removeprefix(prefix): value
        for name, value in weights.items()
        if name.startswith(prefix)
    }


def to_own_layout(weights: Mapping[str, Tensor]) -> Weights:
    """Convert one backbone's weights, which carry no prefix. Unknown names pass through."""
    saved = {name: value for name, value in weights.items() if not name.endswith(_DERIVED_BUFFERS)}
    if any(re.search(pattern, name) for name in saved for pattern, _ in _FROM_MMDET):
        return _from_mmdet(saved)
    if any(".attention.self." in name for name in saved):
        return _from_hub(saved)
    return saved


def _renamed(weights: Weights, rules: Sequence[tuple[str, str]]) -> Weights:
    renamed = {}
    for name, value in weights.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        renamed[name] = value
    return renamed


def _from_mmdet(weights: Weights) -> Weights:
    converted = _renamed(weights, _FROM_MMDET)
    for name, value in converted.items():
        if ".downsample." in name:
            # The merged axis runs (channel, row, column) there and (column, row, channel) here.
            converted[name] = value.unflatten(-1, (-1, 2, 2)).transpose(-3, -1).flatten(-3)
    return converted


def _from_hub(weights: Weights) -> Weights:
    converted = _renamed(weights, _FROM_HUB)
    for name in [name for name in converted if ".attn.query." in name]:
        parts = [name.replace(".query.", f".{part}.") for part in ("query", "key", "value")]
        if all(part in converted for part in parts):
            fused = torch.cat([converted.pop(part) for part in parts])
            converted[name.replace(".query.", ".qkv.")] = fused
    # The classifier's last norm served a pooled vector; detectors start their own afresh.
    return {name: value for name, value in converted.items() if not name.startswith("layernorm.")}
