"""What a training run has to say at its end."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from swin_det.evaluation.matches import find_mistakes
from swin_det.evaluation.tables import headlines
from swin_det.plugin.checkpoint_hook import LAST, Best


class Outcome(dict[str, float | None]):
    """The last validation's metrics."""

    summary: Sequence[str] = ()  # on the checkpoint to use, and how


def summarize(checkpoint: Path, best: Best, steps: int) -> list[str]:
    scores = "; ".join(text + name for name, text in headlines(best.metrics))
    lines = [f"{checkpoint.name} is from step {best.step} of {steps}{': ' * bool(scores)}{scores}."]
    if best.step != steps:
        lines[0] += f" The scores in metrics.json are those of {LAST}."
    command = ["swin-det", "predict", str(checkpoint), "PHOTOS", "--out", "found"]
    if best.evaluation is not None:
        lines.append((mistakes := find_mistakes(best.evaluation)).advice)
        command += ["--score", str(mistakes.threshold)] * bool(mistakes.confusion.trace())
    return [*lines, f"Next: {shlex.join(command)}"]
