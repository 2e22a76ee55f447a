"""The Swin trunk: images in, one feature map for each chosen stage out."""

from collections.abc import Iterator, Sequence
from typing import TypeGuard, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from swin_det.errors import InputError
from swin_det.models.block import SwinBlock, WindowAttention
from swin_det.models.bypass import may_bypass, stays_channels_last
from swin_det.models.fast_block import FastSwinBlock, FastSwinV2Block
from swin_det.models.fused import Stream, fused_block, fuses_norm
from swin_det.models.patches import PatchEmbedding, PatchMerging
from swin_det.models.sine import SinePositionEmbedding
from swin_det.models.spec import SwinSpec
from swin_det.models.v2 import SwinV2Block
from swin_det.ops import layout
from swin_det.ops.lean_linear import product_dtype

_INIT_STD = 0.02
_BLOCKS: dict[int, tuple[type[SwinBlock], ...]] = {  # by version: plain, then fast
    1: (SwinBlock, FastSwinBlock),
    2: (SwinV2Block, FastSwinV2Block),
}


class SwinStage(nn.Module):
    """Blocks at one resolution, and the merge that leads to the next stage."""

    def __init__(self, spec: SwinSpec, index: int, drop_path_rates: Sequence[float]) -> None:
        super().__init__()
        width, heads = spec.widths[index], spec.num_heads[index]
        self.with_cp = spec.with_cp
        block = _BLOCKS[spec.version][spec.attention != "reference"]
        self.blocks = nn.ModuleList(
            block(spec, width, heads, shifted=position % 2 == 1, drop_path_rate=rate)
            for position, rate in enumerate(drop_path_rates)
        )
        if index + 1 < spec.built_stages:
            self.downsample = PatchMerging(spec, width, spec.strides[index + 1])

    def forward(self, maps: Tensor) -> Tensor:
        """[B, H, W, C] to the same. The trunk reads this output, then applies the merge."""
        return self.stream(maps).added()

    def stream(self, maps: Tensor) -> Stream:
        """Apply the blocks. Where they are fused, the last addition is left to the caller."""
        stream, recomputes = Stream(maps), self.with_cp and torch.is_grad_enabled()
        for block in self.blocks:
            if is_fused(block, stream.maps):
                stream = fused_block(block, stream, recomputes)
            elif recomputes:
                stream = Stream(checkpoint(block, stream.added(), use_reentrant=False))
            else:
                stream = Stream(block(stream.added()))
        return stream


def is_fused(block: nn.Module, maps: Tensor) -> TypeGuard[FastSwinBlock]:
    """Return whether a stage computes this block in the fused form, without calling it."""
    kind = FastSwinV2Block if isinstance(block, SwinV2Block) else FastSwinBlock
    return may_bypass(maps, [(block, kind)]) and cast(FastSwinBlock, block).fuses(maps)


