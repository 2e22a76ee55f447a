"""The backbone's memory, as our share of each peer's."""

import re
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.backbone import Setup, step
from benchmarks.peers import TINY
from benchmarks.timing import seconds

_MIB = 2**20


def saved_bytes(model: nn.Module, images: Tensor) -> int:
    """Each storage that the backward pass holds, once, apart from the weights."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(images)
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(storage.nbytes() for at, storage in storages.items() if at not in weights)


def held_for_backward(setup: Setup) -> dict[str, str]:
    names = ("ours", *setup.rivals)
    return as_row({name: saved_bytes(setup.build(name, TINY), setup.images()) for name in names})


def inference_peak(setup: Setup, size: tuple[int, int]) -> dict[str, str]:
    """A new process for each, since an allocator keeps what an earlier model took."""
    peaks, times = {}, {}
    for name in ("ours", *setup.rivals):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            peaks[name], times[name] = process.submit(_peak, setup, name, size).result()
    row = as_row(peaks)
    return row | {"ours": f"{row['ours']}, {times['ours']:.3g} s"}


def _peak(setup: Setup, name: str, size: tuple[int, int]) -> tuple[int, float]:
    """Bytes beyond the weights and the input, and seconds."""
    model, images = setup.build(name, TINY), setup.images(size)
    step(model, setup.images((64, 64)), False, torch.float32)
    times: list[float] = []
    run = partial(seconds, lambda _: step(model, images, False, torch.float32))
    return growth(lambda: times.append(run()), setup.device), times[0]


def growth(work: Callable[[], object], device: str) -> int:
    """How far the memory in use rises during the work."""
    if device == "cpu":
        Path("/proc/self/clear_refs").write_text("5")  # Linux forgets the earlier peak
    else:
        torch.cuda.reset_peak_memory_stats()
    before = _high_water_mark(device)
    work()
    return _high_water_mark(device) - before


def _high_water_mark(device: str) -> int:
    if device != "cpu":
        return torch.cuda.max_memory_reserved()  # which a CUDA graph's pool counts toward
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def as_row(sizes: Mapping[str, int]) -> dict[str, str]:
    shares = {name: f"{sizes['ours'] / size:.2f} of it" for name, size in sizes.items()}
    return shares | {"ours": f"{sizes['ours'] / _MIB:.0f} MiB"}
