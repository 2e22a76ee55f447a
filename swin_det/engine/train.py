"""Train a detector."""

import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mmengine.dist import all_gather_object, is_main_process

from swin_det.choices import Request
from swin_det.config.checks import require_obeyed
from swin_det.config.classes import takes_prompts
from swin_det.config.loading import load_config, require_keys, stated_in
from swin_det.config_dicts import Overrides
from swin_det.constants import LOGGERS
from swin_det.data.labels.source import DataFlag, DataSource, source_of
from swin_det.engine.process import lock_work_dir, running_on, this_machine
from swin_det.engine.runner import SwinDetRunner
from swin_det.errors import InputError, import_extra
from swin_det.evaluation.coco import Metrics, require_scorer
from swin_det.evaluation.tables import headlines
from swin_det.planning.reading import read_training_data
from swin_det.planning.saved import testing_config
from swin_det.planning.settings import Origin, facts_of
from swin_det.planning.trained import read_detector
from swin_det.planning.training import plan_training
from swin_det.plugin.checkpointer import Checkpointer
from swin_det.prompts import PromptLike, as_prompt
from swin_det.reporting.results import Outcome, Results
from swin_det.weights.checkpoint import Checkpoint, plain
from swin_det.work_folder import BEST, LAST, WorkFolder, weights_digest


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
    no_flip: bool | None = None,
    batch_size: int | None = None,
    accumulate: int | None = None,
    seed: int | None = None,
    work_dir: str | Path | None = None,
    resume: bool | str | Path = False,
    start_from: str | Path | None = None,
    prompt: PromptLike | None = None,
    amp: bool | None = None,
    execution: str = "auto",
    auto_scale_lr: bool = False,
    logger: str | Sequence[str] = (),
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
            0 takes images whole.
        no_flip: Whether never to mirror images. Default: if the classes' names tell left from
            right. `False` (`--flip`) leaves it to the config.
        batch_size: The images in each step of each process.
        accumulate: The number of batches whose gradients make one update.
        seed: The random seed. Default: a new one, which is logged.
        work_dir: The folder for checkpoints and results. Default: under `work_dirs/`.
        resume: `True` to continue from the work folder's `last.pth`, or a file to continue from.
        start_from: A trained detector to start from, as a file or a published name (`--from`).
            Its `image_size`, `tile` and `no_flip` become the defaults.
        prompt: For Grounding DINO, other words for some classes, as in `Detector.load`.
        amp: Whether to use mixed precision, which is bf16 where the device has it, and else fp16.
            Default: on a GPU, for the shipped Faster, Mask and Cascade R-CNN configs.
        execution: How a step runs. `"stock"` is mmdet's own heads, `"batched"` the step of fixed
            shapes, `"graphed"` that step in CUDA graphs, and `"auto"` the fastest that is possible.
        auto_scale_lr: Whether to scale the learning rate by the total batch size over the recipe's.
        logger: Further loggers, of `"tensorboard"`, `"wandb"` and `"mlflow"`.
        scorer: `"pycocotools"` or `"hotcoco"`, to have that library compute the same figures.
        max_detections: The most objects to keep and to score in one image.
        device: Where to run, such as `"cpu"` or `"cuda:1"`. Default: a CUDA GPU, else the CPU.
        cfg_options: Config entries to set after all other arguments, by dotted key.
        launcher: What started a distributed run: `"pytorch"` (torchrun), `"slurm"` or `"mpi"`.

    Returns:
        The validation metrics of `best.pth`, under keys such as `"coco/bbox_mAP"`.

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
    require_scorer(scorer)
    request = Request(
        epochs=epochs,
        image_size=image_size,
        tile=tile,
        no_flip=no_flip,
        batch_size=batch_size,
        accumulate=accumulate,
        seed=seed,
        started_from=None if start_from is None else str(start_from),
        prompt=as_prompt(prompt),
        amp=amp,
        execution=execution,
        auto_scale_lr=auto_scale_lr,
        loggers=_loggers(logger),
        scorer=scorer,
        max_detections=max_detections,
        overrides=Overrides(dict(cfg_options or {})),
        launcher=launcher,
    )
    with running_on(device, launcher) as held:
        cfg = load_config(config)
        require_keys(cfg, "train_dataloader", "train_cfg", "optim_wrapper")
        # mmengine's own entries for where a run lies and what it starts from
        stated = partial(stated_in, cfg, request.overrides)
        path = work_dir or stated("work_dir") or Path("work_dirs", Path(cfg.filename).stem)
        folder, load_from = WorkFolder(Path(path).expanduser()), stated("load_from")
        if is_locked := folder.path.is_dir():  # a new one is made only once the input proves valid
            held.enter_context(lock_work_dir(folder, launcher))

        resumed, wants_to_resume = None, resume or stated("resume")
        if not isinstance(resume, bool):
            resumed = Checkpointer.find_resumed(folder, resume)
        elif wants_to_resume:
            resumed = Checkpointer.find_resumed(folder, None if resume else load_from)
        require_obeyed(cfg, request.overrides, ("train", "val"), bool(resumed))
        checkpoint = resumed
        if resumed is None and (first := start_from or load_from):
            if source:
                source.for_training()  # before a download, as it may be wrong
            checkpoint = read_detector(first, with_stuff=True)
        run_data = read_training_data(cfg, request, source, checkpoint, bool(resumed))
        if not work_dir:
            source.keep_out(folder.path)

        machine = this_machine(launcher)
        plan, notes = plan_training(cfg, request, run_data, checkpoint, bool(resumed), machine)
        if wants_to_resume and resumed is None:
            notes.warn(f"There is no {LAST} in {folder.path} to resume; starting afresh.")
        if not is_locked:
            held.enter_context(lock_work_dir(folder, launcher))
        plan = replace(plan, work_dir=folder.path)
        runner = SwinDetRunner.prepare(cfg, plan, run_data, checkpoint, notes)
        del run_data, checkpoint, resumed  # they can take gigabytes; the runner has what it needs
        runner.train()
        return _report(runner, folder)


