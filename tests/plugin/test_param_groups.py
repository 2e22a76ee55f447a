"""Merged groups against mmengine's one for each weight."""

from copy import deepcopy

import pytest
import torch
from mmengine.optim import CosineAnnealingLR, LinearLR, build_optim_wrapper
from mmengine.runner import Runner

from swin_det.config.loading import load_config
from swin_det.engine.train import train
from swin_det.errors import Stopped
from swin_det.plugin.param_groups import fit_saved_state, merge_groups
from tests.runs import load, signal_at

RULES = {"1.": dict(lr_mult=0.1), "bias": dict(decay_mult=0.0), "3.": dict(lr_mult=0.1)}


class Run:
    def __init__(self, model, merges, **options):
        optimizer = dict(type="AdamW", lr=0.1, weight_decay=0.5, **options)
        self.model = deepcopy(model)
        self.wrapper = build_optim_wrapper(
            self.model, dict(optimizer=optimizer, paramwise_cfg=dict(custom_keys=RULES))
        )
        self.members = merge_groups(self.wrapper.optimizer) if merges else None
        self.schedulers = [
            LinearLR(self.wrapper, end=3),
            CosineAnnealingLR(self.wrapper, 9, eta_min_ratio=0.5),
        ]

    def steps(self, count):
        for _ in range(count):
            self.wrapper.update_params(self.model(torch.ones(3)).sin().sum())
            for scheduler in self.schedulers:
                scheduler.step()
        return self


@pytest.fixture
def model():
    return torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(4)))


def test_merging_changes_no_update(model):
    merged, apart = (Run(model, merges).steps(6) for merges in (True, False))
    assert [len(run.wrapper.optimizer.param_groups) for run in (merged, apart)] == [3, 8]
    torch.testing.assert_close(merged.model.state_dict(), apart.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("was_merged", [False, True])
def test_a_saved_state_goes_on_merged_and_fused(was_merged, model):
    first = Run(model, was_merged).steps(2)
    schedulers = [scheduler.state_dict() for scheduler in first.schedulers]
    saved = deepcopy(dict(optimizer=first.wrapper.state_dict(), param_schedulers=schedulers))
    second = Run(first.model, True, fused=True)
    fit_saved_state(saved, second.wrapper.optimizer, second.members)
    second.wrapper.load_state_dict(saved["optimizer"])
    for scheduler, state in zip(second.schedulers, saved["param_schedulers"], strict=True):
        scheduler.load_state_dict(state)
    torch.testing.assert_close(
        second.steps(4).model.state_dict(), first.steps(4).model.state_dict()
    )
    assert second.wrapper.get_lr()["base_lr"] == first.wrapper.get_lr()["base_lr"]
    assert all(group["fused"] for group in second.wrapper.optimizer.param_groups)


def test_an_optimizer_from_elsewhere_keeps_its_groups(model):
    class Own(torch.optim.SGD):
        pass

    optimizer = Own([dict(params=[weight]) for weight in model.parameters()])
    assert len(merge_groups(optimizer)) == len(optimizer.param_groups) == 8


@pytest.mark.usefixtures("without_report")
def test_mmengines_own_runner_resumes_our_run(tiny, shapes, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        signal_at(patch, "after_val_iter", 4)
        train(tiny, data=shapes, epochs=2, work_dir=tmp_path)
    assert len(load(tmp_path)["optimizer"]["param_groups"]) == 2
    cfg = load_config(tmp_path / "tiny.py")
    cfg.resume = True
    Runner.from_cfg(cfg).train()
    assert load(tmp_path)["optimizer"]["state"][0]["step"] == 8
