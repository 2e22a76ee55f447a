"""Training runs for tests: their plans, their files, and stopping them."""

import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from swin_det.choices import Request
from swin_det.config.apply import apply
from swin_det.config.loading import load_config
from swin_det.config.runtime import Machine
from swin_det.config_dicts import Overrides
from swin_det.data.labels.source import DataSource, source_of
from swin_det.engine.console import ProgressHook
from swin_det.planning.reading import read_training_data
from swin_det.planning.training import plan_training
from swin_det.weights.checkpoint import Checkpoint, plain

RELEASED = Path(__file__).with_name("released")
FROZEN = {"optim_wrapper.optimizer.lr": 0.0}
ON_CPU = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's sums vary from run to run")


class Planned:
    """What `train` would do with these flags, worked out with no model."""

    def __init__(
        self, config, data, checkpoint=None, machine=None, resume=False, cfg_options=(), **flags
    ):
        cfg = load_config(config) if isinstance(config, str | Path) else config
        request = Request(overrides=Overrides(dict(cfg_options)), **flags)
        self.data = read_training_data(
            cfg, request, source_of(data, DataSource()), checkpoint, resume
        )
        plan, notes = plan_training(
            cfg, request, self.data, checkpoint, resume, machine or Machine()
        )
        self.plan, self.record = replace(plan, work_dir=Path("run")), plan.record
        self.cfg, self.notes = apply(cfg, self.plan), "\n".join(text for _, text in notes)

    def contents(self, weights=None):
        """The run's `last.pth`, with these weights in place of a model's."""
        meta = dict(
            cfg_dict=self.cfg.to_dict(), run=self.record.to_saved(), epoch=1, iter=1, seed=3
        )
        meta["dataset_meta"] = dict(classes=self.plan.classes)
        return dict(state_dict=weights or dict(w=torch.ones(1)), meta=plain(meta), optimizer={})

    def checkpoint(self, weights=None):
        contents = self.contents(weights)
        return Checkpoint("last.pth", contents.pop("state_dict"), contents.pop("meta"), contents)


def load(folder, name="last.pth"):
    return torch.load(folder / name, weights_only=True)


def assert_same_run(folder, other):
    for name in ("last.pth", "best.pth"):
        ours, theirs = load(folder, name), load(other, name)
        assert ours["meta"]["iter"] == theirs["meta"]["iter"]
        torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=0)
    assert (folder / "metrics.json").read_text() == (other / "metrics.json").read_text()
    assert load(folder)["history"]["scores"] == load(other)["history"]["scores"]


def signal_at(patch, point, step, number=signal.SIGTERM):
    def send(hook, runner, *args, **kwargs):
        if runner.iter == step:
            os.kill(os.getpid(), number)

    patch.setattr(ProgressHook, point, send)


def spoil_images(monkeypatch, is_spoilt):
    """Return the spoilt steps' images, by step."""
    photos = {}

    def spoil(hook, runner, batch_idx, data_batch):
        if is_spoilt(runner.iter + 1):
            data_batch["inputs"] = [photo * torch.nan for photo in data_batch["inputs"]]
            photos[runner.iter + 1] = [sample.img_path for sample in data_batch["data_samples"]]

    monkeypatch.setattr(ProgressHook, "before_train_iter", spoil)
    return photos
