"""Train a detector."""

import json
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine.dist import barrier

from swin_det.config.apply import apply
from swin_det.config.loading import default_work_dir, load_config, require_keys
from swin_det.config.reading import read_training_data
from swin_det.config.resolve import resolve
from swin_det.config.saved import testing_config
from swin_det.config.settings import Origin
from swin_det.config.trained import read_detector
from swin_det.constants import BEST, LAST, LOGGERS, METRICS
from swin_det.data.labels.source import DataFlag, DataSource, source_of
from swin_det.engine.outcome import Outcome, facts_of, save_results
from swin_det.engine.process import lock_work_dir, running_on, this_machine
from swin_det.engine.runner import SwinDetRunner
from swin_det.errors import InputError, import_extra
from swin_det.evaluation.coco import Metrics
from swin_det.evaluation.matches import find_mistakes
from swin_det.evaluation.tables import headlines
from swin_det.plugin.checkpointer import Best, Checkpointer
from swin_det.plugin.metric import evaluation_of
from swin_det.run_spec import RunSpec
from swin_det.weights.checkpoint import Checkpoint, plain


def train(
    config: str | Path,
    *,
    data: DataFlag = None,
    train_file: str | Path | None = None,
    val_file: str | Path | None = None,
    images: str | Path | None = None,
    val_images: str | Path | None = None,
    skip_missing: bool = False,
    epochs: int | None = None,
    image_size: tuple[int, int] | None = None,
    tile: int | None = None,
    no_flip: bool = False,
    batch_size: int | None = None,
    accumulate: int | None = None,
    seed: int | None = None,
    work_dir: str | Path | None = None,
    resume: bool | str | Path = False,
    start_from: str | Path | None = None,
    amp: bool | None = None,
    execution: str = "auto",
    auto_scale_lr: bool = False,
    log: str | Sequence[str] = (),
    tensorboard: bool = False,
    scorer: str | None = None,
    max_detections: int | None = None,
    device: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    launcher: str = "none",
) -> Metrics:
    """Train a detector, as `swin-det train` does.

    An argument that is left out keeps the config's setting. The random generators, the start method
    of processes and OpenCV's threads are left as they were found.

    Args:
        config: A config file, or the name of a shipped config.
        data: A folder of labelled images, or a list of folders to join. It sets the classes.
        train_file: The labels to train on, if they are not found in `data`.
        val_file: The labels to validate on. With none, a fifth of the images are held out.
        images: The folder of the images, if it is not found from the labels.
        val_images: The folder of the validation images, if it is not `images`.
        skip_missing: Whether to leave out labelled images whose file is absent.
        epochs: The length of the run. The learning rate schedule is scaled to it.
        image_size: The long and the short side to test at. Training sizes scale with it.
        tile: The side of the crops to train on, and of the tiles to validate in, for large images.
        no_flip: Whether never to mirror images, for classes that tell left from right.
        batch_size: The images in each step of each process.
        accumulate: The number of batches whose gradients make one update.
        seed: The random seed. Default: a new one, which is logged.
        work_dir: The folder for checkpoints and results. Default: under `work_dirs/`.
        resume: `True` to continue from the work folder's `last.pth`, or a file to continue from.
        start_from: A trained detector to start from, as a file or a published name (`--from`).
        amp: Whether to use mixed precision, which is bf16 where the device has it, and else fp16.
            Default: on a GPU, for the shipped Faster, Mask and Cascade R-CNN configs.
        execution: How a step runs. `"stock"` is mmdet's own heads, `"batched"` the step of fixed
            shapes, `"graphed"` that step in CUDA graphs, and `"auto"` the fastest that is possible.
        auto_scale_lr: Whether to scale the learning rate by the total batch size over the recipe's.
        log: Further loggers, of `"tensorboard"`, `"wandb"` and `"mlflow"`.
        tensorboard: The same as `log="tensorboard"`.
        scorer: What computes AP: `"pycocotools"`, the default, or `"hotcoco"`.
        max_detections: The most objects to keep and to score in one image.
        device: Where to run, such as `"cpu"` or `"cuda:1"`. Default: a CUDA GPU, else the CPU.
        cfg_options: Config entries to set after all other arguments, by dotted key.
        launcher: What started a distributed run: `"pytorch"` (torchrun), `"slurm"` or `"mpi"`.

    Returns:
        The metrics of the last validation, under keys such as `"coco/bbox_mAP"`.

    Raises:
        InputError: If an argument, the config or the data is wrong.
        RunError: If the run fails, for example for lack of memory.

    Example:
        >>> scores = train("mask_rcnn_swin_t_lite", data="my_photos", epochs=1, work_dir="run")
        >>> box_ap = scores["coco/bbox_mAP"]
    """
    source = source_of(
        data, DataSource(None, train_file, val_file, images, val_images, skip_missing)
    )
    flags = RunSpec.of_flags(
        cfg_options,
        epochs=epochs,
        image_size=image_size,
        tile=tile,
        no_flip=no_flip,
        batch_size=batch_size,
        accumulate=accumulate,
        seed=seed,
        started_from=None if start_from is None else str(start_from),
        amp=amp,
        no_amp=amp is False,
        execution=None if execution == "auto" else execution,
        auto_scale_lr=auto_scale_lr,
        log=_loggers(log, tensorboard) or None,
        scorer=scorer,
        max_detections=max_detections,
    )
    with running_on(device, launcher) as held:
        cfg = load_config(config)
        require_keys(cfg, "train_dataloader", "train_cfg", "optim_wrapper")
        # mmengine's own entries for where a run lies and what it starts from
        stated = apply(
            cfg, RunSpec(overrides=flags.overrides.only("work_dir", "resume", "load_from"))
        )
        folder, load_from = default_work_dir(stated), stated.get("load_from")
        if work_dir:
            folder = Path(work_dir).expanduser()
        if is_locked := folder.is_dir():  # a new folder is made only once the input proves valid
            held.enter_context(lock_work_dir(folder, launcher))

        resumed, wants_to_resume = None, resume or stated.get("resume")
        if not isinstance(resume, bool):
            resumed = Checkpointer.find_resumed(folder, resume)
        elif wants_to_resume:
            resumed = Checkpointer.find_resumed(folder, None if resume else load_from)
        run_data = read_training_data(cfg, flags, source, resumed.spec if resumed else None)
        if not work_dir:
            source.keep_out(folder)
        checkpoint = resumed
        if resumed is None and (first := start_from or load_from):
            checkpoint = read_detector(first, with_stuff=True)

        flags = replace(flags, work_dir=folder, launcher=launcher, resume=resumed is not None)
        flags = replace(flags, data_folders=source.folders)
        spec, notes = resolve(cfg, flags, run_data, checkpoint, this_machine(launcher))
        if wants_to_resume and resumed is None:
            notes.warn(f"There is no {LAST} in {folder} to resume; starting afresh.")
        if not is_locked:
            held.enter_context(lock_work_dir(folder, launcher))
        runner = SwinDetRunner.prepare(cfg, spec, run_data, checkpoint, notes)
        del run_data, checkpoint, resumed  # they can take gigabytes; the runner has what it needs
        runner.train()
        return _report(runner)


