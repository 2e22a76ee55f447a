"""A checkpoint as a typed value, and its file. See docs/weights.md."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import torch

from swin_det.choices import RunRecord
from swin_det.config_dicts import nested_dicts
from swin_det.errors import InputError
from swin_det.files import replacing
from swin_det.weights.downloads import published_file
from swin_det.weights.format_1 import record_in
from swin_det.weights.layouts import PUBLISHED_STAGES, Weights, stage_count, under_prefix
from swin_det.weights.safe_loading import Unread, load_safely
from swin_det.weights.sources import local_file
from swin_det.weights.zoo import Published, find_published

FORMAT_KEY = "format_version"
FORMAT_VERSION = 3
RUN_KEY, THRESHOLD_KEY = "run", "score_threshold"
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")  # of DDP and torch.compile


class Progress(NamedTuple):
    epoch: int
    step: int
    steps_per_epoch: int
    seed: int


@dataclass(frozen=True)
class Checkpoint:
    source: str
    weights: Weights
    meta: dict[str, Any]
    extras: dict[str, Any]  # the file's other entries, such as the optimizer's state
    published: Published | None = None  # if it was asked for by that name

    @property
    def classes(self) -> tuple[str, ...] | None:
        """As mmdet 3 records them, or mmdet 2 and so the official detectors."""
        recorded = self.meta.get("dataset_meta") or {}
        names = recorded.get("classes") or recorded.get("CLASSES") or self.meta.get("CLASSES")
        return tuple(names) if isinstance(names, list | tuple) else None

    @cached_property
    def config(self) -> dict[str, Any]:
        """That of our run or of mmdet 3's, as data; empty for other checkpoints."""
        config = self.meta.get("cfg_dict")
        return config if isinstance(config, dict) else _config_in_text(self.meta.get("cfg"))

    @cached_property
    def stated_model(self) -> dict[str, Any] | None:
        """The model's config, also in mmdet 2's form, as the official detectors hold it."""
        model = (self.config or _config_in_text(self.meta.get("config"))).get("model")
        return model if isinstance(model, dict) else None

    @cached_property
    def record(self) -> RunRecord:
        """The choices of the run that wrote it. Other people's checkpoints have none."""
        try:
            if RUN_KEY in self.meta and "cfg_dict" in self.meta:
                return RunRecord.from_saved(self.meta[RUN_KEY])
            return record_in(self.config) if "cfg_dict" in self.meta else RunRecord()
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.source} has a damaged record of its run: {error!r}."
            ) from error

    @property
    def is_pruned(self) -> bool:
        """Whether its backbone lacks unused stages, by its config or else by its weights."""
        if "model" in self.config:
            return any(
                node.get("prune_unused_stages") for node in nested_dicts(self.config["model"])
            )
        stages = stage_count(under_prefix(self.weights, "backbone."))
        return 0 < stages < PUBLISHED_STAGES

    @property
    def threshold(self) -> float | None:
        """The minimum score that gave these weights their best F1 in validation."""
        return self.meta.get(THRESHOLD_KEY)

    @property
    def progress(self) -> Progress | None:
        """None unless this is a `last.pth` of ours, which can be resumed."""
        if "optimizer" not in self.extras or "cfg_dict" not in self.meta:
            return None
        epoch, step = self.meta["epoch"], self.meta["iter"]
        steps_per_epoch = self.meta.get("steps_per_epoch") or step // max(epoch, 1)
        return Progress(epoch, step, steps_per_epoch, self.meta["seed"])


def read_checkpoint(source: str | Path) -> Checkpoint:
    """Read anyone's checkpoint, onto the CPU, without running code from it."""
    published = find_published(source)
    contents = load_safely(published_file(published) if published else local_file(str(source)))
    if not isinstance(contents, dict):
        kind = "pickled object" if isinstance(contents, Unread) else type(contents).__name__
        raise InputError(f"{source} holds a {kind}, not named weights. Save its state_dict().")
    version = contents.get(FORMAT_KEY)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{source} has checkpoint format {version}, and this swin_det reads up to "
            f"{FORMAT_VERSION}. Upgrade swin_det."
        )
    key = next((key for key in ("state_dict", "model") if key in contents), None)
    weights, extras = (contents.pop(key), contents) if key else (contents, {})
    if not (isinstance(weights, dict) and all(map(_is_named_tensor, weights.items()))):
        raise InputError(f"{source} holds no weights at its top, or under 'state_dict' or 'model'.")
    weights, meta = {_WRAPPERS.sub("", k): v for k, v in weights.items()}, extras.pop("meta", {})
    meta = meta if isinstance(meta, dict) else {}
    return Checkpoint(str(source), weights, meta, extras, published)


def write_checkpoint(contents: Mapping[str, Any], path: Path) -> None:
    """Write a file that `torch.load(path, weights_only=True)` opens."""
    with replacing(path) as file:
        torch.save({FORMAT_KEY: FORMAT_VERSION, **plain(contents)}, file)


def plain(value: Any, copies: bool = False) -> Any:
    """Return the same data in CPU tensors and built-in types alone. With `copies`, it shares no
    memory with the original."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=copies)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {plain(key): plain(item, copies) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(plain(item, copies) for item in value)
    if isinstance(value, list | range):
        return [plain(item, copies) for item in value]
    if isinstance(value, PurePath):
        return str(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    # A config may hold a class or function as a `type`; registries take its dotted name too.
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    raise TypeError(f"A checkpoint cannot hold a {type(value).__name__}: {value!r}")


def _is_named_tensor(entry: tuple[Any, Any]) -> bool:
    return isinstance(entry[0], str) and isinstance(entry[1], torch.Tensor)


def _config_in_text(text: Any) -> dict[str, Any]:
    """mmdet saves its config as `name = dict(...)` lines, which can be read as data."""

    def value(node: ast.expr) -> Any:
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict":
            keywords = {str(keyword.arg): value(keyword.value) for keyword in node.keywords}
            return dict(*map(value, node.args), **keywords)
        if isinstance(node, ast.List | ast.Tuple):
            return (list if isinstance(node, ast.List) else tuple)(map(value, node.elts))
        return ast.literal_eval(node)

    config = {}
    with suppress(SyntaxError, TypeError, ValueError, RecursionError):
        for line in ast.parse(text).body:
            if isinstance(line, ast.Assign):
                with suppress(TypeError, ValueError):
                    config[ast.unparse(line.targets[0])] = value(line.value)
    return config
