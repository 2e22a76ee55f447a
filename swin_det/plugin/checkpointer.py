"""A run's checkpoints: `last.pth`, `best.pth`, the extra files that a config asks for, resuming."""

import json
from collections.abc import Mapping
from functools import partial
from itertools import dropwhile
from os.path import expanduser
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

from mmengine.dist import broadcast, is_main_process, master_only
from mmengine.hooks import CheckpointHook, Hook
from mmengine.runner import Runner
from torch.optim import Optimizer

from swin_det.constants import BEST, DETECTIONS, EPOCHS, LAST, METRICS, MISTAKES, SCORES
from swin_det.errors import InputError
from swin_det.evaluation.coco import Evaluation
from swin_det.evaluation.matches import find_mistakes
from swin_det.files import replacing
from swin_det.plugin.background import BackgroundWriter
from swin_det.plugin.loading import load_every_weight, unwrapped
from swin_det.plugin.metric import evaluation_of
from swin_det.plugin.param_groups import equal_groups, merge_groups
from swin_det.plugin.resuming import cannot_resume, require_same_run
from swin_det.run_spec import RunSpec
from swin_det.weights.checkpoint import (
    RUN_KEY,
    THRESHOLD_KEY,
    Checkpoint,
    plain,
    read_checkpoint,
    write_checkpoint,
)

from mmdet.registry import HOOKS

_RESULTS_OF_BEST = (DETECTIONS, MISTAKES, SCORES)
_EXTRA_FILES = ("epoch_*.pth", "iter_*.pth", "best_*.pth")
_NOTES_ON_EXTRA_FILES = ("best_score", "best_ckpt", "keep_ckpt_ids")  # in the message hub


class Best(NamedTuple):
    step: int
    metrics: dict[str, Any]
    evaluation: Evaluation | None = None  # unless it was scored before the run was resumed