def _loggers(given: str | Sequence[str]) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else list(given)
    for name in names:
        if name not in LOGGERS:
            raise InputError(f"--logger takes {', '.join(LOGGERS)}, not {name!r}.")
        import_extra(name, name)
    return tuple(names)


def _report(runner: SwinDetRunner, folder: WorkFolder) -> Outcome:
    best = runner.best
    metrics = all_gather_object(best.metrics)[0]
    if not is_main_process():
        return Outcome(metrics)
    name = BEST if runner.checkpointer.best else LAST
    config, facts, closing = plain(runner.cfg.to_dict()), None, []
    command = _predict_command(runner, folder / name, config)
    if best.evaluation is not None:
        digest = weights_digest(folder / name)
        origin = Origin(name, config, runner.plan.record, runner.seed, name == BEST, digest)
        facts = facts_of(origin, runner.cfg, runner.plan, runner.model)
        if (mistakes := best.evaluation.mistakes).confusion.trace():
            command += ["--score", str(mistakes.threshold)]
    # `predict` cannot give mmdet's own text models their prompt.
    if takes_prompts(runner.cfg.model) or "language_model" not in runner.cfg.model:
        closing.append(f"Next: {shlex.join(command)}")
    opening = f"{name} is from step {best.step} of {runner.max_iters}"
    if scores := "; ".join(text + suffix for suffix, text in headlines(metrics)):
        opening += f": {scores}"
    notes, value_range = runner.notes, runner.plan.record.value_range
    notes.info(f"The scores are those of {name}, at step {best.step} with seed {runner.seed}.")
    title = Path(runner.cfg.filename).stem
    results = Results(
        title, metrics, best.evaluation, facts, notes, value_range, runner.history.curves
    )
    return results.write(folder, [f"{opening}."], closing)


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
