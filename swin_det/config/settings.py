"""The settings of a run that could change its scores, by name, for `compare`."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mmengine.config import Config

from swin_det.config.image_size import test_scale
from swin_det.config.pixels import resizing_steps
from swin_det.config_dicts import datasets_of
from swin_det.run_spec import RunSpec, View
from swin_det.weights.checkpoint import Checkpoint, plain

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
_PLACES = {"ann_file", "data_root", "data_prefix", "sets", "part", "covers_classes"}
_DIGEST_DIGITS = 4


class Origin(NamedTuple):
    """How the weights that are scored came to be."""

    source: str
    config: Mapping[str, Any]  # that of training; empty if it is not known
    spec: RunSpec
    seed: int | None
    is_best: bool  # whether validation chose them

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Origin":
        meta = checkpoint.meta
        seed = meta["seed"] if isinstance(meta.get("seed"), int) else None
        return cls(checkpoint.source, checkpoint.config, checkpoint.spec, seed, "metrics" in meta)


def settings_of(origin: Origin, cfg: Config, spec: RunSpec) -> dict[str, Any]:
    """Return plain values by name: the usual choices first, and then the config's entries.

    `cfg` and `spec` are those of the command that scores. A run's own validation and a later `test`
    of its `best.pth` have the same settings.
    """
    trained, data = origin.spec, origin.spec.trained_on
    training = {part: origin.config.get(part) for part in _TRAINING_PARTS}
    training["model"] = dict(training["model"] or {}, test_cfg=cfg.model.get("test_cfg"))
    weights = "best" if origin.is_best else "last"
    started_from = trained.started_from
    if not origin.config.get("resume"):  # which names the run's own checkpoint there
        started_from = started_from or origin.config.get("load_from")
    phase = "val" if spec.trains else "test"
    settings = {
        "weights": weights if origin.config else origin.source,
        "started from": started_from,
        "training data": data and data.names[:_DIGEST_DIGITS] + data.labels[:_DIGEST_DIGITS],
        "total batch size": trained.total_batch_size,
        "image size": test_scale(cfg),
        "tile": spec.tile,
        "test-time views": sum(len(view.flips) for view in spec.views) or None,
        "test-time sizes": [_size_of(view) for view in spec.views] or None,
        "mixed precision in testing": (cfg.get(f"{phase}_cfg") or {}).get("fp16") or None,
    }
    ignored = _OF_THE_MACHINE | (_PLACES if data else set())
    settings |= _entries(training, ignored)
    if not spec.trains:
        settings |= _entries(
            {k: v for k, v in spec.overrides.values.items() if _is_model(k)}, ignored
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
