"""A work folder from the earliest days of checkpoint format 1 goes on."""

import shutil

import pytest
import torch

from swin_det import Detector
from swin_det.cli.main import main
from swin_det.engine.console import ProgressHook
from tests.runs import RELEASED


@pytest.mark.slow
def test_a_work_folder_stopped_in_mid_run_goes_on(shapes, tmp_path, monkeypatch, capsys):
    """The release was stopped by SIGTERM after step 4 of 9, in the second epoch of this command."""
    run, data = shutil.copytree(RELEASED / "run", tmp_path / "run"), tmp_path / "data"
    shutil.copytree(shapes / "train", data / "images")
    shutil.copy(shapes / "annotations/instances_train.json", data / "result.json")
    config, flags = str(RELEASED / "config.py"), ["--data", str(data), "--work-dir", str(run)]
    recipe = "--epochs 3 --batch-size 2 --image-size 64 64 --seed 0".split()  # noqa: SIM905
    stopped, steps = torch.load(run / "last.pth"), []

    def watch(hook, runner, **_):
        if not steps:
            weights = runner.model.state_dict()
            torch.testing.assert_close(weights, stopped["state_dict"], check_device=False)
        steps.append(runner.iter)

    monkeypatch.setattr(ProgressHook, "before_train_iter", watch)
    assert main(["train", config, *flags, *recipe, "--resume"]) == 0
    ended = torch.load(run / "last.pth")
    assert steps == [4, 5, 6, 7, 8] and ended["optimizer"]["state"][0]["step"] == 9
    assert ended["history"]["losses"]["loss"][:4] == stopped["history"]["losses"]["loss"]
    assert not list(run.glob("before_*"))

    capsys.readouterr()
    assert main(["test", config, str(RELEASED / "run/best.pth"), *flags]) == 0
    log = capsys.readouterr().out
    assert "64x64" in log and "Test data: 2 " in log  # the size and the hold-out of that run
    assert Detector.load(RELEASED / "run/best.pth").classes == ("disc", "square", "triangle")
