"""The Swin trunk: images in, one feature map for each chosen stage out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeGuard, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from swin_det.errors import InputError
from swin_det.models.block import INIT_STD, SwinBlock
from swin_det.models.bypass import may_bypass, stays_channels_last
from swin_det.models.fast_block import FastSwinBlock, FastSwinV2Block
from swin_det.models.fused import Stream, fused_block, fuses_norm
from swin_det.models.patches import PatchEmbedding, PatchMerging
from swin_det.models.sine import SinePositionEmbedding
from swin_det.models.spec import SwinSpec
from swin_det.models.v2 import SwinV2Block
from swin_det.ops import layout
from swin_det.ops.lean_linear import product_dtype

_FAST_FORMS: dict[type[SwinBlock], type[SwinBlock]] = {
    SwinBlock: FastSwinBlock,
    SwinV2Block: FastSwinV2Block,
}


class SwinStage(nn.Module):
    """Blocks at one resolution, and the merge that leads to the next stage."""

    def __init__(
        self, spec: SwinSpec, index: int, drop_path_rates: Sequence[float], block: type[SwinBlock]
    ) -> None:
        super().__init__()
        width, heads = spec.widths[index], spec.num_heads[index]
        self.with_cp = spec.with_cp
        if spec.attention != "reference":
            block = _FAST_FORMS.get(block, block)
        self.blocks = nn.ModuleList(
            block(spec, width, heads, shifted=position % 2 == 1, drop_path_rate=rate)
            for position, rate in enumerate(drop_path_rates)
        )
        if index + 1 < spec.built_stages:
            self.downsample = PatchMerging(spec, width, spec.strides[index + 1])

    def forward(self, maps: Tensor, with_merge: bool = False) -> Any:
        """[B, H, W, C] to the same. `with_merge` gives a pair: that, and the next stage's input."""
        maps = self.stream(maps).added()
        return (maps, self.downsample(maps)) if with_merge else maps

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


def _called(stage: nn.Module, maps: Tensor) -> tuple[Tensor, Tensor]:
    """Return a stage's output, and the next one's input."""
    if type(stage) is SwinStage:  # a hook on it sees only the output
        return (maps := stage(maps)), stage.downsample(maps)
    return stage(maps, with_merge=True)  # a wrapper such as FSDP has the weights only in the call


class SwinTrunk(nn.Module):
    block_class: type[SwinBlock] = SwinBlock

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
            self.absolute_pos_embed = nn.Parameter(
                INIT_STD * torch.randn(1, spec.embed_dims, rows, columns)
            )
        self.drop_after_pos = nn.Dropout(spec.drop_rate)

        block_class = self.block_class
        if spec.version == 2 and block_class is SwinBlock:
            block_class = SwinV2Block
        if spec.version == 2 and not issubclass(block_class, SwinV2Block):
            raise InputError("A Swin V2's block must derive from SwinV2Backbone.block_class.")
        blocks = sum(spec.depths)
        rates = (spec.drop_path_rate * block / max(blocks - 1, 1) for block in range(blocks))
        self.stages = nn.ModuleList(
            SwinStage(spec, index, [next(rates) for _ in range(depth)], block_class)
            for index, depth in enumerate(spec.depths[: spec.built_stages])
        )
        for index in sorted(spec.out_indices):
            self.add_module(f"norm{index}", spec.make_norm(spec.widths[index]))

        self._freeze_stages()

    @property
    def frozen_stages(self) -> int:
        """How many stages are frozen. Setting it freezes or thaws their weights at once."""
        return self.spec.frozen_stages

    @frozen_stages.setter
    def frozen_stages(self, count: int) -> None:
        spec = replace(self.spec, frozen_stages=count)  # which checks it
        modules, weights = list(self._frozen_modules()), self.frozen_weights()
        self.spec = spec
        for module in modules:
            module.train(self.training)
        for weight in weights:
            weight.requires_grad_(True)
        self._freeze_stages()

    def frozen_weights(self) -> list[nn.Parameter]:
        """Return the weights that `frozen_stages` holds still."""
        weights = [weight for module in self._frozen_modules() for weight in module.parameters()]
        if self.spec.position_embedding == "learned" and self.frozen_stages >= 0:
            weights.append(self.absolute_pos_embed)
        return weights

    def _freeze_stages(self) -> None:
        """It has mmdet's name, by which hooks call it."""
        for weight in self.frozen_weights():
            weight.requires_grad_(False)
        for module in self._frozen_modules():
            module.eval()
        for module in self.idle_modules():  # or DDP would wait for their gradients
            module.requires_grad_(False)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """[B, channels, H, W] to a [B, C, h, w] map for each of `out_indices`, finest first."""
        last, outputs = max(self.spec.out_indices), []
        maps = self._embedded(images)
        for index in range(last + 1):
            stage, merged = self.stages[index], None
            if may_bypass(maps, [(stage, SwinStage)]):
                stream = cast(SwinStage, stage).stream(maps)
            elif index < last:
                maps, merged = _called(stage, maps)
                stream = Stream(maps)
            else:
                stream = Stream(stage(maps))
            if index in self.spec.out_indices:
                maps, output = self._output(getattr(self, f"norm{index}"), stream)
                outputs.append(output)
            else:
                maps = stream.added()
            del stream  # its tensors would stay alive through the next stage
            if index < last:
                maps = stage.get_submodule("downsample")(maps) if merged is None else merged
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
            maps = _called(stage, maps)[1]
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
