"""Kill a small run at random moments, and count exact resumes: python -m benchmarks.kills"""

import os
import random
import signal
import sys
import time
from multiprocessing import get_context
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from swin_det.data.shapes import write_shapes
from swin_det.engine.train import train

_KILLS = 20
_WORKERS = {"train_dataloader.num_workers": 1, "train_cfg.val_interval": 1}


def _train(data: Path, folder: Path) -> None:
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    torch.set_num_threads(1)
    train(
        "demo",
        data=data,
        epochs=3,
        batch_size=2,
        seed=0,
        work_dir=folder,
        resume=True,
        cfg_options=_WORKERS,
    )


def _start(data: Path, folder: Path) -> BaseProcess:
    process = get_context("fork").Process(target=_train, args=(data, folder))
    process.start()
    return process


def _wait_for(pattern: str, folder: Path, process: BaseProcess) -> None:
    while process.is_alive() and not any(folder.glob(pattern)):
        time.sleep(0.001)


def _weights(folder: Path) -> list[bytes]:
    files = [torch.load(folder / name, weights_only=True) for name in ("last.pth", "best.pth")]
    return [weight.numpy().tobytes() for file in files for weight in file["state_dict"].values()]


def main(root: Path) -> None:
    data, chance = root / "data", random.Random(0)
    write_shapes(data, train_images=6, val_images=2)
    process = _start(data, root / "unbroken")
    _wait_for("*.py", root / "unbroken", process)  # the config, written as the run is set up
    began = time.time()
    process.join()
    seconds = (root / "unbroken/last.pth").stat().st_mtime - began

    exact = in_a_write = 0
    for number in range(_KILLS):
        folder, aims_at_a_write = root / str(number), number % 3 == 0
        process = _start(data, folder)
        _wait_for("*.py", folder, process)
        time.sleep(chance.uniform(0, seconds * (0.7 if aims_at_a_write else 1)))
        if aims_at_a_write:
            _wait_for("*.pth.*.partial", folder, process)
        assert process.pid is not None
        os.killpg(process.pid, signal.SIGKILL)
        process.join()
        left = sorted(path.name for path in folder.glob("*.pth*"))
        _start(data, folder).join()
        is_exact = process.exitcode == -signal.SIGKILL and _weights(folder) == _weights(
            root / "unbroken"
        )
        exact += is_exact
        in_a_write += any(name.endswith(".partial") for name in left)
        print(f"kill {number + 1}: left {left}; exact: {is_exact}", flush=True)
    print(f"{exact} of {_KILLS} resumed to the same weights; {in_a_write} were killed in a write.")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
