"""Pictures of a backbone's windows, masks and position signals, from its own code and weights."""

from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from swin_det.models.block import WindowAttention
from swin_det.models.sine import SinePositionEmbedding
from swin_det.models.trunk import SwinTrunk
from swin_det.ops.windows import Pair, window_chunks

_WINDOWS_A_SIDE = 3
_MAX_HEADS = 6
_PANEL_INCHES = 1.9


def architecture_figures(backbone: SwinTrunk) -> dict[str, Figure]:
    window = backbone.spec.window_size
    shift = (window[0] // 2, window[1] // 2) if backbone.spec.shift_windows else (0, 0)
    return {
        "windows": _windows(window, shift),
        "shift_mask": _shift_masks(window, shift),
        "bias_tables": _bias_tables(backbone),
        "sine_channels": _sine_channels(backbone.spec.embed_dims // 2),
    }


def _layout(window: Pair, shift: Pair) -> tuple[Tensor, list[Tensor]]:
    """Each token's window [H, W], and the distinct masks [N, N]."""
    size = (_WINDOWS_A_SIDE * window[0], _WINDOWS_A_SIDE * window[1])
    chunks, area = window_chunks(torch.empty(1, *size, 0), window, shift), window[0] * window[1]
    slot_of_token = torch.cat([chunk.tokens for chunk in chunks]).argsort()
    masks = {id(run.mask): run.mask for chunk in chunks for run in chunk.runs}
    distinct = [torch.zeros(area, area) if mask is None else mask for mask in masks.values()]
    return (slot_of_token // area).view(size), distinct


def _windows(window: Pair, shift: Pair) -> Figure:
    panels = {"regular": _layout(window, (0, 0))[0], "shifted": _layout(window, shift)[0]}
    return _grid("One colour for each window", [panels], scale=1.6, cmap="tab10", vmin=0, vmax=9)


def _shift_masks(window: Pair, shift: Pair) -> Figure:
    edges = {"last column": shift[1], "last row": shift[0]}
    names = ["inner windows", *(name for name, pixels in edges.items() if pixels)]
    panels = dict(zip([*names, "corner"], _layout(window, shift)[1], strict=False))
    title = "Queries (down) and keys (across); dark pairs are masked"
    return _grid(title, [panels], cmap="Blues_r", vmin=-120, vmax=10)


def _bias_tables(backbone: SwinTrunk) -> Figure:
    rows, heads = [], min(*backbone.spec.num_heads, _MAX_HEADS)
    for index, stage in enumerate(backbone.stages):
        first = next(module for module in stage.modules() if isinstance(module, WindowAttention))
        tables = first.bias_table().t().unflatten(1, (2 * first.window[0] - 1, -1))
        rows.append([(f"stage {index}, head {head}", tables[head]) for head in range(heads)])
    by_head = [dict(panels) for panels in zip(*rows, strict=True)]
    return _grid("Bias by offset in each stage's first block; brighter is higher", by_head)


def _sine_channels(features: int) -> Figure:
    (channels,) = SinePositionEmbedding(features)(torch.zeros(1, 56, 56))
    chosen = sorted({features * step // 8 for step in range(4)})
    rows = [
        {f"{axis} channel {number}": channels[start + number] for number in chosen}
        for axis, start in (("y", 0), ("x", features))
    ]
    return _grid("Sine embedding of a 56x56 map", rows, cmap="RdBu_r", vmin=-1, vmax=1)


def _grid(title: str, rows: list[dict[str, Tensor]], scale: float = 1, **style: Any) -> Figure:
    inches = _PANEL_INCHES * scale
    size = (max(inches * len(rows[0]), 5.5), inches * len(rows) + 0.6)
    figure = Figure(size, layout="constrained")
    figure.suptitle(title)
    grid = figure.subplots(len(rows), len(rows[0]), squeeze=False)
    for row, axes in zip(rows, grid, strict=True):
        for (name, values), panel in zip(row.items(), axes, strict=True):
            panel.imshow(values.detach().float(), interpolation="nearest", **style)
            panel.set(xticks=[], yticks=[])
            panel.set_title(name, fontsize=10)
    return figure
