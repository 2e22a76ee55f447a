"""Find a stock Swin's weights in a variant, which may wrap, add, change and drop layers."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from swin_det.errors import InputError, some_of
from swin_det.weights.layouts import BIAS_TABLE, POSITIONS, Weights

_BLOCK_LAYER = r"norm[12]|attn\.(qkv|proj|cpb_mlp\.[02])|mlp\.fc[12]"
_STAGE_LAYER = rf"downsample\.(norm|reduction)|blocks\.\d+\.({_BLOCK_LAYER})"
_LAYER = rf"patch_embed\.(proj|norm)|norm\d*|head|stages\.\d+\.({_STAGE_LAYER})"
_OF_ATTENTION = rf"stages\.\d+\.blocks\.\d+\.attn\.({BIAS_TABLE}|[qv]_bias|logit_scale)"
_STOCK_NAME = re.compile(rf"({_LAYER})\.(weight|bias)|{POSITIONS}|{_OF_ATTENTION}")
# What torch's parametrisations and pruning call the weight that they start from
_UNDERLYING = re.compile(r"parametrizations\.(\w+)\.original$|(\w+)_orig$")
_USUAL_INNER_NAMES = {"base_layer", "base", "original_module", "original", "linear", "module"}


def added_names(names: Iterable[str]) -> list[str]:
    """Return the names that no stock Swin has."""
    return [name for name in names if not _STOCK_NAME.fullmatch(name)]


def places_in(variant: Weights, stock: Weights) -> dict[str, str]:
    """Return the variant's name for each stock weight that it has, such as
    `qkv.base_layer.weight` for `qkv.weight`."""
    places = {name: name for name in stock if name in variant}
    # For each stock layer, the weights that lie within each wrapper
    wrapped: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for name in added_names(variant):
        parts = _UNDERLYING.sub(lambda found: found[1] or found[2], name).split(".")
        for start in range(len(parts)):
            for stop in range(start, len(parts)):
                plain = ".".join(parts[:start] + parts[stop:])
                if (
                    plain in stock
                    and plain not in places
                    and stock[plain].shape == variant[name].shape
                ):
                    wrapped[plain.rpartition(".")[0]][".".join(parts[start:stop])][plain] = name
    for layer, wrappers in wrapped.items():
        ranks = {k: (len(found), k in _USUAL_INNER_NAMES) for k, found in wrappers.items()}
        best = max(ranks, key=ranks.__getitem__)
        if Counter(ranks.values())[ranks[best]] > 1:
            raise InputError(
                f"The weights of {layer} could go into {some_of(wrappers)}. Name the layer that is "
                "to take them `base_layer`."
            )
        places |= wrappers[best]
    return places