class SwinTrunk(nn.Module):
    def __init__(self, spec: SwinSpec) -> None:
        # Not super(): the mmdet plugin mixes in a base whose __init__ it calls itself.
        nn.Module.__init__(self)
        self.spec = spec
        self.keeps_channels_last = False  # for a neck in that layout; see `staying_channels_last`
        self.patch_embed = PatchEmbedding(spec)
        if spec.position_embedding == "sine":
            self.sine_pos_embed = SinePositionEmbedding(spec.embed_dims // 2)
        elif spec.position_embedding == "learned":
            rows, columns = (side // spec.strides[0] for side in spec.pretrain_img_size)
            self.absolute_pos_embed = nn.Parameter(torch.zeros(1, spec.embed_dims, rows, columns))
        self.drop_after_pos = nn.Dropout(spec.drop_rate)

        blocks = sum(spec.depths)
        rates = (spec.drop_path_rate * block / max(blocks - 1, 1) for block in range(blocks))
        self.stages = nn.ModuleList(
            SwinStage(spec, index, [next(rates) for _ in range(depth)])
            for index, depth in enumerate(spec.depths[: spec.built_stages])
        )
        for index in sorted(spec.out_indices):
            self.add_module(f"norm{index}", spec.make_norm(spec.widths[index]))

        self._draw_initial_weights()
        for module in self._frozen_modules():
            module.requires_grad_(False).eval()
        for module in self.idle_modules():  # or DDP would wait for their gradients
            module.requires_grad_(False)
        if spec.position_embedding == "learned" and spec.frozen_stages >= 0:
            self.absolute_pos_embed.requires_grad_(False)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """[B, channels, H, W] to a [B, C, h, w] map for each of `out_indices`, finest first."""
        last, outputs = max(self.spec.out_indices), []
        maps = self._embedded(images)
        for index in range(last + 1):
            stage = self.stages[index]
            if may_bypass(maps, [(stage, SwinStage)]):
                stream = cast(SwinStage, stage).stream(maps)
            else:
                stream = Stream(stage(maps))
            if index in self.spec.out_indices:
                maps, output = self._output(getattr(self, f"norm{index}"), stream)
                outputs.append(output)
            else:
                maps = stream.added()
            del stream  # its tensors would stay alive through the next stage
            if index < last:
                maps = stage.get_submodule("downsample")(maps)
        return tuple(outputs)

    def _output(self, norm: nn.LayerNorm, stream: Stream) -> tuple[Tensor, Tensor]:
        """Return a stage's maps [B, h, w, C], and the output [B, C, h, w] that they give."""
        if fuses_norm(self.spec.attention, norm, stream.maps):
            # A neck that is known to be stock would round the output and reorder it anyway.
            dtype = product_dtype(norm.weight) if stays_channels_last() else norm.weight.dtype
            maps, output = stream.added_and_normed(norm, dtype)
            output = output.permute(0, 3, 1, 2)
            return maps, output if stays_channels_last() else output.contiguous()
        maps = stream.added()
        return maps, self._laid_out(norm(maps).permute(0, 3, 1, 2))

    def _laid_out(self, output: Tensor) -> Tensor:
        if output.is_cpu and self.keeps_channels_last and stays_channels_last():
            return output
        is_fast = output.is_cpu and self.spec.attention != "reference" and may_bypass(output, [])
        if is_fast and output.numel() >= layout.MIN_VALUES:
            return layout.ChannelsFirst.apply(output)
        return output.contiguous()

    def _embedded(self, images: Tensor) -> Tensor:
        """Return the first stage's input [B, h, w, C]."""
        self._check_input(images)
        return self.drop_after_pos(self._add_positions(self.patch_embed(images)))

    def _last_stage_output(self, images: Tensor) -> Tensor:
        """Return [B, h, w, C], before any output norm."""
        maps = self._embedded(images)
        for stage in list(self.stages)[:-1]:
            maps = stage.get_submodule("downsample")(stage(maps))
        return self.stages[-1](maps)

    def _add_positions(self, maps: Tensor) -> Tensor:
        if self.spec.position_embedding == "none":
            return maps
        if self.spec.position_embedding == "sine":
            positions = self.sine_pos_embed(maps[:1].permute(0, 3, 1, 2))
        else:
            positions = F.interpolate(self.absolute_pos_embed, maps.shape[1:3], mode="bicubic")
        return maps + positions.permute(0, 2, 3, 1).to(maps.dtype)

    def train(self, mode: bool = True) -> "SwinTrunk":
        super().train(mode)
        for module in self._frozen_modules():
            module.eval()
        return self

    def idle_modules(self) -> Iterator[nn.Module]:
        """Yield the modules after the last output, unless they are pruned, or frozen anyway."""
        last = max(self.spec.out_indices)
        for index in range(max(last, self.spec.frozen_stages), len(self.stages)):
            if index > last:
                yield self.stages[index]
            elif hasattr(self.stages[index], "downsample"):
                yield self.stages[index].get_submodule("downsample")

    def _frozen_modules(self) -> Iterator[nn.Module]:
        if self.spec.frozen_stages >= 0:
            yield from (self.patch_embed, self.drop_after_pos)
        for index in range(min(self.spec.frozen_stages, len(self.stages))):
            yield self.stages[index]
            if hasattr(self, f"norm{index}"):
                yield getattr(self, f"norm{index}")

    def _draw_initial_weights(self) -> None:
        # The official truncation is at ±2, a hundred deviations out: a plain normal.
        if self.spec.position_embedding == "learned":
            nn.init.normal_(self.absolute_pos_embed, std=_INIT_STD)
        for module in self.modules():
            if type(module) is WindowAttention and self.spec.relative_bias:
                nn.init.normal_(module.relative_position_bias_table, std=_INIT_STD)
            elif isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=_INIT_STD)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def _check_input(self, images: Tensor) -> None:
        if not isinstance(images, Tensor):
            raise InputError(f"The input must be a tensor, not a {type(images).__name__}.")
        if images.ndim != 4 or images.numel() == 0:
            raise InputError(
                f"The input has shape {tuple(images.shape)}; it must be "
                "[batch, channels, height, width], with at least one pixel."
            )
        if images.shape[1] != self.spec.in_channels:
            raise InputError(
                f"The input of shape {tuple(images.shape)} has {images.shape[1]} channels, "
                f"but the backbone was built with in_channels={self.spec.in_channels}."
            )
        if not images.is_floating_point():
            raise InputError(f"The input has dtype {images.dtype}; normalise it to floats first.")
