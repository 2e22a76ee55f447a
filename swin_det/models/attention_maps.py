"""Where a token attends, read off the attention's own code.

Attention is linear in its values, so the gradient of a token's result by the values is its weights.
That holds for every back end, and for any variant that keeps the layers `qkv` and `proj`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from swin_det.errors import InputError
from swin_det.models.trunk import SwinTrunk


def attention_maps(
    trunk: SwinTrunk, images: Tensor, stage: int, block: int, at: tuple[float, float]
) -> Tensor:
    """Return [B, heads, H, W]; see `SwinBackbone.attention_maps`."""
    spec, (x, y) = trunk.spec, at
    if stage not in range(len(trunk.stages)):
        raise InputError(f"stage={stage!r}: must be from 0 to {len(trunk.stages) - 1}.")
    blocks: Any = trunk.stages[stage].blocks
    if block not in range(len(blocks)):
        raise InputError(f"block={block!r}: stage {stage} has blocks 0 to {len(blocks) - 1}.")
    with torch.inference_mode(False), _evaluating(trunk):
        maps = _input_of(blocks[block], trunk, images)
        if not (0 <= x < images.shape[3] and 0 <= y < images.shape[2]):
            raise InputError(f"at={at!r} is outside the {images.shape[3]}x{images.shape[2]} image.")
        stride = prod(spec.strides[: stage + 1])
        return _weights(blocks[block], maps.clone(), int(y // stride), int(x // stride))


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@torch.no_grad()
def _input_of(block: nn.Module, trunk: SwinTrunk, images: Tensor) -> Tensor:
    inputs: list[Tensor] = []
    with block.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
        trunk(images)
        if not inputs:  # its stage lies after the last output
            trunk._last_stage_output(images)
    return inputs[0]


@torch.enable_grad()
def _weights(block: Any, maps: Tensor, row: int, column: int) -> Tensor:
    attn, seen = block.attn, {}

    def keep_qkv(_: nn.Module, __: Any, qkv: Tensor) -> Tensor:
        seen["qkv"] = qkv.detach().requires_grad_()  # [B, padded H, padded W, 3C]
        return seen["qkv"].clone()

    with (
        attn.qkv.register_forward_hook(keep_qkv),
        attn.proj.register_forward_pre_hook(lambda _, inputs: seen.update(attended=inputs[0])),
    ):
        block(maps)
    if len(seen) < 2 or seen["qkv"].ndim != 4 or seen["attended"].shape != maps.shape:
        raise InputError(
            f"{type(attn).__name__} does not pass whole maps through its qkv and proj, so its "
            "attention cannot be read."
        )
    _, height, width, channels = maps.shape
    first_of_each_head = seen["attended"][:, row, column, :: attn.head_width]
    (grad,) = torch.autograd.grad(first_of_each_head.sum(), seen["qkv"])
    return (
        grad[:, :height, :width, 2 * channels :: attn.head_width].permute(0, 3, 1, 2).contiguous()
    )
