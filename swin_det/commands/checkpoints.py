"""`test` of a checkpoint: by its predictor alone or, for all that a config may ask, in a runner."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
from mmengine.dist import is_main_process

from swin_det.choices import Request
from swin_det.commands.places import Places
from swin_det.config.apply import apply
from swin_det.config.checks import require_obeyed
from swin_det.config.classes import COCO_NAMES
from swin_det.config.loading import require_keys, stated_in
from swin_det.data.labels.source import DataSource, source_of
from swin_det.engine.process import describe_device, lock_work_dir, running_on, this_machine
from swin_det.engine.runner import SwinDetRunner
from swin_det.engine.scoring_loops import DumpResults, ScoringLoop
from swin_det.evaluation.coco import PREFIX, Evaluation, Metrics
from swin_det.inference.labelled import Scoring
from swin_det.inference.torch_predictor.predictor import predictor_of
from swin_det.inference.torch_predictor.saved_model import model_of
from swin_det.planning.reading import read_test_data
from swin_det.planning.settings import Origin, facts_of
from swin_det.planning.trained import plan_testing, read_detector, trained_config
from swin_det.plugin.amp import fp32_predictions
from swin_det.plugin.checkpointer import without_timings
from swin_det.plugin.metric import evaluation_of
from swin_det.reporting.results import Outcome, Results
from swin_det.weights.zoo import Published
from swin_det.work_folder import new_file

_IMAGES_IN_VAL2017 = 5000
_PREDICTORS_KEYS = ("model", "value_range", "work_dir")  # of --cfg-options


def evaluate_checkpoint(
    name: str | Path,
    config: str | Path | None,
    device: str | None,
    request: Request,
    places: Places,
) -> Outcome:
    with running_on(device, request.launcher) as held:
        if source := places.source:
            source.for_testing(request.split)  # before a download, as it may be wrong
        checkpoint = read_detector(name)
        origin, published = Origin.of(checkpoint), checkpoint.published
        cfg = trained_config(checkpoint, config)
        require_keys(cfg, "test_dataloader", "test_cfg", "test_evaluator")
        require_obeyed(cfg, request.overrides, ["test"])
        if not source and request.split == "test" and not config and origin.record.data_folders:
            source = source_of(
                origin.record.data_folders, DataSource(skip_missing=source.skip_missing)
            )
        folder = places.folder_for(name, stated_in(cfg, request.overrides, "work_dir"))
        data = read_test_data(
            cfg, request, source, checkpoint, cfg if config else checkpoint.config
        )
        machine = this_machine(request.launcher)
        plan, notes = plan_testing(cfg, request, data, checkpoint, machine, places.show_dir)
        held.enter_context(lock_work_dir(folder, request.launcher))

        changes = {key.partition(".")[0] for key in request.overrides.values}
        if (
            config
            or places.out
            or request.launcher != "none"
            or changes.difference(_PREDICTORS_KEYS)
        ):
            runner = SwinDetRunner.prepare(
                cfg, replace(plan, work_dir=folder.path), data, checkpoint, notes
            )
            del checkpoint  # so that its tensors are freed once the model has them
            metrics, evaluation, model = *_in_runner(runner, places), runner.model
        else:
            saved = model_of(cfg, plan, checkpoint, name)
            del checkpoint
            predictor = predictor_of(
                saved, torch.device(machine.device), plan.amp, request.execution
            )
            notes.info(describe_device())
            scoring = Scoring(predictor, data.splits["test"][0].annotations, request)
            evaluation, model = places.score(scoring, notes), saved.model
            metrics = evaluation.rounded(PREFIX)
        if not is_main_process():
            return Outcome(metrics)

        facts = facts_of(origin, apply(cfg, plan), plan, model) if evaluation else None
        results = Results(
            Path(cfg.filename).stem, metrics, evaluation, facts, notes, plan.record.value_range
        )
        return places.write(results, folder, _beside_published(evaluation, published))


def _in_runner(runner: SwinDetRunner, places: Places) -> tuple[Metrics, Evaluation | None]:
    places.make_show_dir()
    with ExitStack() as stack:
        if places.out:
            out = stack.enter_context(new_file(places.out)) if is_main_process() else places.out
            runner.test_evaluator.metrics.append(DumpResults(str(out), collect_device="gpu"))
        if runner.plan.amp and type(runner.test_loop).run_iter is not ScoringLoop.run_iter:
            stack.enter_context(fp32_predictions(runner.model))
        return without_timings(runner.test()), evaluation_of(runner.test_evaluator)


def _beside_published(evaluation: Evaluation | None, published: Published | None) -> list[str]:
    if not (evaluation and published and evaluation.truth.classes == COCO_NAMES):
        return []
    pairs = [("box", "bbox", published.box_ap), ("mask", "segm", published.mask_ap)]
    figures = [
        f"{title} AP {100 * ours:.1f} (authors: {theirs})"
        for title, kind, theirs in pairs
        if theirs and (ours := evaluation.metrics.get(f"{kind}_mAP")) is not None
    ]
    images = len(evaluation.truth.images)
    text = f"{published.name} on {images:,} COCO images: {', '.join(figures)}."
    if images != _IMAGES_IN_VAL2017:
        text += f" The authors' figures are for the {_IMAGES_IN_VAL2017:,} images of val2017."
    return [text] if figures else []
