"""Pictures of what a backbone makes of one photo: its features, and where a point attends."""

from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from swin_det.errors import InputError
from swin_det.inference.pixels import for_drawing
from swin_det.inference.torch_predictor.inputs import packed, planar
from swin_det.inference.torch_predictor.saved_model import SavedModel
from swin_det.plugin.backbone import SwinBackbone

_PANEL_INCHES = 3.4
_WINDOWS_IN_VIEW = 2.2  # across an attention panel
_MAX_SIDE = 1600  # of the photo in a panel
_MARK = "cyan"


class _Scene(NamedTuple):
    """A photo as the model takes it. Every panel is in the photo's own pixels."""

    grey: np.ndarray  # [h, w], perhaps at less than the photo's size
    size: tuple[int, int]  # width and height
    inputs: Tensor  # [1, channels, H, W]
    scales: np.ndarray  # [2]: the input's pixels for one of the photo's, across and down


def photo_figures(
    backbone: SwinBackbone, saved: SavedModel, file: Path, at: tuple[float, float] | None
) -> dict[str, Figure]:
    """`saved` says how the detector reads, resizes and normalises a photo."""
    pixels = saved.reader.read(file)
    height, width = pixels.shape[:2]
    point = np.array(at or (width / 2, height / 2), float)
    if not (0 <= point[0] < width and 0 <= point[1] < height):
        raise InputError(f"--at {point[0]:g} {point[1]:g} is outside the {width}x{height} photo.")
    item, model, step = packed(saved, pixels), saved.model, -(-max(width, height) // _MAX_SIDE)
    batch = dict(inputs=[planar(item["inputs"])], data_samples=[item["data_samples"]])
    inputs = model.get_submodule("data_preprocessor")(batch)["inputs"]
    photo = for_drawing(pixels[::step, ::step])
    scales = np.array(item["data_samples"].scale_factor)
    scene = _Scene(photo.mean(2), (width, height), inputs, scales)
    return dict(
        features=_features(backbone, scene, photo), attention=_attention(backbone, scene, point)
    )


def _features(backbone: SwinBackbone, scene: _Scene, photo: np.ndarray) -> Figure:
    with torch.no_grad():
        outputs = backbone(scene.inputs)
    (width, height), stages = scene.size, sorted(backbone.out_indices)
    figure, grid = _panels(2, len(stages) + 1, min(height / width, 1.5))
    figure.suptitle(
        "Each stage's features. Above, like colours are like features. "
        "Below, a brighter token differs more from the mean"
    )
    grid[0, 0].imshow(photo, extent=(0, width, height, 0))
    grid[0, 0].set_title("photo")
    grid[1, 0].remove()
    for stage, maps, (above, below) in zip(stages, outputs, grid.T[1:], strict=False):
        cell = _cell_size(backbone, scene, stage)
        columns, rows = np.ceil(np.array(scene.size) / cell - 1e-6).astype(int)
        tokens = maps[0, :, :rows, :columns].permute(1, 2, 0).float()  # without the padding
        centred = tokens - tokens.mean((0, 1))
        _lay_over(above, scene, _as_colours(centred), cell, alpha=0.8)
        _lay_over(below, scene, _stretched(centred.norm(dim=2)), cell, alpha=0.7, cmap="inferno")
        above.set_title(
            f"stage {stage}: {tokens.shape[1]}x{tokens.shape[0]} tokens of {tokens.shape[2]}"
        )
    return figure


def _as_colours(tokens: Tensor) -> np.ndarray:
    """Return the first three principal components of [h, w, C] as red, green and blue."""
    rows = torch.nn.functional.pad(tokens, (0, max(3 - tokens.shape[2], 0))).flatten(0, 1)
    axes = torch.linalg.eigh(rows.T @ rows).eigenvectors.flip(1)[:, :3]
    return np.dstack([_stretched(each.view(tokens.shape[:2])) for each in (rows @ axes).T])


def _stretched(values: Tensor) -> np.ndarray:
    """Bring values to the range from 0 to 1, with their outliers at its ends."""
    low, high = np.percentile(values.numpy(), [1, 99])
    return ((values.numpy() - low) / max(high - low, 1e-12)).clip(0, 1)


def _attention(backbone: SwinBackbone, scene: _Scene, point: np.ndarray) -> Figure:
    stages = range(max(backbone.out_indices) + 1)
    figure, grid = _panels(2, len(stages), 1)
    figure.suptitle(
        "Where the marked token attends, as the mean of the heads; brighter is more. "
        "White lines divide the windows"
    )
    for stage, panels in zip(stages, grid.T, strict=True):
        blocks: Any = backbone.stages[stage].blocks
        first = max(len(blocks) // 2 - 1, 0) * 2  # of the stage's last pair
        for block, panel in enumerate(panels, first):
            if block >= len(blocks):
                panel.remove()
                continue
            x, y = (point * scene.scales).tolist()
            weights = backbone.attention_maps(scene.inputs, stage, block, (x, y))[0].mean(0)
            attn = blocks[block].attn
            _draw_window(panel, scene, weights, _cell_size(backbone, scene, stage), attn, point)
            kind = "shifted" if any(attn.shift) else "regular"
            panel.set_title(f"stage {stage}, block {block}: {kind}")
    return figure


def _draw_window(
    panel: Any, scene: _Scene, weights: Tensor, cell: np.ndarray, attn: Any, point: np.ndarray
) -> None:
    """Draw weights [h, w] and the window grid, close enough to see the tokens."""
    shown = np.ma.masked_less(weights.float().numpy(), 1e-20)  # what the shift mask leaves
    _lay_over(panel, scene, shown, cell, alpha=0.75, cmap="inferno", vmin=0)
    window, start = np.array(attn.window[::-1]) * cell, np.array(attn.shift[::-1]) * cell
    for axis, line in enumerate((panel.axvline, panel.axhline)):
        for place in np.arange(start[axis], scene.size[axis], window[axis]):
            if abs(place - point[axis]) < _WINDOWS_IN_VIEW * window[axis]:
                line(place, color="white", linewidth=1.2)
    corner = point // cell * cell
    panel.add_patch(Rectangle(tuple(corner), *cell, fill=False, edgecolor=_MARK, linewidth=2))
    sides = np.minimum(_WINDOWS_IN_VIEW * window, scene.size)
    left, top = np.clip(point - sides / 2, 0, scene.size - sides)
    panel.set(xlim=(left, left + sides[0]), ylim=(top + sides[1], top))


def _cell_size(backbone: SwinBackbone, scene: _Scene, stage: int) -> np.ndarray:
    """Return a token's width and height in the photo."""
    return prod(backbone.spec.strides[: stage + 1]) / scene.scales


def _lay_over(
    panel: Any, scene: _Scene, values: np.ndarray, cell: np.ndarray, **style: Any
) -> None:
    width, height = scene.size
    panel.imshow(scene.grey, cmap="gray", vmin=0, vmax=255, extent=(0, width, height, 0))
    extent = (0, values.shape[1] * cell[0], values.shape[0] * cell[1], 0)
    panel.imshow(values, extent=extent, interpolation="nearest", **style)
    panel.set(xlim=(0, width), ylim=(height, 0))


def _panels(rows: int, columns: int, aspect: float) -> tuple[Figure, Any]:
    size = (max(_PANEL_INCHES * columns, 10), rows * (_PANEL_INCHES * aspect + 0.25) + 0.4)
    figure = Figure(size, layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False)
    for panel in grid.flat:
        panel.set(xticks=[], yticks=[])
    return figure, grid
