"""A run's loss and AP over time, kept in `last.pth` so that a resumed run's record is whole."""

import csv
from collections import defaultdict
from io import StringIO
from itertools import product
from math import ceil
from pathlib import Path
from typing import Any

from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.runner import Runner

from swin_det.evaluation.coco import BY_CLASS, FIGURES, KINDS
from swin_det.evaluation.tables import set_prefixes, set_suffix
from swin_det.files import replacing
from swin_det.plugin.checkpointer import without_timings
from swin_det.work_folder import EPOCHS

_MAX_POINTS = 40  # each is a mean, so fewer make a smoother curve


class HistoryHook(Hook):
    def __init__(self) -> None:
        # Each maps a curve's name to its [step, value] points.
        self.losses: dict[str, list[list[float]]] = defaultdict(list)
        self.scores: dict[str, list[list[float]]] = defaultdict(list)
        self.curves = dict(losses=self.losses, scores=self.scores)
        self._recent: dict[str, list[Any]] = defaultdict(list)
        self._epochs: dict[int, dict[str, Any]] = {}  # the rows of results.csv
        self._sums: dict[str, Any] = {}  # of this epoch's losses, and of its "steps"
        self._rate = 0.0  # of learning, in the latest step

    def before_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        self._rate = next(iter(runner.optim_wrapper.get_lr().values()))[0]

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        losses, step = _without_stages(outputs), runner.iter + 1
        for name, value in losses.items():
            self._recent[name].append(value)
        for name, value in (losses | dict(steps=1)).items():
            self._sums[name] = self._sums.get(name, 0) + value
        is_last = self.is_last_train_iter(runner)
        if step % ceil(runner.max_iters / _MAX_POINTS) == 0 or is_last:
            for name, values in self._recent.items():
                self.losses[name].append([step, float(sum(values)) / len(values)])
            self._recent.clear()
        if step % len(runner.train_dataloader) == 0 or is_last:
            steps = self._sums.pop("steps")
            means = {name: float(total) / steps for name, total in self._sums.items()}
            self._sums = {}
            self._update_row(runner, step, dict(step=step, lr=self._rate) | means)

    def after_val_epoch(self, runner: Runner, metrics: dict[str, Any] | None = None) -> None:
        scores = without_timings(metrics or {})
        prefixes = set_prefixes(scores)
        for prefix, (kind, title), figure in product(prefixes, KINDS.items(), ("mAP", "mAP_50")):
            if (value := scores.get(f"{prefix}{kind}_{figure}")) is not None:
                points = self.scores[f"{title} {FIGURES[figure]}{set_suffix(prefix, prefixes)}"]
                # A resumed run repeats its latest validation.
                points[:] = [*(p for p in points if p[0] != runner.iter), [runner.iter, value]]
        overall = {key: value for key, value in scores.items() if BY_CLASS not in key}
        self._update_row(runner, runner.iter, overall)

    def _update_row(self, runner: Runner, step: int, cells: dict[str, Any]) -> None:
        epoch = ceil(step / len(runner.train_dataloader))
        self._epochs.setdefault(epoch, dict(epoch=epoch, step=step)).update(cells)
        _write_table(list(self._epochs.values()), Path(runner.work_dir, EPOCHS))

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if "optimizer" in checkpoint:
            checkpoint["history"] = self.curves | dict(epochs=self._epochs, sums=self._sums)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if runner.plan.resumes and (history := checkpoint.get("history")):
            self.losses.update(history["losses"])
            self.scores.update(history["scores"])
            self._epochs, self._sums = history.get("epochs", {}), history.get("sums", {})


def _without_stages(outputs: dict[str, Any]) -> dict[str, Any]:
    """A cascade's or a decoder's "s0.loss_cls" and "s1.loss_cls" add up to "loss_cls"."""
    losses: dict[str, Any] = {}
    for key, value in outputs.items():
        if (name := key.rpartition(".")[2]).startswith("loss"):
            losses[name] = losses.get(name, 0) + value.detach().float()
    return losses


@master_only
def _write_table(rows: list[dict[str, Any]], path: Path) -> None:
    table = csv.DictWriter(text := StringIO(), list({key: 0 for row in rows for key in row}))
    table.writeheader()
    for row in rows:
        table.writerow({k: f"{v:.5g}" if isinstance(v, float) else v for k, v in row.items()})
    with replacing(path) as file:
        file.write(text.getvalue().encode())
