"""Score a checkpoint."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process

from swin_det.config.apply import apply
from swin_det.config.classes import COCO_NAMES
from swin_det.config.loading import default_work_dir, require_keys
from swin_det.config.reading import read_test_data, stated_split
from swin_det.config.settings import Origin
from swin_det.config.trained import read_detector, resolve_testing, trained_config
from swin_det.constants import DEFAULT_SCORE, SPLITS
from swin_det.data.labels.source import DataFlag, DataSource, source_of
from swin_det.engine.exported import evaluate_file
from swin_det.engine.outcome import Outcome, facts_of, save_results
from swin_det.engine.process import lock_work_dir, running_on, this_machine
from swin_det.engine.runner import SwinDetRunner
from swin_det.engine.scoring_loops import DumpResults, ScoringLoop
from swin_det.errors import InputError
from swin_det.evaluation.coco import Metrics
from swin_det.evaluation.matches import find_mistakes
from swin_det.files import writing_to
from swin_det.plugin.amp import fp32_predictions
from swin_det.plugin.checkpointer import without_timings, write_metrics
from swin_det.plugin.metric import evaluation_of
from swin_det.predictor.onnx_predictor import is_onnx, load_onnx, refuse_runtime
from swin_det.reporting.samples import draw_every_image
from swin_det.run_spec import RunSpec
from swin_det.weights.zoo import Published

_IMAGES_IN_VAL2017 = 5000


def evaluate(
    config: str | Path | None = None,
    checkpoint: str | Path | None = None,
    *,
    data: DataFlag = None,
    val_file: str | Path | None = None,
    split: str | None = None,
    images: str | Path | None = None,
    skip_missing: bool = False,
    image_size: tuple[int, int] | None = None,
    tta: bool = False,
    batch_size: int | None = None,
    work_dir: str | Path | None = None,
    show_dir: str | Path | None = None,
    out: str | Path | None = None,
    amp: bool = False,
    execution: str = "auto",
    scorer: str | None = None,
    max_detections: int | None = None,
    proposals: int | None = None,
    runtime: str | None = None,
    device: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    launcher: str = "none",
) -> Metrics:
    """Score a detector on labelled images, as `swin-det test` does.

    The classes and the choices of the training run, such as its image size, come from the
    checkpoint.

    Args:
        config: A config file, or the name of a shipped config. If it is the only one of the first
            two arguments, it is taken for the checkpoint, whose own config is then used.
        checkpoint: A file, a URL, a published name, or an end-to-end ONNX file.
        data: A folder of labelled images, or a list of them. Default: the data of the config.
        val_file: The labels to score on, if they are not found in `data`.
        split: The images to score: `"train"`, `"val"` (the default) or `"test"`.
        images: The folder of the images, if it is not found from the labels.
        skip_missing: Whether to leave out labelled images whose file is absent.
        image_size: The long and the short side to fit images in. Default: that of training.
        tta: Whether to merge mirrored and rescaled views, in about six times the time.
        batch_size: The images in each step of each process. It does not change the scores.
        work_dir: The folder for the scores and the report. Default: under `work_dirs/`.
        show_dir: A folder in which to draw the labels beside the predictions of every image.
        out: A `.pkl` file in which to save the predictions as mmdet does.
        amp: Whether to use mixed precision, which is bf16, or fp16 on a GPU that lacks it.
        execution: How the model runs, as in `train`. It does not change the scores.
        scorer: What computes AP: `"pycocotools"`, the default, or `"hotcoco"`.
        max_detections: The most objects to keep and to score in one image.
        proposals: The number of boxes that the RPN passes on. Fewer are quicker.
        runtime: What runs an ONNX file: `"onnxruntime"`, the default, or `"openvino"`.
        device: Where to run, such as `"cpu"` or `"cuda:1"`. Default: a CUDA GPU, else the CPU.
        cfg_options: Config entries to set after all other arguments, by dotted key.
        launcher: What started a distributed run: `"pytorch"` (torchrun), `"slurm"` or `"mpi"`.

    Returns:
        The metrics, under keys such as `"coco/bbox_mAP"`. One that has no labels is `None`.

    Raises:
        InputError: If an argument, the checkpoint or the data is wrong.
        RunError: If the run fails, for example for lack of memory.

    Example:
        >>> scores = evaluate("run/best.pth", data="my_photos")
        >>> mask_ap = scores["coco/segm_mAP"]
    """
    if out is not None and Path(out).suffix not in (".pkl", ".pickle"):
        raise InputError(f"--out writes a pickle, as mmdet does, so {out} must end in .pkl.")
    if split not in (None, *SPLITS):
        raise InputError(f"The split is one of {', '.join(SPLITS)}, not {split!r}.")
    if checkpoint is None:
        config, checkpoint = None, config
    if checkpoint is None:
        raise InputError("Give the checkpoint to score.")
    show_dir, out = (Path(path).expanduser() if path else None for path in (show_dir, out))
    source = source_of(
        data, DataSource(val_file=val_file, images=images, skip_missing=skip_missing)
    )
    flags = RunSpec.of_flags(
        cfg_options,
        split=split,
        image_size=image_size,
        tta=tta,
        batch_size=batch_size,
        amp=amp,
        execution=None if execution == "auto" else execution,
        scorer=scorer,
        max_detections=max_detections,
        proposals=proposals,
    )
    if is_onnx(checkpoint):
        of_torch = dict(config=config, out=out, amp=amp, cfg_options=cfg_options, tta=tta)
        of_torch |= dict(launcher=launcher != "none", execution=execution != "auto")
        if given := next((key for key, value in of_torch.items() if value), None):
            name = "A config" if given == "config" else f"--{given.replace('_', '-')}"
            raise InputError(f"{name} goes with a checkpoint, and {checkpoint} is an ONNX file.")
        if not source:
            raise InputError("An ONNX file does not know where its data is. Give --data DIR.")
        model = load_onnx(checkpoint, device, runtime, image_size=image_size, proposals=proposals)
        flags = replace(flags, work_dir=Path(work_dir).expanduser() if work_dir else None)
        return evaluate_file(model, Path(checkpoint), source, flags, show_dir)
    refuse_runtime(runtime, checkpoint)
    with running_on(device, launcher) as held:
        if source:
            source.for_testing(split)  # before a download, as it may be wrong
        trained = read_detector(checkpoint)
        cfg = trained_config(trained, config)
        require_keys(cfg, "test_dataloader", "test_cfg", "test_evaluator")
        if not source and split == "test" and config is None and trained.spec.data_folders:
            source = source_of(trained.spec.data_folders, DataSource(skip_missing=skip_missing))
        elif not source and split in ("train", "test"):
            stated = cfg if config is not None else trained.config
            flags = replace(flags, data={"test": stated_split(stated, split)})
        if work_dir:
            folder = Path(work_dir).expanduser()
        else:  # apart from the training run's files, whose metrics.json and config it would replace
            stated = apply(cfg, RunSpec(overrides=flags.overrides.only("work_dir")))
            source.keep_out(folder := default_work_dir(stated) / "test")

        run_data = read_test_data(cfg, flags, source, trained.spec)
        flags, machine = replace(flags, work_dir=folder, launcher=launcher), this_machine(launcher)
        spec, notes = resolve_testing(cfg, flags, run_data, trained, machine, show_dir)
        held.enter_context(lock_work_dir(folder, launcher))
        runner = SwinDetRunner.prepare(cfg, spec, run_data, trained, notes)
        published, origin = trained.published, Origin.of(trained)
        del trained  # so that its tensors are freed once the model has them
        return _run(runner, origin, published, show_dir, out)


def _run(
    runner: SwinDetRunner,
    origin: Origin,
    published: Published | None,
    show_dir: Path | None,
    out: Path | None,
) -> Metrics:
    for folder in filter(None, (show_dir, out.parent if out else None)):
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
    if out is not None:
        runner.test_evaluator.metrics.append(DumpResults(str(out), collect_device="gpu"))
    has_own_steps = type(runner.test_loop).run_iter is not ScoringLoop.run_iter
    with fp32_predictions(runner.model) if runner.spec.amp and has_own_steps else nullcontext():
        metrics = Outcome(without_timings(runner.test()))
    write_metrics(metrics, runner.work_dir)
    evaluation, advice, breakdown = evaluation_of(runner.test_evaluator), [], None
    if evaluation:
        folder, facts = Path(runner.work_dir), facts_of(runner, origin)
        metrics.summary, breakdown = save_results(folder, evaluation, facts, submits=True)
    if evaluation and evaluation.truth.instances:
        if published and evaluation.truth.classes == COCO_NAMES:
            comparison = _beside_published(metrics, len(evaluation.truth.images), published)
            runner.notes.info(comparison)
            runner.logger.info(comparison)
        advice.append(find_mistakes(evaluation).advice)
        runner.logger.info(advice[0])
    if evaluation and not evaluation.truth.instances:
        runner.write_report(None, {}, metrics.summary, None)
    else:
        runner.write_report(evaluation, metrics, [*metrics.summary, *advice], breakdown)
    if show_dir is not None and evaluation is not None and is_main_process():
        draw_every_image(evaluation, show_dir, DEFAULT_SCORE, runner.spec.value_range)
    return metrics


def _beside_published(metrics: Metrics, images: int, published: Published) -> str:
    pairs = [("box", "bbox", published.box_ap), ("mask", "segm", published.mask_ap)]
    figures = [
        f"{title} AP {100 * ours:.1f} (authors: {theirs})"
        for title, kind, theirs in pairs
        if theirs and (ours := metrics.get(f"coco/{kind}_mAP")) is not None
    ]
    text = f"{published.name} on {images:,} COCO images: {', '.join(figures)}."
    if images != _IMAGES_IN_VAL2017:
        text += f" The authors' figures are for the {_IMAGES_IN_VAL2017:,} images of val2017."
    return text
