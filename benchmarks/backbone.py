"""The backbone's speed."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import peers
from benchmarks.timing import Run, in_turn, seconds, speed_up
from swin_det.ops import matmul


@dataclass(frozen=True)
class Setup:
    device: str
    batch: int
    size: tuple[int, int]
    rounds: int
    attention: str
    execution: str
    rivals: list[str]

    def images(self, size: tuple[int, int] | None = None) -> Tensor:
        return torch.randn(self.batch, 3, *(size or self.size), device=self.device)

    def build(self, name: str, shape: peers.Shape) -> nn.Module:
        is_ours = name == "ours"
        model = peers.ours(shape, self.attention) if is_ours else peers.BUILDERS[name](shape)
        return model.to(self.device)


def step(model: nn.Module, images: Tensor, train: bool, dtype: torch.dtype) -> None:
    model.train(train)
    model.zero_grad()
    autocast = torch.autocast(images.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)
    with torch.set_grad_enabled(train), autocast:
        outputs = model(images)
    if train:
        torch.autograd.backward(list(outputs), [output.detach() for output in outputs])


def at_one_size(
    setup: Setup, shape: peers.Shape, train: bool, dtype: torch.dtype
) -> dict[str, str]:
    images = setup.images()
    times = _compare(setup, shape, lambda model, _: step(model, images, train, dtype))
    rate = _operations(shape, images) * (3 if train else 1) / median(times["ours"])
    return as_row(times) | {"of matmul rate": f"{rate / _matmul_rate(setup.device, dtype):.0%}"}


def at_changing_sizes(setup: Setup, train: bool) -> dict[str, str]:
    """Each round draws new sides, so caches miss. timm takes only multiples of the patch."""

    def run(model: nn.Module, number: int) -> None:
        draw = random.Random(number)
        height, width = (draw.randint(side * 3 // 5, side) // 4 * 4 for side in setup.size)
        step(model, setup.images((height, width)), train, torch.float32)

    return as_row(_compare(setup, peers.TINY, run))


def as_row(times: Mapping[str, list[float]]) -> dict[str, str]:
    ratios = {name: speed_up(times["ours"], times[name]) for name in times if name != "ours"}
    return {"ours": f"{median(times['ours']):.3g} s"} | ratios


def _compare(
    setup: Setup, shape: peers.Shape, run: Callable[[nn.Module, int], None]
) -> dict[str, list[float]]:
    rivals = [name for name in setup.rivals if shape.version == 1 or "mmdet" not in name]
    runs: dict[str, Run] = {
        name: partial(run, setup.build(name, shape)) for name in ("ours", *rivals)
    }
    return in_turn(runs, setup.rounds)


def _operations(shape: peers.Shape, images: Tensor) -> int:
    """Floating-point operations in a forward pass's products; padding counts in attention only."""
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        peers.ours(shape, "reference")(images.to("meta"))
    return counter.get_total_flops()


def _matmul_rate(device: str, dtype: torch.dtype) -> float:
    """The best of torch's default product and ours, on large square matrices."""
    side = 2048 if device == "cpu" else 8192
    square = torch.randn(side, side, device=device, dtype=dtype)
    runs: list[Run] = [lambda _: square @ square, lambda _: matmul.linear(square, square)]
    return 2 * side**3 / min(seconds(run) for run in runs * 10)