def _loggers(log: str | Sequence[str], tensorboard: bool) -> tuple[str, ...]:
    names = [log] if isinstance(log, str) else list(log)
    if tensorboard:
        names.append("tensorboard")
    for name in names:
        if name not in LOGGERS:
            raise InputError(f"--log takes {', '.join(LOGGERS)}, not {name!r}.")
        import_extra(name, name)
    return tuple(names)


def _report(runner: SwinDetRunner) -> Outcome:
    outcome, evaluation, folder = Outcome(), None, Path(runner.work_dir)
    if runner.val_loop is not None:
        barrier()
        evaluation = evaluation_of(runner.val_evaluator)
        if (folder / METRICS).exists():
            outcome.update(json.loads((folder / METRICS).read_bytes()))
    name = BEST if runner.best else LAST
    best = runner.best or Best(runner.iter, outcome, evaluation)
    config = plain(runner.cfg.to_dict())
    summary, breakdown = [_describe(name, best, runner.max_iters)], None
    command = _predict_command(runner, folder / name, config)
    if best.evaluation is not None:
        origin = Origin(name, config, runner.spec, runner.seed, is_best=name == BEST)
        lines, breakdown = save_results(folder, best.evaluation, facts_of(runner, origin))
        mistakes = find_mistakes(best.evaluation)
        summary += [*lines, mistakes.advice]
        if mistakes.confusion.trace():
            command += ["--score", str(mistakes.threshold)]
    if "language_model" not in runner.cfg.model:  # `predict` takes no text prompt
        summary.append(f"Next: {shlex.join(command)}")
    outcome.summary = summary
    runner.notes.info(
        f"The scores are those of {name}, at step {best.step} with seed {runner.seed}."
    )
    runner.write_report(best.evaluation, best.metrics, summary, breakdown)
    return outcome


def _describe(name: str, best: Best, steps: int) -> str:
    line = f"{name} is from step {best.step} of {steps}"
    if scores := "; ".join(text + suffix for suffix, text in headlines(best.metrics)):
        line += f": {scores}"
    if best.step != steps:
        line += f". The scores in {METRICS} are those of {LAST}"
    return f"{line}."


def _predict_command(runner: SwinDetRunner, checkpoint: Path, config: dict[str, Any]) -> list[str]:
    arguments = ["predict", str(checkpoint), "PHOTOS", "--out", "found"]
    try:
        testing_config(Checkpoint(str(checkpoint), {}, dict(cfg_dict=config), {}))
    except InputError:  # custom parts are built only from a config that the user gives
        arguments += ["--config", str(runner.config_file)]
        main = getattr(sys.modules["__main__"], "__spec__", None)
        if main and main.name == "swin_det.__main__":  # they may be found only in this folder
            return [sys.executable, "-m", "swin_det", *arguments]
    return ["swin-det", *arguments]
