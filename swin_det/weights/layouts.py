"""Rename and reorder Swin weights between other code bases' layouts and ours. Pure functions."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from swin_det.errors import InputError

Weights = dict[str, Tensor]
Rules = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]

POSITIONS, BIAS_TABLE = "absolute_pos_embed", "relative_position_bias_table"
CLASSIFIER_LAYERS = ("norm.", "head.")
PUBLISHED_STAGES = 4

_OWN_NAME = re.compile(rf"(patch_embed|stages|norm\d*|head)\.|{POSITIONS}$")
_OFFSETS = "relative_coords_table"
_NOT_WEIGHTS = ("relative_position_index", "attn_mask", "mask_token", _OFFSETS)
_STEM = re.compile(
    r"(?<![^.])(patch_embed\.proj(ection|\.base_layer)?|(swin(v2)?\.)?embeddings\.patch_embeddings\.projection)\.weight$"
)
# Many networks have torchvision's stem, so it is known by its first block.
_TORCHVISION_BLOCK = re.compile(rf"(?<![^.])features\.1\.0\.attn\.({BIAS_TABLE}|logit_scale)$")

# The first of these that a name matches gives the layout.
_TELLTALES = {
    "swin_det": r"^stages\.\d+\.blocks\.\d+\.(attn\.qkv|mlp\.fc1)\.",  # whatever a variant adds
    "transformers": r"^(swin(v2)?\.)?(embeddings|encoder\.layers)\.",
    "torchvision": r"^features\.",
    "mmdet": r"\.projection\.|\.w_msa\.|\.ffn\.",
    "official": r"^layers\.0\.downsample\.",
    "timm": r"^layers[._]",
}
_MMDET_NAMES = (  # theirs, ours
    ("patch_embed.projection.", "patch_embed.proj."),
    (".attn.w_msa.", ".attn."),
    (".ffn.layers.0.0.", ".mlp.fc1."),
    (".ffn.layers.1.", ".mlp.fc2."),
)
_FROM_TRANSFORMERS = (
    (r"^swin(v2)?\.", ""),
    (r"^embeddings\.patch_embeddings\.projection\.", "patch_embed.proj."),
    (r"^embeddings\.norm\.", "patch_embed.norm."),
    (r"^embeddings\.position_embeddings$", POSITIONS),
    (r"^encoder\.layers\.", "stages."),
    (r"^layernorm\.", "norm."),
    (r"^classifier\.", "head."),
    (r"\.layernorm_before\.", ".norm1."),
    (r"\.layernorm_after\.", ".norm2."),
    (r"\.attention\.(self\.query|q_proj)\.", ".attn.q."),
    (r"\.attention\.(self\.key|k_proj)\.", ".attn.k."),
    (r"\.attention\.(self\.value|v_proj)\.", ".attn.v."),
    (r"\.attention\.(output\.dense|o_proj)\.", ".attn.proj."),
    (r"\.attention\.(self|relative_position_bias)\.", ".attn."),
    (r"\.continuous_position_bias_mlp\.", ".cpb_mlp."),
    (r"\.intermediate\.dense\.", ".mlp.fc1."),
    (r"\.output\.dense\.", ".mlp.fc2."),
)
_FROM_TORCHVISION = (
    (r"^features\.0\.0\.", "patch_embed.proj."),
    (r"^features\.0\.2\.", "patch_embed.norm."),
    (r"\.mlp\.0\.", ".mlp.fc1."),
    (r"\.mlp\.3\.", ".mlp.fc2."),
)
_MERGES = (r"^stages\.(\d+)\.downsample\.", "stages.{}.downsample.")
_FROM_OFFICIAL = (
    (r"^layers[._]", "stages."),
    (r"^head\.fc\.", "head."),
    (r"\.rpe_mlp\.", ".cpb_mlp."),  # Microsoft's SimMIM files
)


class SwinWeights(NamedTuple):
    layout: str
    prefix: str
    swin: Weights  # in our layout, with no prefix; a classifier's `norm` and `head` included
    others: Weights  # the rest, under the names they came with
    pretrained_windows: tuple[int, ...] = ()  # of a V2's stages, where the file records them


def swin_prefixes(weights: Mapping[str, Tensor]) -> list[str]:
    """Where Swins lie in a file that may hold a whole classifier or detector."""
    matches = (_STEM.search(name) or _TORCHVISION_BLOCK.search(name) for name in weights)
    return [match.string[: match.start()] for match in matches if match]


def find_swin(
    weights: Mapping[str, Tensor], source: object, prefix: str | None = None
) -> SwinWeights:
    """The one Swin in `weights`, or under `prefix`. `source` names them in messages."""
    prefixes = [found for found in swin_prefixes(weights) if found.startswith(prefix or "")]
    if len(prefixes) > 1:
        raise InputError(f"{source} holds several backbones; set init_cfg's prefix: {prefixes}.")
    found = split_at(weights, prefixes[0]) if prefixes else None
    if found is None or not any(name.startswith("stages.") for name in found.swin):
        where = f" under {prefix!r}" if prefix else ""
        raise InputError(
            f"{source} holds no Swin{where}; its first weight is {next(iter(weights), None)!r}. "
            "Give Swin weights from the official repositories, mmdet, mmpretrain, detectron2, "
            "timm, torchvision or transformers."
        )
    return found


def split_at(weights: Mapping[str, Tensor], prefix: str) -> SwinWeights:
    others = {name: value for name, value in weights.items() if not name.startswith(prefix)}
    layout, converted = _to_own_layout(under_prefix(weights, prefix))
    swin = {name: value for name, value in converted.items() if _OWN_NAME.match(name)}
    others |= {prefix + name: value for name, value in converted.items() if name not in swin}

    # mmpretrain keeps a classifier's head outside, and names its last norm as a detector would.
    if prefix and others.keys() & {"head.fc.weight", "head.norm.weight"}:
        outside = {name: others.pop(name) for name in list(others) if name.startswith("head.")}
        outside = renamed(outside, ((r"^head\.fc\.", "head."), (r"^head\.norm\.", "norm.")))
        if "norm.weight" not in outside:
            swin = renamed(swin, ((rf"^norm{stage_count(swin) - 1}\.", "norm."),))
        swin |= outside
    return SwinWeights(
        layout, prefix, swin, others, _recorded_windows(under_prefix(weights, prefix))
    )


def is_v2(weights: Mapping[str, Tensor]) -> bool:
    return any(re.search(r"\.(attn|w_msa|self)\.logit_scale$", name) for name in weights)


def _recorded_windows(weights: Weights) -> tuple[int, ...]:
    """Some files keep the input of V2's bias MLP, [1, 2Wh-1, 2Ww-1, 2]. Its largest value is
    log2(1 + 8 (Wh-1) / (pretrained window - 1)) / 3."""
    firsts = [name for name in weights if re.search(rf"\.0\.attn\.(w_msa\.)?{_OFFSETS}$", name)]
    tables = [weights[name] for name in sorted(firsts) if weights[name].ndim == 4]
    reaches = [(table.shape[1] // 2, 8 ** float(table[0, -1, -1, 0]) - 1) for table in tables]
    return tuple(round(1 + 8 * offset / reach) if reach > 0 else 1 for offset, reach in reaches)


def under_prefix(weights: Mapping[str, Tensor], prefix: str) -> Weights:
    return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}


def with_prefix(weights: Mapping[str, Tensor], prefix: str) -> Weights:
    return {prefix + name: value for name, value in weights.items()}


def stage_count(weights: Mapping[str, Tensor]) -> int:
    stages = (re.match(r"stages\.(\d+)\.blocks", name) for name in weights)
    return max((int(match[1]) + 1 for match in stages if match), default=0)


def to_official(swin: Weights) -> Weights:
    return renamed(swin, ((r"^stages\.", "layers."),))


def to_mmdet(swin: Weights) -> Weights:
    result = renamed(swin, [(re.escape(ours), theirs) for theirs, ours in _MMDET_NAMES])
    if is_v2(swin):
        result = _renumbered(result, *_MERGES, first=-1)
    return _swap_merge_order(result, (2, 2, -1))


def _to_own_layout(weights: Weights) -> tuple[str, Weights]:
    told = (name for name, sign in _TELLTALES.items() if any(re.search(sign, k) for k in weights))
    layout = next(told, "swin_det")
    if layout == "swin_det":
        return layout, weights
    weights = {name: value for name, value in weights.items() if not name.endswith(_NOT_WEIGHTS)}
    if layout == "transformers":
        return layout, _from_transformers(weights)
    if layout == "torchvision":
        return layout, _from_torchvision(weights)
    if layout == "mmdet":
        result = renamed(weights, [(re.escape(theirs), ours) for theirs, ours in _MMDET_NAMES])
        if is_v2(result) and "stages.0.downsample.reduction.weight" not in result:
            result = _renumbered(result, *_MERGES)  # as in timm
        return layout, _swap_merge_order(result, (-1, 2, 2))
    weights = renamed(weights, _FROM_OFFICIAL)
    if layout == "timm":  # a merge opens the next stage there
        weights = _renumbered(weights, *_MERGES)
    return layout, weights


def renamed(weights: Weights, rules: Rules) -> Weights:
    result = {}
    for name, value in weights.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        result[name] = value
    return result


def _renumbered(
    weights: Weights, pattern: str, template: str, step: int = 1, first: int = 1
) -> Weights:
    """Where `pattern` finds the number n, fill `template` with (n - first) // step."""
    return {
        re.sub(pattern, lambda match: template.format((int(match[1]) - first) // step), name): value
        for name, value in weights.items()
    }


def _swap_merge_order(weights: Weights, now: tuple[int, int, int]) -> Weights:
    """The merged axis runs (channel, row, column) in mmdet and (column, row, channel) elsewhere.
    V2's norm comes after the merge, and keeps its order."""
    merged = ".downsample.reduction." if is_v2(weights) else ".downsample."
    return weights | {
        name: value.unflatten(-1, now).transpose(-3, -1).flatten(-3)
        for name, value in weights.items()
        if merged in name and value.ndim and value.shape[-1] % 4 == 0
    }


def _from_torchvision(weights: Weights) -> Weights:
    weights = renamed(weights, _FROM_TORCHVISION)
    if is_v2(weights):
        for name in [name for name in weights if name.endswith(".qkv.bias")]:
            block, (query, _, value) = name.removesuffix("qkv.bias"), weights.pop(name).chunk(3)
            weights |= {f"{block}q_bias": query, f"{block}v_bias": value}
    weights = _renumbered(weights, r"^features\.(\d+)\.(?=\d)", "stages.{}.blocks.", step=2)
    return _renumbered(weights, r"^features\.(\d+)\.", "stages.{}.downsample.", step=2)


def _from_transformers(weights: Weights) -> Weights:
    weights = renamed(weights, _FROM_TRANSFORMERS)
    weights = _renumbered(weights, r"^hidden_states_norms\.stage(\d+)\.", "norm{}.")
    if is_v2(weights):
        weights = renamed(weights, ((r"\.attn\.([qv])\.bias$", r".attn.\1_bias"),))
    for name in [name for name in weights if ".attn.q." in name]:
        parts = [name.replace(".attn.q.", f".attn.{part}.") for part in "qkv"]
        if all(part in weights for part in parts):
            weights[name.replace(".q.", ".qkv.")] = torch.cat([weights.pop(p) for p in parts])
    return weights