@HOOKS.register_module(name="LastAndBestHook")
class Checkpointer(Hook):
    """Stands in for mmengine's `CheckpointHook`, whose files current torch refuses to load.

    Args:
        interval: `last.pth` is written this often, and also before a validation and at the end.
        by_epoch: Whether `interval` counts epochs, and not steps.
        save_best: The metric that `best.pth` follows. "auto" is the first: for COCO, box AP.
        rule: Whether a "greater" or a "less" value of it is better.
        extra_files: Options of `CheckpointHook`, whose numbered and best files are then kept too.
            `best.pth` follows the first metric in its `save_best`, if it has one.
    """

    priority = "VERY_LOW"  # after the schedulers have stepped

    def __init__(
        self,
        interval: int = 1,
        by_epoch: bool = True,
        save_best: str = "auto",
        rule: str = "greater",
        extra_files: Mapping[str, Any] | None = None,
    ) -> None:
        if rule not in ("greater", "less"):
            raise InputError(f"rule={rule!r}: must be 'greater' or 'less'.")
        # It decides when they are due, and `save_extra` writes them. It acts first at each point,
        # so that `last.pth` records which files it keeps.
        self._extra = _mmengines_hook(extra_files) if extra_files else Hook()
        if getattr(self._extra, "save_best", None):
            save_best, rule = self._extra.key_indicators[0], self._extra.rules[0] or "greater"
        self.interval, self.by_epoch, self.save_best = interval, by_epoch, save_best
        self._sign = 1 if rule == "greater" else -1
        self.best: Best | None = None  # on the first process
        self._spec: RunSpec | None = None  # mmengine's own runner has none
        self._resumed_from: Path | None = None  # nor does it tell this
        self._saved_step: int | None = None  # None outside a training run
        self._is_due = False
        self._writer = BackgroundWriter()

    @staticmethod
    def find_resumed(work_dir: Path, source: str | Path | None = None) -> Checkpoint | None:
        """Read the checkpoint to go on from: `source`, or else the folder's, if it has one."""
        if source is None:
            source = work_dir / LAST
            if not source.exists():
                return None
        checkpoint = read_checkpoint(expanduser(source))  # noqa: PTH111 (a Path would mangle a URL)
        if checkpoint.progress is None:
            raise cannot_resume(checkpoint, f"has no training state; only a {LAST} can be resumed")
        return checkpoint

    def begin(self, runner: Runner, spec: RunSpec, resumed: Checkpoint | None) -> None:
        """Take the choices to save with the weights, and refuse to resume another run."""
        self._spec = spec
        if resumed is not None:
            require_same_run(runner, spec, resumed)
            self._resumed_from = Path(resumed.source).resolve()

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        """Let mmengine's own runner resume one of our runs, whose optimizer's groups are merged."""
        optimizer = getattr(runner.optim_wrapper, "optimizer", None)
        if self._spec is None and runner.cfg.get("resume") and isinstance(optimizer, Optimizer):
            saved = checkpoint.get("optimizer", {}).get("param_groups", ())
            if len(saved) == len(equal_groups(optimizer)):
                merge_groups(optimizer)

    def before_train(self, runner: Runner) -> None:
        self._extra.before_train(runner)
        self._saved_step = runner.iter
        self._take_over_folder(runner)

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        self._writer.raise_if_failed()
        self._extra.after_train_iter(runner, *args, **kwargs)
        due = self.every_n_train_iters(runner, self.interval) or self.is_last_train_iter(runner)
        self._is_due |= due and not self.by_epoch
        if self._is_due and runner.optim_wrapper.should_update():
            self.save_last(runner, runner.epoch, runner.iter + 1)

    def after_train_epoch(self, runner: Runner) -> None:
        self._extra.after_train_epoch(runner)
        due = self.every_n_epochs(runner, self.interval) or self.is_last_train_epoch(runner)
        if self.by_epoch and due:
            self.save_last(runner, runner.epoch + 1, runner.iter)

    def before_val(self, runner: Runner) -> None:
        """Save first, as validation is long, and may itself be stopped or run out of memory."""
        if self._saved_step not in (None, runner.iter) and runner.optim_wrapper.should_update():
            self.save_last(runner, runner.epoch, runner.iter)

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float] | None = None) -> None:
        if self._saved_step is not None:
            self._extra.after_val_epoch(runner, metrics)
            self._keep_if_best(runner, without_timings(metrics or {}))

    def after_train(self, runner: Runner) -> None:
        self._extra.after_train(runner)

    def finish_writing(self) -> None:
        """Wait until every checkpoint is on disk."""
        self._writer.finish()

    def save_last(self, runner: Runner, epoch: int, step: int) -> None:
        """Write `last.pth`, unless a config's own hook has taken over. Call in every process."""
        if self._saved_step is not None:
            _require_sound_weights(runner, step)
            self._write_last(runner, epoch, step)
            self._saved_step, self._is_due = step, False

    def save_extra(
        self, runner: Runner, path: Path, epoch: int, step: int, parts: set[str]
    ) -> None:
        """Write a file that one of mmengine's hooks asks for. `parts` may name "optimizer" and
        "param_schedulers". Call in every process."""
        _require_sound_weights(runner, step)
        if is_main_process():
            state = {
                k: v for k, v in _training_state(runner).items() if k in {*parts, "message_hub"}
            }
            self._save(runner, self._model_contents(runner, epoch, step) | state, path)
            self.finish_writing()  # mmengine's hook goes on to remove, rename or publish files

    def load_best(self, runner: Runner) -> None:
        """Put the weights of `best.pth` into the model. Call in every process."""
        model = unwrapped(runner.model)
        if is_main_process():  # other machines may not see the file
            load_every_weight(model, read_checkpoint(Path(runner.work_dir, BEST)))
        for weight in model.state_dict().values():
            broadcast(weight)

    @master_only
    def _take_over_folder(self, runner: Runner) -> None:
        folder = Path(runner.work_dir)
        if not (runner.iter and self._resumed_from in (None, (folder / LAST).resolve())):
            self._set_earlier_run_aside(runner)
        elif (folder / BEST).exists():
            meta = read_checkpoint(folder / BEST).meta
            self.best = Best(meta["iter"], meta["metrics"])

    def _set_earlier_run_aside(self, runner: Runner) -> None:
        folder = Path(runner.work_dir)
        if not ((folder / LAST).exists() or (folder / BEST).exists()):
            return
        earlier = Path(mkdtemp(prefix=f"before_{runner.timestamp}_", dir=folder))
        earlier.chmod(folder.stat().st_mode)
        names = [LAST, BEST, METRICS, EPOCHS, *_RESULTS_OF_BEST]
        if any(isinstance(hook, CheckpointHook) for hook in (self._extra, *runner.hooks)):
            names += [file.name for kind in _EXTRA_FILES for file in folder.glob(kind)]
        for name in names:
            if (folder / name).exists():
                (folder / name).rename(earlier / name)
        runner.logger.warning(
            f"This is a new run; the earlier one's checkpoints are now in {earlier}."
        )

    @master_only
    def _keep_if_best(self, runner: Runner, metrics: dict[str, Any]) -> None:
        if not metrics:
            return
        write_metrics(metrics, runner.work_dir)
        key = next(iter(metrics)) if self.save_best == "auto" else self.save_best
        if key not in metrics:
            raise InputError(f"save_best={key!r} is not one of the metrics: {', '.join(metrics)}.")
        # With nothing to score, as when no validation image has a label, the latest is kept.
        best, value = self.best.metrics.get(key) if self.best else None, metrics[key]
        is_best = best is None or (value is not None and self._sign * (value - best) > 0)
        is_final, evaluation = runner.iter == runner.max_iters, evaluation_of(runner.val_evaluator)
        threshold = _chosen_threshold(evaluation) if is_best or is_final else {}
        if is_best:
            self.best = Best(runner.iter, metrics, evaluation)
            meta = dict(metrics=metrics, **threshold)
            contents = self._model_contents(runner, runner.epoch, runner.iter, **meta)
            self._save(runner, contents, Path(runner.work_dir, BEST))
            for name in _RESULTS_OF_BEST:  # a run that had ended, and goes on, has the old one's
                Path(runner.work_dir, name).unlink(missing_ok=True)
        if is_final and threshold:  # `last.pth` was written before its threshold was known
            self._write_last(runner, runner.epoch, runner.iter, **threshold)

    @master_only
    def _write_last(self, runner: Runner, epoch: int, step: int, **meta: Any) -> None:
        contents = self._model_contents(runner, epoch, step, **meta) | _training_state(runner)
        self._save(runner, contents, Path(runner.work_dir, LAST))

    def _save(self, runner: Runner, contents: dict[str, Any], path: Path) -> None:
        """Write a copy in the background, unless something may want the file at once."""
        runner.call_hook("before_save_checkpoint", checkpoint=contents)
        later_hooks = dropwhile(lambda hook: hook is not self, runner.hooks)
        if self._spec is None or any(map(is_users_own, later_hooks)):
            _write(runner, contents, path)
            return
        self._writer.make_room()
        self._writer.submit(partial(_write, runner, plain(contents, copies=True), path))

    def _model_contents(self, runner: Runner, epoch: int, step: int, **meta: Any) -> dict[str, Any]:
        meta |= dict(
            epoch=epoch,
            iter=step,
            steps_per_epoch=len(runner.train_dataloader),
            seed=runner.seed,
            dataset_meta=runner.train_dataloader.dataset.metainfo,
            # Where mmdet's tools look. Formatting it takes seconds, so use the runner's copy.
            cfg=runner.message_hub.get_info("cfg") or runner.cfg.pretty_text,
            cfg_dict=runner.cfg.to_dict(),  # the same as data: reading it runs no code
        )
        if self._spec is not None:
            meta[RUN_KEY] = self._spec.to_saved()
        return dict(meta=meta, state_dict=unwrapped(runner.model).state_dict())


