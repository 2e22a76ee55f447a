"""A run's loss and AP over time, kept in `last.pth` so that a resumed run's curves are whole."""

from collections import defaultdict
from itertools import product
from math import ceil
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from swin_det.evaluation.coco import FIGURES, KINDS
from swin_det.evaluation.tables import set_prefixes

_MAX_POINTS = 40  # each is a mean, so fewer make a smoother curve


class HistoryHook(Hook):
    def __init__(self) -> None:
        # Each maps a curve's name to its [step, value] points.
        self.losses: dict[str, list[list[float]]] = defaultdict(list)
        self.scores: dict[str, list[list[float]]] = defaultdict(list)
        self.curves = dict(losses=self.losses, scores=self.scores)
        self._recent: dict[str, list[Any]] = defaultdict(list)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        for name, value in outputs.items():
            if name.startswith("loss"):  # a cascade's or a decoder's stages would crowd the chart
                self._recent[name].append(value.detach())
        interval = ceil(runner.max_iters / _MAX_POINTS)
        if self.every_n_train_iters(runner, interval) or self.is_last_train_iter(runner):
            for name, values in self._recent.items():
                self.losses[name].append([runner.iter + 1, float(sum(values)) / len(values)])
            self._recent.clear()

    def after_val_epoch(self, runner: Runner, metrics: dict[str, Any] | None = None) -> None:
        prefixes = set_prefixes(metrics or {})
        for prefix, (kind, title), figure in product(prefixes, KINDS.items(), ("mAP", "mAP_50")):
            if (value := (metrics or {}).get(f"{prefix}{kind}_{figure}")) is not None:
                name = f" ({prefix.rstrip('/')})" * (len(prefixes) > 1)
                self.scores[f"{title} {FIGURES[figure]}{name}"].append([runner.iter, value])

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if "optimizer" in checkpoint:
            checkpoint["history"] = self.curves

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if runner.cfg.get("resume") and "history" in checkpoint:
            self.losses.update(checkpoint["history"]["losses"])
            self.scores.update(checkpoint["history"]["scores"])
