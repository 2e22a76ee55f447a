"""A Swin trunk as a graph with few nodes and few copies, for any batch and size.

Tokens stay a table [B·H·W, C]. Padding, rolling, cutting into windows and splitting into heads are
one Gather from it, by indices that the blocks of a stage share. `ops/reference.py` is the same
attention step by step.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin_det.export.onnx_ops import count_to, quotient, sizes_of
from swin_det.models.trunk import SwinTrunk
from swin_det.ops.windows import Pair, relative_position_bias, shift_mask

_CUBIC = -0.75  # the coefficient of torch's bicubic interpolation


class Grid(NamedTuple):
    """The sizes of a stage's maps, as scalar tensors."""

    batch: Tensor
    height: Tensor
    width: Tensor

    def tokens_at(self, ys: Tensor, xs: Tensor) -> Tensor:
        """Return the table's rows, [B, ...], for places that broadcast to four axes. For a place
        off the map, that is the row of zeros after the last token."""
        end = self.batch * (area := self.height * self.width)
        ys, xs = ys * self.width + (ys >= self.height) * end, xs + (xs >= self.width) * end
        return torch.minimum((count_to(self.batch) * area).reshape(-1, 1, 1, 1, 1) + ys + xs, end)


class Windows(NamedTuple):
    """Indices into tables whose rows are one head's part of a token."""

    query: Tensor  # [windows, heads, N], into qkv; likewise the next two
    key: Tensor
    value: Tensor
    back: Tensor  # [B, H, W, heads], into the windows' results
    edges: Tensor  # [windows]: as in `shift_mask`


class BackboneGraph(nn.Module):
    def __init__(self, trunk: SwinTrunk) -> None:
        super().__init__()
        self.trunk: Any = trunk

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """[B, channels, H, W] to what the trunk gives."""
        trunk, spec, outputs = self.trunk, self.trunk.spec, []
        tokens, grid = self._embedded(images)
        for index, stage in enumerate(trunk.stages[: max(spec.out_indices) + 1]):
            shifts = dict.fromkeys(block.attn.shift for block in stage.blocks)
            windows = {
                s: _windows(grid, spec.window_size, s, spec.num_heads[index]) for s in shifts
            }
            for block in stage.blocks:
                tokens = _block(block, tokens, windows[block.attn.shift], spec.version)
            if index in spec.out_indices:
                maps = getattr(trunk, f"norm{index}")(tokens).reshape(*grid, spec.widths[index])
                outputs.append(maps.permute(0, 3, 1, 2))
            if index < max(spec.out_indices):
                tokens, grid = _merged(stage.downsample, tokens, grid)
        return tuple(outputs)

    def _embedded(self, images: Tensor) -> tuple[Tensor, Grid]:
        embedding, spec = self.trunk.patch_embed, self.trunk.spec
        layer, side = embedding.proj, embedding.patch
        # A convolution drops a last patch that is not whole, so this pads each side just enough.
        maps = F.conv2d(F.pad(images, (0, side - 1, 0, side - 1)), layer.weight, layer.bias, side)
        sizes = sizes_of(maps)
        grid, maps = Grid(sizes[0], sizes[2], sizes[3]), embedding.norm(maps.permute(0, 2, 3, 1))
        if spec.position_embedding == "sine":
            maps = maps + self.trunk.sine_pos_embed(maps[:1].permute(0, 3, 1, 2)).permute(
                0, 2, 3, 1
            )
        elif spec.position_embedding == "learned":
            table = self.trunk.absolute_pos_embed[0].permute(1, 2, 0)  # [h, w, C]
            down, across = map(_bicubic_weights, map(int, table.shape[:2]), grid[1:])
            maps = maps + across @ (down @ table.flatten(1)).unflatten(1, (int(table.shape[1]), -1))
        return maps.reshape(-1, spec.embed_dims), grid


def _bicubic_weights(before: int, after: Tensor) -> Tensor:
    """Return [after, before]. TensorRT has no cubic Resize."""
    places = (count_to(after).float() + 0.5) * (before / after.float()) - 0.5
    cells = torch.arange(-2, before + 2)
    gap = (places[:, None] - cells.float()).abs()
    near = ((_CUBIC + 2) * gap - (_CUBIC + 3)) * gap * gap + 1
    far = _CUBIC * (((gap - 5) * gap + 8) * gap - 4) * (gap < 2)
    at_edge = torch.eye(before)[cells.clamp(0, before - 1)].tolist()  # as a constant
    return torch.where(gap <= 1, near, far) @ torch.tensor(at_edge)


