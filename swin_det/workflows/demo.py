"""Generate a small data set, train on it from scratch, score, and draw."""

from pathlib import Path

from swin_det.data.shapes import write_shapes
from swin_det.plugin.checkpoint_hook import LAST
from swin_det.scoring.coco import Metrics
from swin_det.workflows.config import SHIPPED, blaming
from swin_det.workflows.evaluate import evaluate
from swin_det.workflows.train import train

PICTURES = "predictions"
_TRAIN_IMAGES, _VAL_IMAGES = 320, 40


def demo(work_dir: Path, epochs: int | None = None, seed: int = 0) -> Metrics:
    """Return the metrics on pictures that the model did not train on."""
    config, data = SHIPPED / "demo.py", work_dir / "shapes"
    with blaming(f"Cannot write the demo's data to {data}"):
        write_shapes(data, _TRAIN_IMAGES, _VAL_IMAGES, seed)
    train(config, data=data, epochs=epochs, seed=seed, work_dir=work_dir)
    return evaluate(
        config, work_dir / LAST, data=data, work_dir=work_dir / "test", show_dir=work_dir / PICTURES
    )
