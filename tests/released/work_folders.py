"""The stopped work folders of a release, and the results that it gets from them.

This uses the public interface alone. To record a release, put its configs in a folder, and run at
its commit:

python -m tests.released.work_folders FOLDER
"""

import json
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
import torch
from mmengine.hooks import DistSamplerSeedHook
from PIL import Image

from swin_det import Detector, evaluate
from swin_det.cli.main import main
from swin_det.data.shapes import write_shapes

# By name: the config, the data, and the other flags of `train`.
RUNS = {
    "held_out": ("mask_rcnn.py", "12_bit", "--epochs 60 --image-size 96 96"),
    "tiled": ("mask_rcnn.py", "8_bit", "--epochs 11 --tile 96 --from held_out/best.pth"),
    "lite": ("lite.py", "8_bit", "--accumulate 2"),
}
STEPS_LEFT = 3
FINISHED = "held_out"  # the run whose exported file and final results are kept too


def train_command(name):
    config, data, flags = RUNS[name]
    return ["train", config, "--data", data, "--work-dir", name, "--seed=0", *flags.split()]


def first_image(name):
    return min(Path(RUNS[name][1]).glob("*/*.png"))


def scored(name, with_config):
    """What `test` gives for `best.pth`: its metrics, and its detections' scores."""
    config, data, _ = RUNS[name]
    options = {"test_evaluator.outfile_prefix": "test/found"}
    metrics = evaluate(
        config if with_config else None,
        f"{name}/best.pth",
        data=data,
        work_dir="test",
        cfg_options=options,
    )
    detections = json.loads(Path("test/found.bbox.json").read_text())
    return dict(metrics=metrics, scores=[item["score"] for item in detections])


def predicted(model, image):
    found = Detector.load(model).predict(image, score=0.05)
    areas = found.masks.sum((1, 2))
    return dict(boxes=found.boxes.tolist(), scores=found.scores.tolist(), areas=areas.tolist())


def exported(name):
    assert main(["export", f"{name}/best.pth", f"{name}.onnx", "--part", "end-to-end"]) == 0
    return predicted(f"{name}.onnx", first_image(name))


def resumed(name):
    """The losses of the steps that were left, and the scores at the end."""
    losses = []
    cv2.setUseOptimized(False)  # with AVX-512, its colour jitter rounds another way
    try:
        with _after_each_step(lambda runner, outputs: losses.append(outputs["loss"].item())):
            assert main([*train_command(name), "--resume"]) == 0
    finally:
        cv2.setUseOptimized(True)
    weights = torch.load(f"{name}/last.pth")["state_dict"]
    return dict(
        losses=losses,
        metrics=evaluate(f"{name}/last.pth", data=RUNS[name][1], work_dir="test"),
        weight_norms=[weight.norm().item() for weight in weights.values()],
    )


def _after_each_step(action):
    def hook(self, runner, batch_idx, data_batch, outputs):
        action(runner, outputs)

    return patch.object(DistSamplerSeedHook, "after_train_iter", hook)


def _write_data():
    """Kept with the work folders, as a run recognises its images by their bytes."""
    write_shapes(Path("8_bit"), train_images=5, val_images=2)
    Path("12_bit/images").mkdir(parents=True)
    shutil.copy("8_bit/annotations/instances_train.json", "12_bit/result.json")
    for file in Path("8_bit").glob("*/*.png"):
        image = Image.open(file).quantize(16).convert("RGB")  # small files
        image.save(file)
        if file.parent.name == "train":
            values = np.asarray(image.convert("L")) * np.uint16(16) + 7
            Image.fromarray(values).save(Path("12_bit/images", file.name))


def _stop_near_the_end(runner, outputs):
    if runner.iter + 1 == runner.max_iters - STEPS_LEFT:
        os.kill(os.getpid(), signal.SIGTERM)


def record():
    _write_data()
    expected = {}
    for name in RUNS:
        with _after_each_step(_stop_near_the_end):
            assert main(train_command(name)) == 128 + signal.SIGTERM
        stopped = {file: Path(name, file).read_bytes() for file in ("last.pth", "best.pth")}
        expected[name] = dict(
            test=scored(name, with_config=False),
            predict=predicted(f"{name}/best.pth", first_image(name)),
            export=exported(name),
            resume=resumed(name),
        )
        if name == FINISHED:
            Path("finished").mkdir()
            for file in ("best.pth", "metrics.json", "scores.json"):
                shutil.copy(Path(name, file), "finished")
        else:
            Path(f"{name}.onnx").unlink()
        shutil.rmtree(name)
        Path(name).mkdir()
        for file, contents in stopped.items():
            Path(name, file).write_bytes(contents)
    shutil.rmtree("test")
    Path("expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    record()
