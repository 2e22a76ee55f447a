"""Time contenders in turn, so that a machine's drift falls on all alike."""

from collections.abc import Callable, Mapping
from statistics import median
from time import perf_counter

import torch

Run = Callable[[int], object]  # takes the number of the round

_SHORTEST_SAMPLE = 0.2  # seconds; quicker runs are repeated
_GPU_WARM_UPS = 3  # its first calls compile kernels and capture graphs


def seconds(run: Run, round_number: int = 0, repeats: int = 1) -> float:
    _wait_for_gpu()
    start = perf_counter()
    for repeat in range(repeats):
        run(round_number * repeats + repeat)
    _wait_for_gpu()
    return (perf_counter() - start) / repeats


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def in_turn(runs: Mapping[str, Run], rounds: int) -> dict[str, list[float]]:
    """Each one's seconds in each round, after a warm-up. The order rotates."""
    names = list(runs)
    warm_up = min(seconds(run) for run in runs.values())
    for _ in range(_GPU_WARM_UPS if torch.cuda.is_initialized() else 0):
        warm_up = min(seconds(run) for run in runs.values())
    repeats = max(round(_SHORTEST_SAMPLE / warm_up), 1)
    times: dict[str, list[float]] = {name: [] for name in names}
    for number in range(1, rounds + 1):
        turn = number % len(names)
        for name in names[turn:] + names[:turn]:
            times[name].append(seconds(runs[name], number, repeats))
    return times


def speed_up(ours: list[float], theirs: list[float]) -> str:
    """The median and the range of the rounds' ratios."""
    ratios = [their / our for our, their in zip(ours, theirs, strict=True)]
    return f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
