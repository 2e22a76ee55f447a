"""Run the GPU's tests, the main job and the timings, and print one table.

Each part has a process and a time limit of its own, so one that fails or hangs hides no other.
"""

import os
import subprocess
import sys
from argparse import ArgumentParser
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import NamedTuple

import torch

from swin_det.data.shapes import write_shapes

_SECONDS = 470  # for all parts. What one does not use is left to the later ones.
_TESTS = (
    "tests/batched tests/ops/test_kernels.py tests/ops/test_deformable.py "
    "tests/ops/test_backends.py tests/models/test_fused.py tests/engine/test_graphs.py "
    "tests/inference/test_batched.py"
)
_NEEDS_NO_GPU = "not sm_80 and not inductor and not thousand"


class Part(NamedTuple):
    name: str
    arguments: list[str]  # of `python -m`
    seconds: int  # its share of the time
    goal: str = ""


def parts(folder: Path) -> list[Part]:
    def timing(name: str, case: str, batch: int, goal: str) -> Part:
        options = f"benchmarks {case} --batch {batch} --rounds 3 --peers mmdet"
        return Part(f"{name}, against mmdet", options.split(), 35, goal)

    train = ["swin_det", "train", "mask_rcnn_swin_t", "--data", str(folder), "--epochs", "2"]
    train += ["--work-dir", str(folder / "run"), "--seed", "0", "--image-size", "512", "512"]
    train += ["--cfg-options", "model.backbone.init_cfg=None"]  # so that nothing is downloaded
    predict = ["swin_det", "predict", str(folder / "run/last.pth"), str(folder / "train")]
    tests = ["pytest", "-q", *_TESTS.split(), "-k", _NEEDS_NO_GPU]
    return [
        Part("Train and validate Mask R-CNN", train, 65),
        Part("Predict with it", [*predict, "--out", str(folder / "found")], 30),
        timing("Mask R-CNN's training step", "mask-rcnn-train-amp", 2, "5x"),
        timing("Its peak memory", "mask-rcnn-train-amp-peak", 2, "at most 1"),
        timing("Cascade's training step", "cascade-train-amp", 2, "4x"),
        timing("Lite's training step", "lite-train-amp", 2, "4x"),
        timing("Mask R-CNN's inference", "mask-rcnn-infer", 1, "5x"),
        timing("DINO's training step", "dino-train-amp", 2, "2.5x"),
        timing("Mask2Former's training step", "mask2former-train-amp", 2, "2.5x"),
        Part("Tests", tests + ["-n", "4"] * bool(find_spec("xdist")), 130, "all pass"),
    ]


def run(part: Part, seconds: float) -> tuple[bool, str]:
    """Return whether the part succeeded, and its result. Its output goes to standard error."""
    command, environment = [sys.executable, "-m", *part.arguments], dict(SWIN_DET_TEST_GPU="1")
    try:
        ended = subprocess.run(
            command, capture_output=True, text=True, timeout=seconds, env=os.environ | environment
        )
    except subprocess.TimeoutExpired as error:
        print((error.stdout or b"").decode(errors="replace"), file=sys.stderr, flush=True)
        return False, f"stopped after {seconds:.0f} s"
    print(ended.stdout, ended.stderr, sep="", file=sys.stderr, flush=True)
    last = ended.stdout.strip().rpartition("\n")[2]
    if ended.returncode:
        cause = last if part.arguments[0] == "pytest" else ended.stderr.strip().rpartition("\n")[2]
        return False, f"failed: {cause}"
    if "goes on without CUDA graphs" in ended.stdout + ended.stderr:
        return False, "ran, but its CUDA graphs failed"
    if part.arguments[0] == "benchmarks":
        _, _, ours, ratio, *_ = (cell.strip() for cell in last.split("|"))
        return True, f"{ratio}, {ours}"
    return True, "ran" if "train" in part.arguments else last


def check(chosen: list[Part]) -> bool:
    """Run the parts, print the table, and return whether all succeeded."""
    rows, start, is_sound = [], perf_counter(), True
    for number, part in enumerate(chosen):
        print(f"== {part.name}", file=sys.stderr, flush=True)
        begun = perf_counter()
        # A part may take half of what is kept for the later ones.
        kept = sum(later.seconds for later in chosen[number + 1 :]) / 2
        succeeded, result = run(part, max(_SECONDS - (begun - start) - kept, 1))
        rows.append(f"| {part.name} | {result} | {part.goal} | {perf_counter() - begun:.0f} |")
        is_sound &= succeeded
    print("| Part | Result | Goal | Seconds |", "|---|---|---|---|", *rows, sep="\n")
    return is_sound


def main() -> None:
    ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__).parse_args()
    if not torch.cuda.is_available():
        sys.exit("There is no CUDA GPU.")
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}", flush=True)
    with TemporaryDirectory() as folder:
        write_shapes(Path(folder), train_images=64, val_images=16)
        sys.exit(0 if check(parts(Path(folder))) else 1)


if __name__ == "__main__":
    main()
