"""`scores.json`: all that `compare` needs to know of a run, so that it needs no model or data."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from swin_det.data.values import read_json
from swin_det.errors import InputError
from swin_det.evaluation.bootstrap import RESAMPLES, Estimate, Resampled, resample
from swin_det.evaluation.coco import BY_CLASS, Evaluation
from swin_det.files import replacing

FORMAT_VERSION = 1
_DECIMALS = 6


class Cost(NamedTuple):
    parameters: int | None
    multiply_adds: int | None  # of one pass at the test size, where they can be counted
    trainable_parameters: int | None = None


class RunFacts(NamedTuple):
    """What `compare` knows of a run beside its scores."""

    seed: int | None
    settings: Mapping[str, Any]  # all else that could change the scores
    cost: Cost
    weights: str | None = None  # the SHA-256 of the file that was scored, where that is known


@dataclass(frozen=True)
class ScoreCard:
    data: str  # the images, in words
    resampled: Resampled
    class_ap: Mapping[str, Mapping[str, float | None]]  # by kind and class name
    facts: RunFacts
    names: frozenset[str] = frozenset()  # of the images; version 0.1 did not list them

    @classmethod
    def of(cls, evaluation: Evaluation, facts: RunFacts) -> "ScoreCard":
        truth, metrics = evaluation.truth, evaluation.metrics
        class_ap = {
            kind: {name: metrics[f"{kind}_{BY_CLASS}{name}"] for name in truth.classes}
            for kind in evaluation.rankings
        }
        return cls(
            f"{len(truth.images)} images of {truth.path}",
            resample(evaluation),
            class_ap,
            facts,
            frozenset(image.file_name for image in truth.images),
        )

    def write(self, path: Path) -> None:
        ap = {
            kind: dict(value=each.value, resampled=_as_json(each.resampled))
            for kind, each in self.resampled.ap.items()
        }
        seed, settings, cost, weights = self.facts
        contents = dict(format_version=FORMAT_VERSION, data=self.data, seed=seed, weights=weights)
        contents |= cost._asdict() | dict(settings=settings, class_ap=self.class_ap)
        contents |= self.resampled._asdict() | dict(ap=ap, names=sorted(self.names))
        with replacing(path) as file:
            file.write(json.dumps(contents).encode() + b"\n")

    @classmethod
    def read(cls, path: Path) -> "ScoreCard":
        saved = read_json(path)
        try:
            if saved["format_version"] > FORMAT_VERSION:
                raise InputError(f"{path} was written by a later swin_det. Upgrade swin_det.")
            images = saved.get("labelled_images") or int(str(saved["data"]).split()[0])
            ap = {kind: _estimate(images=images, **each) for kind, each in saved["ap"].items()}
            cost = Cost(
                saved["parameters"], saved["multiply_adds"], saved.get("trainable_parameters")
            )
            return cls(
                data=str(saved["data"]),
                resampled=Resampled(saved["images"], saved["labels"], images, ap),
                class_ap={kind: dict(each) for kind, each in saved["class_ap"].items()},
                names=frozenset(saved.get("names", ())),
                facts=RunFacts(saved["seed"], dict(saved["settings"]), cost, saved.get("weights")),
            )
        except InputError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{path} is damaged ({error!r}). Score the checkpoint again with `swin-det test`."
            ) from error


def _as_json(values: np.ndarray) -> list[float | None]:
    return [None if np.isnan(value) else round(value, _DECIMALS) for value in values.tolist()]


def _estimate(value: float, resampled: list[float | None], images: int) -> Estimate:
    return Estimate(float(value), np.array(resampled, float).reshape(RESAMPLES), images)
