"""Checkpoints are written while training goes on, and hold the step that they name."""

import errno
import threading

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from swin_det.engine.console import ProgressHook
from swin_det.engine.train import train
from swin_det.errors import RunError
from swin_det.plugin import checkpointer
from tests.runs import load

pytestmark = pytest.mark.usefixtures("without_report")


@pytest.fixture
def run(tiny, shapes, tmp_path):
    def run(**changes):
        changes["train_cfg.val_interval"] = 9
        train(tiny, data=shapes, epochs=2, seed=0, work_dir=tmp_path, cfg_options=changes)

    return run


def test_steps_go_on_during_a_write_and_do_not_change_it(run, tmp_path, monkeypatch):
    has_stepped, write, weights, written = threading.Event(), checkpointer.write_checkpoint, [], []

    def note_weights(hook, runner):
        weights.append({key: value.clone() for key, value in runner.model.state_dict().items()})

    def after_step(hook, runner, *_, **__):
        if runner.epoch:
            has_stepped.set()

    def write_late(contents, path):
        assert has_stepped.wait(30)
        write(contents, path)
        written.append(load(tmp_path, path.name))

    monkeypatch.setattr(ProgressHook, "after_train_epoch", note_weights)
    monkeypatch.setattr(ProgressHook, "after_train_iter", after_step)
    monkeypatch.setattr(checkpointer, "write_checkpoint", write_late)
    run()
    assert written[0]["meta"]["epoch"] == 1
    assert {int(each["step"]) for each in written[0]["optimizer"]["state"].values()} == {
        written[0]["meta"]["iter"]
    }
    torch.testing.assert_close(written[0]["state_dict"], weights[0], rtol=0, atol=0)
    torch.testing.assert_close(load(tmp_path)["state_dict"], weights[1], rtol=0, atol=0)


def test_a_write_that_fails_ends_the_run_and_spares_the_earlier_file(run, tmp_path, monkeypatch):
    save = torch.save

    def with_room_for_one(contents, file):
        if (tmp_path / "last.pth").exists():
            file.write(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(contents, file)

    monkeypatch.setattr(torch, "save", with_room_for_one)
    with pytest.raises(RunError, match="No space left"):
        run()
    assert load(tmp_path)["meta"]["epoch"] == 1 and not list(tmp_path.glob("*.partial"))


def test_a_users_hook_that_comes_later_finds_the_file(run, tmp_path, monkeypatch):
    seen = []

    class Uploading(Hook):
        def after_train_epoch(self, runner):
            seen.append(load(tmp_path)["meta"]["epoch"])

    monkeypatch.setitem(HOOKS._module_dict, "Uploading", Uploading)
    run(custom_hooks=[dict(type="Uploading", priority="LOWEST")])
    assert seen == [1, 2]