def _windows(grid: Grid, window: Pair, shift: Pair, heads: int) -> Windows:
    down, across = map(_Axis.of, grid[1:], window, shift)
    size = window[0] * window[1]
    tokens = grid.tokens_at(
        down.sources.reshape(-1, 1, window[0], 1), across.sources.reshape(-1, 1, window[1])
    )
    query = tokens.reshape(-1, 1, size) * (3 * heads) + torch.arange(heads)[:, None]

    first_window = (count_to(grid.batch) * (down.windows * across.windows)).reshape(-1, 1, 1, 1)
    number = (
        first_window + (down.window * across.windows).reshape(-1, 1, 1) + across.window[:, None]
    )
    slot = (down.slot * window[1]).reshape(-1, 1, 1) + across.slot[:, None]
    back = number * (heads * size) + slot + torch.arange(heads) * size
    edges = first_window * 0 + (2 * down.is_last)[:, None] + across.is_last
    return Windows(query, query + heads, query + 2 * heads, back, edges.reshape(-1))


class _Axis(NamedTuple):
    windows: Tensor  # their number
    sources: Tensor  # [padded side]: the place that each slot of each window reads
    window: Tensor  # [side]: the window that each place goes to, and its slot there
    slot: Tensor
    is_last: Tensor  # [windows]: 1 for the window that wraps round

    @classmethod
    def of(cls, side: Tensor, size: int, shift: int) -> "_Axis":
        count = quotient(side + (size - 1), size)
        sources, targets = count_to(padded := count * size), count_to(side)
        if shift:
            sources = sources + shift - (sources >= padded - shift) * padded
            targets = targets - shift + (targets < shift) * padded
        window = quotient(targets, size)
        return cls(
            count, sources, window, targets - window * size, (count_to(count) == count - 1).long()
        )


def _block(block: Any, tokens: Tensor, windows: Windows, version: int) -> Tensor:
    if version == 1:
        tokens = tokens + _attention(block.attn, block.norm1(tokens), windows)
        return tokens + block.mlp(block.norm2(tokens))
    tokens = tokens + block.norm1(_attention(block.attn, tokens, windows))
    return tokens + block.norm2(block.mlp(tokens))


def _attention(layer: Any, tokens: Tensor, windows: Windows) -> Tensor:
    """[T, C] to the same."""
    qkv = layer.project(_with_zero_row(tokens)).reshape(-1, layer.head_width)
    query, key, value = (qkv[index] for index in windows[:3])  # [windows, heads, N, C/heads]
    bias = relative_position_bias(layer.bias_table(), layer.window)
    if any(layer.shift):
        masks = [shift_mask(layer.window, layer.shift, edge, bias.device) for edge in range(4)]
        bias = (bias + torch.tensor(torch.stack(masks).tolist())[:, None])[windows.edges]
    weights = (query @ key.transpose(2, 3) * layer.scale + bias).softmax(3)
    attended = (weights @ value).reshape(-1, layer.head_width)[windows.back]
    return layer.proj(attended.reshape(-1, int(tokens.shape[1])))


def _merged(layer: Any, tokens: Tensor, grid: Grid) -> tuple[Tensor, Grid]:
    height, width = (quotient(side + (layer.stride - 1), layer.stride) for side in grid[1:])
    # In the official order: column, then row, then channel.
    ys = (count_to(height) * layer.stride).reshape(-1, 1, 1, 1) + torch.arange(2)
    xs = (count_to(width) * layer.stride).reshape(-1, 1, 1) + torch.arange(2)[:, None]
    cells = _with_zero_row(tokens)[grid.tokens_at(ys, xs)]
    cells, grid = cells.reshape(-1, 4 * int(tokens.shape[1])), Grid(grid.batch, height, width)
    if layer.norms_after:
        return layer.norm(layer.reduction(cells)), grid
    return layer.reduction(layer.norm(cells)), grid


def _with_zero_row(tokens: Tensor) -> Tensor:
    return torch.cat([tokens, torch.zeros(1, int(tokens.shape[1]))])
