"""Generate a small data set, train on it from scratch, score, and draw."""

from pathlib import Path
from typing import Any

from swin_det.commands.evaluate import evaluate
from swin_det.constants import CONFIGS
from swin_det.data.shapes import write_shapes
from swin_det.engine.train import train
from swin_det.evaluation.coco import Metrics
from swin_det.files import writing_to
from swin_det.work_folder import BEST

PICTURES = "predictions"
_TRAIN_IMAGES, _VAL_IMAGES = 320, 40


def demo(work_dir: Path, epochs: int | None = None, seed: int = 0) -> Metrics:
    """Return the metrics on images that the model did not train on."""
    work_dir = work_dir.expanduser()
    config, data = CONFIGS / "demo.py", work_dir / "shapes"
    with writing_to(data):
        write_shapes(data, _TRAIN_IMAGES, _VAL_IMAGES, seed + 1)
    train(config, data=data, epochs=epochs, seed=seed, work_dir=work_dir)
    folders: dict[str, Any] = dict(work_dir=work_dir / "test", show_dir=work_dir / PICTURES)
    return evaluate(work_dir / BEST, data=data, **folders)
