"""What a run does to its process: the device, the work folder's lock, and settings to put back."""

import multiprocessing
import os
import random
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress

import cv2
import numpy as np
import torch
from mmengine.device import utils as mmengine_device

from swin_det.config.runtime import Machine
from swin_det.devices import choose_device
from swin_det.errors import InputError
from swin_det.inference.overlap import cores_at_hand
from swin_det.work_folder import WorkFolder

# Each launcher's variables for a process's rank, and for their number
_VARIABLES = dict(
    pytorch=("RANK", "WORLD_SIZE"),
    slurm=("SLURM_PROCID", "SLURM_NTASKS"),
    mpi=("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
)


def rank_and_count(launcher: str) -> tuple[int, int]:
    """Return this process's rank and the number of processes, before they have met."""
    rank, count = _VARIABLES.get(launcher, ("", ""))
    return int(os.environ.get(rank, 0)), int(os.environ.get(count, 1))


def this_machine(launcher: str) -> Machine:
    each = cores_at_hand() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return Machine(mmengine_device.get_device(), rank_and_count(launcher)[1], each)


def lock_work_dir(folder: WorkFolder, launcher: str) -> AbstractContextManager[None]:
    return folder.locked() if rank_and_count(launcher)[0] == 0 else nullcontext()


def _device_for(name: str | torch.device, launcher: str) -> torch.device:
    """Trying "cuda" would open a context on GPU 0 in every process, before each has its own GPU."""
    is_gpu = re.fullmatch(r"cuda(:\d+)?", str(name)) and torch.cuda.is_available()
    if is_gpu and launcher != "none":
        return torch.device(name)
    return choose_device(name)


def describe_device() -> str:
    if (kind := mmengine_device.get_device()) == "cuda":
        return f"Device: cuda ({torch.cuda.get_device_name()})."
    if kind != "cpu":
        return f"Device: {kind}."
    text = f"Device: cpu (threads: {torch.get_num_threads()})."
    if shutil.which("nvidia-smi") and not torch.cuda.is_available():
        cause = "finds no GPU" if torch.version.cuda else "is built without CUDA"
        text += f" An NVIDIA driver is installed, but this torch {cause}."
    return text


@contextmanager
def running_on(name: str | torch.device | None, launcher: str) -> Iterator[ExitStack]:
    """Yield a stack that is closed with the run. mmengine takes its device from one global, and
    sets the start method, OpenCV's threads and the random generators for good."""
    kind = mmengine_device.get_device()
    with ExitStack() as stack:
        if name is not None:
            kind = (device := _device_for(name, launcher)).type
            if kind == "mps":
                raise InputError("mmengine's data structures fail on mps. Use --device cpu.")
            if device.index is not None and launcher != "none":
                raise InputError(f"A launcher gives each process its GPU; use --device {kind}.")
            if kind == "cuda" and device.index is not None:
                stack.enter_context(torch.cuda.device(device))
        stack.callback(setattr, mmengine_device, "DEVICE", mmengine_device.DEVICE)
        mmengine_device.DEVICE = "cpu" if kind == "mps" else kind

        start_method = multiprocessing.get_start_method(allow_none=True)
        stack.callback(multiprocessing.set_start_method, start_method, force=True)
        stack.callback(cv2.setNumThreads, cv2.getNumThreads())
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        stack.callback(torch.use_deterministic_algorithms, is_deterministic)
        for flag in ("benchmark", "deterministic"):
            stack.callback(setattr, torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if kind == "cuda" and launcher == "none":
            stack.callback(_restore_gpu_generator, torch.cuda.get_rng_state())
        np.random.seed()  # mmengine draws a missing seed from it
        yield stack


def _restore_gpu_generator(state: torch.Tensor) -> None:
    with suppress(RuntimeError):  # on a GPU that has failed, it would hide the run's own error
        torch.cuda.set_rng_state(state)
