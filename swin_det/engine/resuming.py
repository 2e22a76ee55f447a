"""Choose the checkpoint that a run continues from, and refuse one of another run."""

from collections.abc import Iterator
from os.path import expanduser
from pathlib import Path
from typing import Any

from mmengine.config import Config

from swin_det.data.identity import Identity
from swin_det.engine.notes import Notes
from swin_det.engine.runner import SwinDetRunner
from swin_det.errors import InputError, some_of
from swin_det.plugin.checkpoint_hook import LAST
from swin_det.plugin.detectors import plain_name
from swin_det.weights.checkpoint import Checkpoint, plain, read_checkpoint

# These change speed, memory or predictions, but not what is learnt.
_FREE_TO_CHANGE = {"with_cp", "attention", "init_cfg", "test_cfg", "_scope_"}


def checkpoint_to_resume(cfg: Config, resume: bool | str | Path, notes: Notes) -> Checkpoint | None:
    if not (resume or cfg.get("resume")):
        return None
    if not isinstance(resume, bool):
        source = expanduser(resume)  # noqa: PTH111 (a Path would mangle a URL)
    elif not resume and cfg.get("load_from"):
        source = cfg.load_from  # the config itself says resume=True and names it, as in mmengine
    elif not Path(source := str(Path(cfg.work_dir, LAST))).exists():
        notes.warn(f"There is no {LAST} in {cfg.work_dir} to resume; starting afresh.")
        return None
    return read_checkpoint(source)


def restore_seed(cfg: Config, checkpoint: Checkpoint, notes: Notes) -> None:
    """Before the runner is built, as the order of the data follows from it."""
    if checkpoint.progress is None:
        raise _refusal(cfg, f"has no training state; only a {LAST} can be resumed")
    seed = checkpoint.progress.seed
    if (cfg.get("randomness") or {}).get("seed") not in (None, seed):
        notes.warn(f"The run continues with the checkpoint's seed, {seed}.")
    cfg.merge_from_dict({"randomness.seed": seed})


def check_resumable(runner: SwinDetRunner, checkpoint: Checkpoint) -> None:
    """The saved optimizer and schedule would silently override new settings."""
    cfg, progress, saved = runner.cfg, checkpoint.progress, dict(checkpoint.config)
    assert progress is not None
    now, classes = plain(cfg.to_dict()), checkpoint.classes or ()
    if classes != tuple(runner.train_dataloader.dataset.metainfo["classes"]):
        raise _refusal(cfg, f"was trained on other classes ({some_of(map(repr, classes))})")
    if changes := list(_differences(saved["model"], now["model"], "model")):
        raise _refusal(cfg, f"is of another model: {some_of(changes)}")
    for unit in ("epochs", "iters"):
        if (length := saved["train_cfg"].get(f"max_{unit}")) != now["train_cfg"].get(f"max_{unit}"):
            raise _refusal(cfg, f"is from a run of {length} {unit}; resume with those")

    if (tile := checkpoint.choices.tile) != cfg.get("tile"):
        raise _refusal(cfg, f"was trained with {f'--tile {tile}' if tile else 'no --tile'}")
    steps, saved_steps = len(runner.train_dataloader), progress.steps_per_epoch
    if "max_epochs" in now["train_cfg"] and saved_steps != steps:
        raise _refusal(
            cfg,
            f"has {saved_steps} steps an epoch, and this run {steps}; resume with the same data, "
            "--batch-size and number of processes",
        )
    _check_data(runner, checkpoint)
    for settings in (saved, now):
        settings["optim_wrapper"] = {"accumulative_counts": 1} | settings["optim_wrapper"]
    recipe = ("optimizer", "paramwise_cfg", "accumulative_counts")
    before, after = ({k: s["optim_wrapper"].get(k) for k in recipe} for s in (saved, now))
    changes = list(_differences(before, after, "optim_wrapper"))
    schedules = [settings.get("param_scheduler") for settings in (saved, now)]
    changes += _differences(schedules[0], schedules[1], "param_scheduler")
    if changes:
        raise _refusal(cfg, f"has another recipe: {some_of(changes)}")
    if (size := saved.get("image_size")) != now.get("image_size"):
        runner.logger.warning(f"--image-size changes from {size} to {now.get('image_size')}.")


def _check_data(runner: SwinDetRunner, checkpoint: Checkpoint) -> None:
    cfg, saved = runner.cfg, checkpoint.choices
    # Checkpoints without the newer choices still have the batch size of one process.
    batch = (checkpoint.config.get("train_dataloader") or {}).get(
        "batch_size", 1
    ) * runner.world_size
    if (batch := saved.total_batch_size or batch) != cfg.total_batch_size:
        reason = f"has a total batch size of {batch}, and this run {cfg.total_batch_size}"
        raise _refusal(cfg, f"{reason}; resume with the same --batch-size and number of processes")
    if saved.trained_on and cfg.get("trained_on"):
        before, now = Identity(*saved.trained_on), Identity(*cfg.trained_on)
        has_same_images = before.has_same_images(now)
        warning = "Some training labels or images have changed since the run began." * (
            before != now
        )
    else:
        has_same_images = saved.held_out_of in (None, cfg.get("held_out_of"))
        warning = "This checkpoint does not record its images, so they are not checked."
    if not has_same_images:
        raise _refusal(cfg, "was trained on other images; resume with the same data")
    if warning:
        runner.logger.warning(warning)


def _differences(saved: Any, now: Any, key: str) -> Iterator[str]:
    if isinstance(saved, dict) and isinstance(now, dict):
        for name in sorted((saved.keys() | now.keys()) - _FREE_TO_CHANGE, key=str):
            yield from _differences(saved.get(name), now.get(name), f"{key}.{name}")
    elif all(isinstance(each, list | tuple) for each in (saved, now)) and len(saved) == len(now):
        for index, pair in enumerate(zip(saved, now, strict=True)):
            yield from _differences(*pair, f"{key}.{index}")
    elif saved != now and not (key == "model.type" and plain_name(saved) == plain_name(now)):
        is_short = len(f"{saved}{now}") < 60
        yield f"{key} was {saved!r} and is {now!r}" if is_short else f"{key} differs"


def _refusal(cfg: Config, reason: str) -> InputError:
    return InputError(
        f"{cfg.load_from} {reason}. To start a new run from its weights, leave out --resume and "
        f"use --from {cfg.load_from}"
    )
