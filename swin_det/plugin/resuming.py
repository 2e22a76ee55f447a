"""Refuse to resume another run, whose saved optimizer and schedule would override new settings."""

from collections.abc import Iterator
from typing import Any

from mmengine.runner import Runner

from swin_det.choices import RunRecord
from swin_det.errors import InputError, some_of
from swin_det.plugin.detectors import plain_name
from swin_det.weights.checkpoint import Checkpoint, plain

# These change speed, memory or predictions, but not what is learnt.
_FREE_TO_CHANGE = {"with_cp", "attention", "init_cfg", "test_cfg", "_scope_", "fused"}


def require_same_run(runner: Runner, record: RunRecord, checkpoint: Checkpoint) -> None:
    if reason := next(_reasons_to_refuse(runner, record, checkpoint), None):
        raise cannot_resume(checkpoint, reason)
    if not (checkpoint.record.trained_on and record.trained_on):
        runner.logger.warning(
            "This checkpoint does not record its images, so they are not checked."
        )
    elif checkpoint.record.trained_on != record.trained_on:
        runner.logger.warning("Some training labels or images have changed since the run began.")


def cannot_resume(checkpoint: Checkpoint, reason: str) -> InputError:
    return InputError(
        f"{checkpoint.source} {reason}. To start a new run from its weights, leave out --resume "
        f"and use --from {checkpoint.source}"
    )


def _reasons_to_refuse(runner: Runner, record: RunRecord, checkpoint: Checkpoint) -> Iterator[str]:
    assert checkpoint.progress is not None
    saved, before, now = checkpoint.record, checkpoint.config, plain(runner.cfg.to_dict())
    classes = checkpoint.classes or ()
    if classes != tuple(runner.train_dataloader.dataset.metainfo["classes"]):
        yield f"was trained on other classes ({some_of(map(repr, classes))})"
    if changes := list(_differences(before["model"], now["model"], "model")):
        yield f"is of another model: {some_of(changes)}"
    for unit in ("epochs", "iters"):
        if (length := before["train_cfg"].get(f"max_{unit}")) != now["train_cfg"].get(
            f"max_{unit}"
        ):
            yield f"is from a run of {length} {unit}; resume with those"
    if saved.tile != record.tile:
        yield (
            f"was trained with --tile {saved.tile}" if saved.tile else "was trained with no --tile"
        )
    if saved.no_flip != record.no_flip:
        yield f"was trained {'with' if saved.no_flip else 'without'} --no-flip"

    steps, saved_steps = len(runner.train_dataloader), checkpoint.progress.steps_per_epoch
    if "max_epochs" in now["train_cfg"] and saved_steps != steps:
        yield (
            f"has {saved_steps} steps an epoch, and this run {steps}; resume with the same data, "
            "--batch-size and number of processes"
        )
    # The earliest checkpoints have only the batch size of one process.
    each = (before.get("train_dataloader") or {}).get("batch_size", 1)
    if (batch := saved.total_batch_size or each * runner.world_size) != record.total_batch_size:
        yield (
            f"has a total batch size of {batch}, and this run {record.total_batch_size}; resume "
            "with the same --batch-size and number of processes"
        )
    if not _has_same_images(saved, record):
        yield "was trained on other images; resume with the same data"
    if changes := list(_differences(_recipe(before), _recipe(now), "")):
        yield f"has another recipe: {some_of(changes)}"


def _has_same_images(saved: RunRecord, record: RunRecord) -> bool:
    if saved.trained_on and record.trained_on:
        return saved.trained_on.has_same_images(record.trained_on)
    return saved.hold_out is None or saved.hold_out == record.hold_out


def _recipe(config: dict[str, Any]) -> dict[str, Any]:
    wrapper = {"accumulative_counts": 1} | config["optim_wrapper"]
    kept = {key: wrapper.get(key) for key in ("optimizer", "paramwise_cfg", "accumulative_counts")}
    return dict(optim_wrapper=kept, param_scheduler=config.get("param_scheduler"))


def _differences(saved: Any, now: Any, key: str) -> Iterator[str]:
    if isinstance(saved, dict) and isinstance(now, dict):
        for name in sorted((saved.keys() | now.keys()) - _FREE_TO_CHANGE, key=str):
            yield from _differences(saved.get(name), now.get(name), f"{key}.{name}".lstrip("."))
    elif all(isinstance(each, list | tuple) for each in (saved, now)) and len(saved) == len(now):
        for index, pair in enumerate(zip(saved, now, strict=True)):
            yield from _differences(*pair, f"{key}.{index}")
    elif saved != now and not (key == "model.type" and plain_name(saved) == plain_name(now)):
        is_short = len(f"{saved}{now}") < 60
        yield f"{key} was {saved!r} and is {now!r}" if is_short else f"{key} differs"
