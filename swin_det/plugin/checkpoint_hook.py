"""Keep `last.pth`, `best.pth` and `metrics.json` in the work folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

from mmengine.dist import is_main_process, master_only
from mmengine.hooks import CheckpointHook, Hook
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner

from swin_det.errors import InputError
from swin_det.evaluation.coco import Evaluation
from swin_det.evaluation.matches import find_mistakes
from swin_det.files import replacing
from swin_det.plugin.metric import evaluation_of
from swin_det.weights.checkpoint import THRESHOLD_KEY, plain, read_checkpoint, write_checkpoint

from mmdet.registry import HOOKS

LAST, BEST, METRICS, EPOCHS = "last.pth", "best.pth", "metrics.json", "results.csv"
_NUMBERED = ("epoch_*.pth", "iter_*.pth", "best_*.pth")
_KEPT_FILES = ("best_score", "best_ckpt", "keep_ckpt_ids")  # what `CheckpointHook` notes of them


@master_only
def write_metrics(metrics: Mapping[str, Any], work_dir: str | Path) -> None:
    with replacing(Path(work_dir, METRICS)) as file:
        file.write(json.dumps(without_timings(metrics), indent=2).encode() + b"\n")


def without_timings(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {key: plain(value) for key, value in metrics.items() if key not in ("time", "data_time")}


class Best(NamedTuple):
    step: int
    metrics: dict[str, Any]
    evaluation: Evaluation | None = None  # unless it was scored before the run was resumed


@HOOKS.register_module()
class LastAndBestHook(Hook):
    """Stands in for mmengine's `CheckpointHook`, whose files current torch refuses to load.

    `last.pth` is written every `interval` epochs (steps, without `by_epoch`), before a validation
    and at the end.
    `best.pth` follows the metric `save_best` by `rule`, "greater" or "less". "auto" is the first
    metric, which for COCO is box AP.
    """

    priority = "VERY_LOW"  # after the schedulers have stepped

    def __init__(
        self,
        interval: int = 1,
        by_epoch: bool = True,
        save_best: str = "auto",
        rule: str = "greater",
    ) -> None:
        if rule not in ("greater", "less"):
            raise InputError(f"rule={rule!r}: must be 'greater' or 'less'.")
        self._sign = 1 if rule == "greater" else -1
        self.interval = interval
        self.by_epoch = by_epoch
        self.save_best = save_best
        self.best: Best | None = None  # on the first process
        self._saved_step: int | None = None  # None outside a training run
        self._is_due = False

    def before_train(self, runner: Runner) -> None:
        self._saved_step = runner.iter
        self._take_over_folder(runner)

    @master_only
    def _take_over_folder(self, runner: Runner) -> None:
        folder = Path(runner.work_dir)
        resumed_from = runner.message_hub.get_info("resumed_from")
        # mmengine's own runner does not say which file it resumed from.
        resumed_here = resumed_from is None or Path(resumed_from) == (folder / LAST).resolve()
        if not (runner.iter and resumed_here):
            _set_earlier_run_aside(runner)
        elif (folder / BEST).exists():
            meta = read_checkpoint(folder / BEST).meta
            self.best = Best(meta["iter"], meta["metrics"])

    def after_train_epoch(self, runner: Runner) -> None:
        due = self.every_n_epochs(runner, self.interval) or self.is_last_train_epoch(runner)
        if self.by_epoch and due:
            self.save_last(runner, runner.epoch + 1, runner.iter)

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        due = self.every_n_train_iters(runner, self.interval) or self.is_last_train_iter(runner)
        self._is_due |= due and not self.by_epoch
        if self._is_due and runner.optim_wrapper.should_update():
            self.save_last(runner, runner.epoch, runner.iter + 1)

    def before_val(self, runner: Runner) -> None:
        """Validation is long, and may itself be stopped or run out of memory."""
        if self._saved_step not in (None, runner.iter) and runner.optim_wrapper.should_update():
            self.save_last(runner, runner.epoch, runner.iter)

    def save_last(self, runner: Runner, epoch: int, step: int) -> None:
        """Call in every process."""
        _require_sound_weights(runner, step)
        _write_last(runner, epoch, step)
        self._saved_step, self._is_due = step, False

    @master_only
    def after_val_epoch(self, runner: Runner, metrics: dict[str, float] | None = None) -> None:
        metrics = without_timings(metrics or {})
        if self._saved_step is None or not metrics:
            return
        write_metrics(metrics, runner.work_dir)
        key = next(iter(metrics)) if self.save_best == "auto" else self.save_best
        if key not in metrics:
            raise InputError(f"save_best={key!r} is not one of the metrics: {', '.join(metrics)}.")
        # With nothing to score, as when no validation image has a label, the latest is kept.
        best = self.best.metrics.get(key) if self.best else None
        is_best = best is None or (
            metrics[key] is not None and self._sign * (metrics[key] - best) > 0
        )
        is_final, evaluation = runner.iter == runner.max_iters, evaluation_of(runner.val_evaluator)
        chosen = _chosen_threshold(evaluation) if is_best or is_final else {}
        if is_best:
            self.best = Best(runner.iter, metrics, evaluation)
            contents = _model_contents(runner, runner.epoch, runner.iter, metrics=metrics, **chosen)
            _save(runner, contents, Path(runner.work_dir, BEST))
        if is_final and chosen:  # it was written before its threshold was known
            _write_last(runner, runner.epoch, runner.iter, **chosen)


def save_numbered(runner: Runner, path: Path, epoch: int, step: int, parts: set[str]) -> None:
    """For mmengine's `CheckpointHook`. `parts` may name "optimizer" and "param_schedulers". Call in
    every process."""
    _require_sound_weights(runner, step)
    if is_main_process():
        state = {k: v for k, v in _training_state(runner).items() if k in {*parts, "message_hub"}}
        _save(runner, _model_contents(runner, epoch, step) | state, path)


def _require_sound_weights(runner: Runner, step: int) -> None:
    if guard := getattr(runner.train_loop, "guard", None):
        guard.require_finite_loss(step)


def _set_earlier_run_aside(runner: Runner) -> None:
    folder = Path(runner.work_dir)
    if not ((folder / LAST).exists() or (folder / BEST).exists()):
        return
    earlier = Path(mkdtemp(prefix=f"before_{runner.timestamp}_", dir=folder))
    earlier.chmod(folder.stat().st_mode)
    names = [LAST, BEST, METRICS, EPOCHS]
    if any(isinstance(hook, CheckpointHook) for hook in runner.hooks):  # it would write over them
        names += [file.name for kind in _NUMBERED for file in folder.glob(kind)]
    for name in names:
        if (folder / name).exists():
            (folder / name).rename(earlier / name)
    runner.logger.warning(f"This is a new run; the earlier one's checkpoints are now in {earlier}.")


def _config_text(runner: Runner) -> str:
    """Formatting it takes seconds, so use the copy that the runner made as it started."""
    return runner.message_hub.get_info("cfg") or runner.cfg.pretty_text


def _chosen_threshold(evaluation: Evaluation | None) -> dict[str, float]:
    mistakes = find_mistakes(evaluation) if evaluation else None
    return {THRESHOLD_KEY: mistakes.threshold} if mistakes and mistakes.confusion.trace() else {}


def _model_contents(runner: Runner, epoch: int, step: int, **meta: Any) -> dict[str, Any]:
    meta |= dict(
        epoch=epoch,
        iter=step,
        steps_per_epoch=len(runner.train_dataloader),
        seed=runner.seed,
        dataset_meta=runner.train_dataloader.dataset.metainfo,
        cfg=_config_text(runner),  # where mmdet's tools look
        cfg_dict=runner.cfg.to_dict(),  # the same as data: reading it runs no code
    )
    model = runner.model.module if is_model_wrapper(runner.model) else runner.model
    return dict(meta=meta, state_dict=model.state_dict())


def _training_state(runner: Runner) -> dict[str, Any]:
    noted = {k: v for k, v in runner.message_hub.runtime_info.items() if k.startswith(_KEPT_FILES)}
    return dict(
        optimizer=runner.optim_wrapper.state_dict(),
        param_schedulers=[scheduler.state_dict() for scheduler in runner.param_schedulers or []],
        # `Runner.resume` requires the entry; mmengine adds objects that only serve logs.
        message_hub=dict(
            log_scalars={}, runtime_info=noted, resumed_keys=dict.fromkeys(noted, True)
        ),
    )


@master_only
def _write_last(runner: Runner, epoch: int, step: int, **meta: Any) -> None:
    path = Path(runner.work_dir, LAST)
    _save(runner, _model_contents(runner, epoch, step, **meta) | _training_state(runner), path)
    # mmengine's own runner finds the file to resume from through this one.
    with replacing(path.with_name("last_checkpoint")) as file:
        file.write(str(path).encode())


def _save(runner: Runner, contents: dict[str, Any], path: Path) -> None:
    runner.call_hook("before_save_checkpoint", checkpoint=contents)
    write_checkpoint(contents, path)
    runner.logger.info(f"Saved {path}")
