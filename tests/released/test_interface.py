"""What the release offers keeps working. Additions pass; a removal or a change does not."""

import json
import shutil

import pytest
import torch

from swin_det import Detector
from swin_det.cli.main import build_parser, main
from swin_det.engine.console import ProgressHook
from tests.released.interface import describe
from tests.runs import RELEASED

INTERFACES = [json.loads(file.read_text()) for file in sorted(RELEASED.rglob("interface.json"))]
# The defaults that CHANGELOG.md changes: unless it is given, `train`'s `amp` follows the config.
for interface in INTERFACES:
    interface["commands"]["train"]["--amp"]["default"] = "None"
    for parameter in interface["names"]["train"]["()"]:
        parameter[2] = "None" if parameter[0] == "amp" else parameter[2]
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def pinned_in(section):
    """Each release's record of each entry of a section."""
    entries = [entry for interface in INTERFACES for entry in interface[section].items()]
    return pytest.mark.parametrize(("name", "recorded"), entries, ids=[name for name, _ in entries])


@pytest.fixture(scope="module")
def current():
    return describe(build_parser())


def assert_takes_the_same_calls(now, pinned):
    positional = [name for name, kind, _ in pinned if kind in BY_POSITION]
    assert [name for name, kind, _ in now if kind in BY_POSITION][: len(positional)] == positional
    defaults = {name: default for name, kind, default in now}
    for name, _, default in pinned:
        assert name in defaults and default in ("required", defaults.pop(name)), name
    assert "required" not in defaults.values()


@pinned_in("commands")
def test_flags(name, recorded, current):
    flags = current["commands"][name]
    for name, pinned in recorded.items():
        now = flags[name]
        assert now["nargs"] == pinned["nargs"] or (pinned["nargs"], now["nargs"]) == (None, "?")
        assert now["default"] == pinned["default"] and now["required"] <= pinned["required"], name
        assert set(pinned["choices"]) <= set(now["choices"] or pinned["choices"]), name
    assert not any(flags[name]["required"] for name in flags.keys() - recorded)


@pinned_in("names")
def test_python_names(name, recorded, current):
    for member, pinned in recorded.items():
        assert_takes_the_same_calls(current["names"][name][member], pinned)


@pinned_in("types")
def test_registered_types(name, recorded, current):
    assert_takes_the_same_calls(current["types"][name], recorded)


def test_config_names(current):
    for interface in INTERFACES:
        assert set(interface["configs"]) <= set(current["configs"])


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