@master_only
def write_metrics(metrics: Mapping[str, Any], work_dir: str | Path) -> None:
    with replacing(Path(work_dir, METRICS)) as file:
        file.write(json.dumps(without_timings(metrics), indent=2).encode() + b"\n")


def without_timings(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {key: plain(value) for key, value in metrics.items() if key not in ("time", "data_time")}


def _mmengines_hook(options: Mapping[str, Any]) -> CheckpointHook:
    is_remote = "://" in str(options.get("out_dir"))
    if is_remote or options.get("backend_args") or options.get("file_client_args"):
        raise InputError(
            "Checkpoints are written to local folders only. Leave out the checkpoint hook's "
            "backend_args, and give out_dir as a path."
        )
    hook = CheckpointHook(**{"interval": 1, **options})
    if hook.args:
        raise InputError(f"The checkpoint hook has no option {', '.join(hook.args)}.")
    return hook


def _require_sound_weights(runner: Runner, step: int) -> None:
    if guard := getattr(runner.train_loop, "guard", None):
        guard.require_finite_loss(step)


def _chosen_threshold(evaluation: Evaluation | None) -> dict[str, float]:
    mistakes = find_mistakes(evaluation) if evaluation else None
    return {THRESHOLD_KEY: mistakes.threshold} if mistakes and mistakes.confusion.trace() else {}


def _training_state(runner: Runner) -> dict[str, Any]:
    info = runner.message_hub.runtime_info
    noted = {key: value for key, value in info.items() if key.startswith(_NOTES_ON_EXTRA_FILES)}
    return dict(
        optimizer=runner.optim_wrapper.state_dict(),
        param_schedulers=[scheduler.state_dict() for scheduler in runner.param_schedulers or []],
        # `Runner.resume` requires the entry; mmengine adds objects that only serve logs.
        message_hub=dict(
            log_scalars={}, runtime_info=noted, resumed_keys=dict.fromkeys(noted, True)
        ),
    )


def _write(runner: Runner, contents: dict[str, Any], path: Path) -> None:
    write_checkpoint(contents, path)
    if path.name == LAST:  # mmengine's own runner finds the file to resume from through this one
        with replacing(path.with_name("last_checkpoint")) as file:
            file.write(str(path).encode())
    runner.logger.info(f"Saved {path}")


def is_users_own(hook: Hook) -> bool:
    return type(hook).__module__.partition(".")[0] not in ("mmengine", "mmdet", "swin_det")
