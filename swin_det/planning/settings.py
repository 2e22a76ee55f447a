"""The settings of a run that could change its scores, by name, for `compare`."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mmengine.config import Config

from swin_det.choices import Plan, RunRecord, View
from swin_det.config.image_size import test_scale
from swin_det.config.pixels import resizing_steps
from swin_det.config_dicts import datasets_of
from swin_det.evaluation.score_card import Cost, RunFacts
from swin_det.log import logger
from swin_det.planning.cost import count_parameters, count_trainable, summarize
from swin_det.weights.checkpoint import Checkpoint, plain
from swin_det.work_folder import weights_digest

_TRAINING_PARTS = (
    "train_cfg",
    "model",
    "optim_wrapper",
    "param_scheduler",
    "train_dataloader",
    "custom_hooks",
    "auto_scale_lr",
)
_OF_THE_MACHINE = {"num_workers", "persistent_workers", "pin_memory", "fused", "_scope_"}
_PLACES = {"ann_file", "data_root", "data_prefix", "sets", "part", "covers_classes", "split_file"}
_DIGEST_DIGITS = 4


class Origin(NamedTuple):
    """How the weights that are scored came to be."""

    source: str
    config: Mapping[str, Any]  # that of training; empty if it is not known
    record: RunRecord
    seed: int | None
    is_best: bool  # whether validation chose them
    digest: str | None  # of their file

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Origin":
        meta = checkpoint.meta
        seed = meta["seed"] if isinstance(meta.get("seed"), int) else None
        source, is_best = checkpoint.source, "metrics" in meta
        return cls(
            source, checkpoint.config, checkpoint.record, seed, is_best, weights_digest(source)
        )


def facts_of(origin: Origin, cfg: Config, plan: Plan, model: Any) -> RunFacts:
    """Return what `compare` shows beside the scores. `cfg` and `plan` are the scoring command's."""
    try:
        summary = summarize(cfg, test_scale(cfg))
        cost = Cost(summary.parameters, summary.multiply_adds, summary.trainable_parameters)
    except Exception as error:  # a custom part may fail in any way, and the run is done
        logger.info(f"The multiply-adds are not counted: {error}")
        cost = Cost(count_parameters(model), None, count_trainable(model))
    return RunFacts(origin.seed, _settings_of(origin, cfg, plan), cost, origin.digest)


def _settings_of(origin: Origin, cfg: Config, plan: Plan) -> dict[str, Any]:
    """Return plain values by name: the usual choices first, and then the config's entries.

    A run's own validation and a later `test` of its `best.pth` have the same settings.
    """
    trained, data = origin.record, origin.record.trained_on
    training = {part: origin.config.get(part) for part in _TRAINING_PARTS}
    training["model"] = dict(training["model"] or {}, test_cfg=cfg.model.get("test_cfg"))
    weights = "best" if origin.is_best else "last"
    started_from = trained.started_from
    if not origin.config.get("resume"):  # which names the run's own checkpoint there
        started_from = started_from or origin.config.get("load_from")
    phase = "val" if plan.trains else "test"
    settings = {
        "weights": weights if origin.config else origin.source,
        "started from": started_from,
        "training data": data and data.names[:_DIGEST_DIGITS] + data.labels[:_DIGEST_DIGITS],
        "total batch size": trained.total_batch_size,
        "image size": test_scale(cfg),
        "tile": plan.record.tile,
        "test-time views": sum(len(view.flips) for view in plan.views) or None,
        "test-time sizes": [_size_of(view) for view in plan.views] or None,
        "mixed precision in testing": (cfg.get(f"{phase}_cfg") or {}).get("fp16") or None,
    }
    ignored = _OF_THE_MACHINE | (_PLACES if data else set())
    settings |= _entries(training, ignored)
    if not plan.trains:
        settings |= _entries(
            {k: v for k, v in plan.request.overrides.values.items() if _is_model(k)}, ignored
        )
    scoring = [resizing_steps(each) for each in datasets_of(cfg, phase) if "pipeline" in each]
    settings |= _entries(dict(test_pipeline=next(iter(scoring), None)), ignored)
    return json.loads(json.dumps(plain(settings)))  # so that tuples and lists are alike


def _size_of(view: View) -> Any:
    sizes = (step.get("scale") or step.get("scale_factor") for step in view.resizing)
    return next(filter(None, sizes), None)


def _is_model(key: str) -> bool:
    return key.partition(".")[0] == "model"


def _entries(node: Any, ignored: set[str], path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the values in a part of a config under the dotted paths of --cfg-options."""
    if isinstance(node, Mapping):
        children = [(key, child) for key, child in node.items() if key not in ignored]
    elif isinstance(node, list | tuple) and _holds_dicts(node):
        children = list(enumerate(node))
    else:
        if node is not None and node != []:
            yield path, node
        return
    for key, child in children:
        yield from _entries(child, ignored, f"{path}.{key}" if path else str(key))


def _holds_dicts(node: Any) -> bool:
    if isinstance(node, list | tuple):
        return any(map(_holds_dicts, node))
    return isinstance(node, Mapping)
