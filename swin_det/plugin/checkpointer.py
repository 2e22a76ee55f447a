"""A run's checkpoints: `last.pth`, `best.pth`, the extra files that a config asks for, resuming."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import dropwhile
from os.path import expanduser
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.dist import broadcast, is_main_process, master_only
from mmengine.hooks import CheckpointHook, Hook
from mmengine.runner import Runner
from torch.optim import Optimizer

from swin_det.choices import RunRecord
from swin_det.errors import InputError
from swin_det.evaluation.coco import Evaluation
from swin_det.files import replacing
from swin_det.plugin.background import BackgroundWriter
from swin_det.plugin.loading import load_every_weight, unwrapped
from swin_det.plugin.metric import evaluation_of
from swin_det.plugin.param_groups import equal_groups, merge_groups
from swin_det.plugin.resuming import cannot_resume, require_same_run
from swin_det.weights.checkpoint import (
    RUN_KEY,
    THRESHOLD_KEY,
    Checkpoint,
    plain,
    read_checkpoint,
    write_checkpoint,
)
from swin_det.work_folder import (
    BEST,
    EXTRA_CHECKPOINTS,
    LAST,
    LAST_POINTER,
    WorkFolder,
    write_metrics,
)

from mmdet.registry import HOOKS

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
        extra_files: Options of `CheckpointHook`, whose numbered and best files are then kept too.
            `best.pth` follows the first metric in its `save_best`, or else the first that
            validation gives: for COCO, box AP.
    """

    priority = "VERY_LOW"  # after the schedulers have stepped

    def __init__(
        self,
        interval: int = 1,
        by_epoch: bool = True,
        extra_files: Mapping[str, Any] | None = None,
    ) -> None:
        # It decides when they are due, and `save_extra` writes them. It acts first at each point,
        # so that `last.pth` records which files it keeps.
        self._extra = _mmengines_hook(extra_files) if extra_files else Hook()
        save_best, rule = "auto", "greater"
        if getattr(self._extra, "save_best", None):
            save_best, rule = self._extra.key_indicators[0], self._extra.rules[0] or "greater"
        self.interval, self.by_epoch, self.save_best = interval, by_epoch, save_best
        self._sign = 1 if rule == "greater" else -1
        self.best: Best | None = None  # on the first process
        self._record: RunRecord | None = None  # mmengine's own runner has none
        self._resumed_from: Path | None = None  # nor does it tell this
        self._saved_step: int | None = None  # None outside a training run
        self._is_due = False
        self._writer = BackgroundWriter()

    @staticmethod
    def find_resumed(work_dir: WorkFolder, source: str | Path | None = None) -> Checkpoint | None:
        """Read the checkpoint to go on from: `source`, or else the folder's, if it has one."""
        if source is None:
            source = work_dir / LAST
            if not source.exists():
                return None
        checkpoint = read_checkpoint(expanduser(source))  # noqa: PTH111 (a Path would mangle a URL)
        if checkpoint.progress is None:
            raise cannot_resume(checkpoint, f"has no training state; only a {LAST} can be resumed")
        return checkpoint

    def begin(self, runner: Runner, record: RunRecord, resumed: Checkpoint | None) -> None:
        """Take the choices to save with the weights, and refuse to resume another run."""
        self._record = record
        if resumed is not None:
            require_same_run(runner, record, resumed)
            self._resumed_from = Path(resumed.source).resolve()

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        """Let mmengine's own runner resume one of our runs, whose optimizer's groups are merged."""
        optimizer = getattr(runner.optim_wrapper, "optimizer", None)
        if self._record is None and runner.cfg.get("resume") and isinstance(optimizer, Optimizer):
            saved = checkpoint.get("optimizer", {}).get("param_groups", ())
            if len(saved) == len(equal_groups(optimizer)):
                merge_groups(optimizer)

    def before_train(self, runner: Runner) -> None:
        self._extra.before_train(runner)
        self._saved_step = runner.iter
        if self._record is None:  # our own runner does so, also where this is not its hook
            self.take_over_folder(runner)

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
    def take_over_folder(self, runner: Runner, other_files: Sequence[str] = ()) -> None:
        """Go on with the folder's run, or set it aside with any files that match `other_files`."""
        folder = WorkFolder(Path(runner.work_dir))
        if not (runner.iter and self._resumed_from in (None, (folder / LAST).resolve())):
            has_extras = any(isinstance(h, CheckpointHook) for h in (self._extra, *runner.hooks))
            folder.set_run_aside([*other_files, *(EXTRA_CHECKPOINTS if has_extras else ())])
        elif (folder / BEST).exists():
            meta = read_checkpoint(folder / BEST).meta
            self.best = Best(meta["iter"], meta["metrics"])
            write_metrics(meta["metrics"], folder.path)

    @master_only
    def _keep_if_best(self, runner: Runner, metrics: dict[str, Any]) -> None:
        if not metrics:
            return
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
            WorkFolder(Path(runner.work_dir)).set_results_aside(with_test=True)
            self._save(runner, contents, Path(runner.work_dir, BEST))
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
        if self._record is None or any(map(is_users_own, later_hooks)):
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
        if self._record is not None:
            meta[RUN_KEY] = self._record.to_saved()
        return dict(meta=meta, state_dict=unwrapped(runner.model).state_dict())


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
    mistakes = evaluation.mistakes if evaluation else None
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
        with replacing(path.with_name(LAST_POINTER)) as file:
            file.write(str(path).encode())
    elif path.name == BEST:
        write_metrics(contents["meta"]["metrics"], path.parent)
    runner.logger.info(f"Saved {path}")


def is_users_own(hook: Hook) -> bool:
    return type(hook).__module__.partition(".")[0] not in ("mmengine", "mmdet", "swin_det")
