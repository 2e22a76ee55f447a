"""Change a checkpoint's layout."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from swin_det.config_dicts import own_modules, type_name
from swin_det.constants import CHECKPOINT_LAYOUTS, STOCK_SWINS
from swin_det.errors import InputError, some_of
from swin_det.files import replacing
from swin_det.ops.windows import table_rows
from swin_det.planning.hub import read_from_transformers
from swin_det.weights import layouts
from swin_det.weights.checkpoint import Checkpoint, plain, read_checkpoint, write_checkpoint
from swin_det.weights.layouts import BIAS_TABLE, POSITIONS, SwinWeights, Weights, with_prefix
from swin_det.weights.resizing import positions_on_grid, window_of
from swin_det.weights.safe_loading import Unread, as_metadata
from swin_det.weights.variants import added_names

_GRID = "position_grid"  # in meta, where the layout keeps positions as a flat list


def convert(source: str | Path, target: str | Path, to: str = "swin-det") -> str:
    """Write the weights and class names, without training state, and say what was written."""
    target = Path(target).expanduser()
    if to not in CHECKPOINT_LAYOUTS:
        raise InputError(f"to={to!r}: must be one of {', '.join(CHECKPOINT_LAYOUTS)}.")
    if target.exists():
        raise InputError(f"{target} exists. Give a new name, or remove it first.")
    checkpoint = read_from_transformers(str(source)) or read_checkpoint(source)
    found = layouts.find_swin(checkpoint.weights, source)
    if to != "swin-det":
        _require_stock(found, checkpoint, to)
    meta = _readable(checkpoint.meta)
    if classes := checkpoint.classes:
        meta["dataset_meta"] = meta.get("dataset_meta", {}) | dict(classes=classes)
        if to == "official":
            meta["CLASSES"] = classes

    is_detector = bool(found.others) and found.prefix.startswith("backbone.")
    swin, grid = dict(found.swin), meta.pop(_GRID, None)
    if POSITIONS in swin:
        positions = swin[POSITIONS] = positions_on_grid(swin[POSITIONS], grid)
        if positions.ndim == 4 and (to == "mmdet" or (to == "official" and not is_detector)):
            meta[_GRID], swin[POSITIONS] = tuple(positions.shape[2:]), positions.flatten(2).mT
    weights = _laid_out(found._replace(swin=swin), to, is_detector)

    _write(weights, meta, target, to, is_detector)
    what = "a detector" if is_detector else "a Swin"
    return f"Wrote {what} ({len(weights)} tensors) from the {found.layout} layout to {target}."


def _require_stock(found: SwinWeights, checkpoint: Checkpoint, to: str) -> None:
    added = added_names(found.swin)
    added += layouts.under_prefix(found.others, found.prefix) if found.prefix == "backbone." else []
    kind = type_name((checkpoint.config.get("model") or {}).get("backbone") or {})
    if added or (own_modules(checkpoint.config) and kind not in STOCK_SWINS):
        what = f"has the weights {some_of(added, 3)}" if added else f"is of the subclass {kind}"
        raise InputError(
            f"{checkpoint.source} {what}, which the {to} Swin lacks. Merge any adapters into "
            "their layers first, or use --to swin-det."
        )


def _laid_out(found: SwinWeights, to: str, is_detector: bool) -> Weights:
    swin = found.swin
    if to != "swin-det":
        swin = swin | _index_buffers(swin)
        swin = layouts.to_official(swin) if to == "official" else layouts.to_mmdet(swin)
    if to == "mmdet":  # it reads only what is under `backbone.`; a classifier's end goes beside
        end = {k: swin.pop(k) for k in list(swin) if k.startswith(layouts.CLASSIFIER_LAYERS)}
        head = with_prefix(layouts.under_prefix(end, "head."), "head.fc.")
        norm = with_prefix(layouts.under_prefix(end, "norm."), "head.norm.")
        return with_prefix(swin, "backbone.") | norm | head | found.others
    return with_prefix(swin, "backbone." if is_detector else "") | found.others


def _index_buffers(swin: Weights) -> Weights:
    """Both other code bases save these, and miss them when loading strictly."""
    sides = {name: window_of(table) for name, table in swin.items() if name.endswith(BIAS_TABLE)}
    rows = {k: table_rows((n, n), swin[k].device).view(n * n, -1) for k, n in sides.items() if n}
    return {name.replace(BIAS_TABLE, "relative_position_index"): v for name, v in rows.items()}


def _write(weights: Weights, meta: dict[str, Any], path: Path, to: str, is_detector: bool) -> None:
    # Copies, since a view would be saved with the whole storage behind it.
    dense = {name: value.contiguous().clone() for name, value in weights.items()}
    if path.suffix == ".safetensors":
        with replacing(path) as file:
            file.write(safetensors.torch.save(dense, as_metadata(plain(meta))))
    elif to == "swin-det":
        write_checkpoint(dict(state_dict=dense, meta=meta), path)
    else:
        key = "model" if to == "official" and not is_detector else "state_dict"
        with replacing(path) as file:
            torch.save({key: dense, "meta": plain(meta)}, file)


def _readable(value: Any) -> Any:
    """Without the objects that safe loading left unread."""
    if isinstance(value, dict):
        return {key: _readable(item) for key, item in value.items() if _is_read(item)}
    if isinstance(value, list | tuple):
        return type(value)(_readable(item) for item in value if _is_read(item))
    return value


def _is_read(value: Any) -> bool:
    return not isinstance(value, Unread | type | bytes | set)
