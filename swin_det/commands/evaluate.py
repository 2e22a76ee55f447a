"""`test`: score a checkpoint or an exported file. The latter needs no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from swin_det.choices import Request
from swin_det.commands.places import Places
from swin_det.compat.imports import explaining_missing_libraries
from swin_det.config_dicts import Overrides
from swin_det.constants import SPLITS
from swin_det.data.labels.image_records import Leniency
from swin_det.data.labels.source import DataFlag, DataSource, source_of
from swin_det.errors import InputError
from swin_det.evaluation.coco import PREFIX, Metrics, require_scorer
from swin_det.evaluation.score_card import Cost, RunFacts
from swin_det.evaluation.selection import describe_data, require_fitting_range, select_split
from swin_det.inference.labelled import Scoring
from swin_det.inference.onnx_predictor import OnnxPredictor, is_onnx, load_onnx, refuse_runtime
from swin_det.log import Notes
from swin_det.prompts import PromptLike, as_prompt, takes_no_prompt
from swin_det.reporting.results import Outcome, Results
from swin_det.work_folder import weights_digest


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
    prompt: PromptLike | None = None,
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
        prompt: For Grounding DINO, the classes to find, as in `Detector.load`. Default: those that
            it was fine-tuned on, or else those of the labels.
        tta: Whether to merge mirrored and rescaled views, in up to six times the time.
        batch_size: The images in each step of each process. It does not change the scores.
        work_dir: The folder for the scores and the report. In that of a training run, they go into
            `test`. Default: one for this checkpoint, under `work_dirs/test`.
        show_dir: A folder in which to draw the labels beside the predictions of every image.
        out: A `.pkl` file in which to save the predictions as mmdet does.
        amp: Whether to use mixed precision, which is bf16, or fp16 on a GPU that lacks it.
        execution: How the model runs, as in `train`. It does not change the scores.
        scorer: `"pycocotools"` or `"hotcoco"`, to have that library compute the same figures.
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
    require_scorer(scorer)
    request = Request(
        split=split,
        image_size=image_size,
        prompt=as_prompt(prompt),
        tta=tta,
        batch_size=batch_size,
        amp=amp,
        execution=execution,
        scorer=scorer,
        max_detections=max_detections,
        proposals=proposals,
        overrides=Overrides(dict(cfg_options or {})),
        launcher=launcher,
    )
    places = Places(source, Path(work_dir).expanduser() if work_dir else None, show_dir, out)
    if is_onnx(checkpoint):
        if request.prompt:
            raise takes_no_prompt()
        fixed: Any = dict(config=config, out=out, amp=amp, cfg_options=cfg_options, tta=tta)
        fixed |= dict(launcher=launcher != "none", execution=execution != "auto")
        model = load_onnx(
            checkpoint, device, runtime, image_size=image_size, proposals=proposals, **fixed
        )
        return _evaluate_file(model, Path(checkpoint), request, places)
    refuse_runtime(runtime, checkpoint)
    with explaining_missing_libraries():
        from swin_det.commands.checkpoints import evaluate_checkpoint

    return evaluate_checkpoint(checkpoint, config, device, request, places)


def _evaluate_file(model: OnnxPredictor, path: Path, request: Request, places: Places) -> Outcome:
    if not (source := places.source):
        raise InputError("An ONNX file does not know where its data is. Give --data DIR.")
    folder, notes = places.folder_for(path), Notes()
    notes.info(f"File: {path}, in {model.runtime}.")
    leniency = Leniency(source.skip_missing, model.reader.is_raw)
    split = select_split(source, request.split, model.record, leniency, notes)
    describe_data(source, {"test": [split]}, notes)
    labels = split.annotations
    require_fitting_range([labels], model.reader.value_range)
    if not model.record.tile and (most := labels.most_objects) > (model.limit or most):
        notes.warn(
            f"An image has {most} objects, and the file finds at most {model.limit}. Export it "
            f"again with --max-detections {most}."
        )
    settings = {"weights": str(path), "runtime": model.runtime, "tile": model.record.tile}
    settings["image size"] = model.facts.get("image_size")
    facts = RunFacts(
        None, settings, Cost(model.facts.get("parameters"), None), weights_digest(path)
    )
    with folder.locked():
        evaluation = places.score(Scoring(model, labels, request), notes)
        results = Results(
            path.name,
            evaluation.rounded(PREFIX),
            evaluation,
            facts,
            notes,
            model.reader.value_range,
        )
        return places.write(results, folder)
