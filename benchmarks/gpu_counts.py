"""What a GPU would be asked to do in a step, counted with none. These are counts, not timings."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from benchmarks import peers
from benchmarks.fake_gpu import Counting, as_on_a_gpu, autocast
from swin_det.ops import windows

OURS = ("sdpa", "triton")
_BATCHED, _TRANSFORMERS = ("mask-rcnn", "cascade", "lite"), ("dino", "mask2former")


class Counts(NamedTuple):
    kernels: int
    bytes: int
    waits: int


def count_step(model: nn.Module, batch: int, size: tuple[int, int], amp: bool) -> Counting:
    """Count a backbone's two passes at `size`, after a step at another has filled any caches."""
    model.to("meta").train()
    for height, width in ((size[0] + 64, size[1] + 64), size):
        model.zero_grad()
        images = torch.empty(batch, 3, height, width, device="meta")
        with as_on_a_gpu() as counting:
            with autocast("cuda", enabled=amp):
                outputs = model(images)
            torch.autograd.backward(outputs, list(map(torch.empty_like, outputs)))
    return counting


def count_whole_step(
    name: str, batch: int, size: tuple[int, int], is_ours: bool = True
) -> Counting:
    """Count a detector's training step in bf16, from the upload to the update and its guard.

    A step at another size comes first, as in `count_step`.
    """
    from benchmarks import detector

    cfg = detector.config_for(detector.CONFIGS[name], amp=True)
    model = detector.build_ours(cfg, "auto") if is_ours else detector.build_mmdets(cfg)
    model.to("meta").train()
    if is_ours:
        run = detector.training_step(model, cfg, "batched" if name in _BATCHED else "stock")
    else:
        run = detector.mmdets_training_step(model, cfg)
    for number, each in enumerate([(size[0] + 64, size[1] + 64), size], 1):
        data = detector.random_batch(batch, each)
        data = detector.packed(model, data) if name in _BATCHED else data
        with as_on_a_gpu() as counting, _with_mmcv(counting, is_compiled=not is_ours):
            run(number, data)
    return counting


@contextmanager
def _with_mmcv(counting: Counting, is_compiled: bool) -> Iterator[None]:
    """Have mmcv take its paths for CUDA. Each op of a compiled mmcv is one kernel."""
    from mmcv.ops import focal_loss, multi_scale_deform_attn

    def kernel(*arguments: Any, **_: Any) -> None:
        counting.launch("mmcv", [each for each in arguments if isinstance(each, Tensor)])

    def attend(
        value: Tensor, sizes: Tensor, starts: Tensor, places: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        kernel(value, places)
        return value.new_zeros(*places.shape[:2], value.shape[2] * value.shape[3])

    extension = SimpleNamespace(ms_deform_attn_forward=attend, ms_deform_attn_backward=kernel)
    vars(extension).update(sigmoid_focal_loss_forward=kernel, sigmoid_focal_loss_backward=kernel)
    function = multi_scale_deform_attn.MultiScaleDeformableAttnFunction
    with ExitStack() as stack:
        stack.enter_context(patch.object(multi_scale_deform_attn, "IS_CUDA_AVAILABLE", True))
        if is_compiled:
            stack.enter_context(patch.object(function, "apply", function.apply.__wrapped__))
            with_gpu = SimpleNamespace(cuda=SimpleNamespace(is_available=lambda: True))
            stack.enter_context(patch("mmdet.models.losses.focal_loss.torch", with_gpu))
            for module in (focal_loss, multi_scale_deform_attn):
                stack.enter_context(patch.object(module, "ext_module", extension))
        yield


def whole_steps(batch: int, size: tuple[int, int]) -> list[dict[str, Any]]:
    counted = {f"{name}-train": count_whole_step(name, batch, size) for name in _BATCHED}
    for name in _TRANSFORMERS:
        counted[f"{name}-train"] = count_whole_step(name, batch, size)
        counted[f"{name}-train-mmdet"] = count_whole_step(name, batch, size, is_ours=False)
    return [
        dict(case=case, kernels=counting.kernels.total(), waits=counting.waits)
        for case, counting in counted.items()
    ]


def counts_of(name: str, batch: int, size: tuple[int, int], amp: bool) -> Counts:
    """`name` is a peer's, or that of one of our back ends."""
    windows._built.cache_clear()
    model = peers.ours(peers.TINY, name) if name in OURS else peers.BUILDERS[name](peers.TINY)
    counting = count_step(model, batch, size, amp)
    return Counts(counting.kernels.total(), counting.bytes.total(), counting.waits)


def print_json(batch: int, size: tuple[int, int]) -> None:
    print(json.dumps(whole_steps(batch, size), indent=2))


def print_tables(batch: int, size: tuple[int, int], peer: str) -> None:
    print(f"Swin-T's training step at a new size, with batch {batch} at {tuple(size)}.")
    print("These are counts, not timings.\n")
    print("| precision | backbone | kernels | GB read and written | of the peer's | waits |")
    print("|---|---|---|---|---|---|")
    for precision, amp in (("fp32", False), ("fp16 autocast", True)):
        rows = {name: counts_of(name, batch, size, amp) for name in (peer, *OURS)}
        for name, (launches, moved, waits) in rows.items():
            traffic = f"{moved / 1e9:.1f} | {moved / rows[peer].bytes:.2f}"
            print(f"| {precision} | {name} | {launches:,} | {traffic} | {waits} |")
    if peer == "mmdet":
        print("\n| whole step | kernels | waits |\n|---|---|---|")
        for row in whole_steps(batch, size):
            print(f"| {row['case']} | {row['kernels']:,} | {row['waits']} |")
