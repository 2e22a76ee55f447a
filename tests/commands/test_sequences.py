"""No command overwrites an earlier result, or passes it off as that of other weights."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from random import Random

import pytest

from swin_det import InputError, evaluate, train
from swin_det.cli.main import main
from swin_det.errors import Stopped
from swin_det.evaluation.comparison import compare
from swin_det.files import replacing
from swin_det.work_folder import WorkFolder, new_file
from tests.helpers import one_and_sweep
from tests.runs import RELEASED, load, signal_at

RESULTS = ("scores.json", "detections.json", "mistakes.csv", "report.html", "found*.pkl", "*.py")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def short_report(folder, page, *_):
        (folder / "report.html").write_text(str(page["summary"]))

    monkeypatch.setattr("swin_det.reporting.results.write_report", short_report)
    monkeypatch.setattr("swin_det.engine.batch_picture._SAMPLES", 0)


class Commands:
    """Each run has another learning rate, and so other scores."""

    def __init__(self, start, data, monkeypatch):
        self.start, self.data, self.monkeypatch, self.runs = start, data, monkeypatch, 0

    def _train(self, **more):
        options = {"optim_wrapper.optimizer.lr": 3e-4 * self.runs, "train_cfg.val_interval": 1}
        usual = dict(data=self.data, epochs=2, seed=self.runs, cfg_options=options, batch_size=8)
        train("demo", start_from=self.start, work_dir="run", **usual | more)

    def new_run(self):
        self.runs += 1
        self._train()

    def stopped_run(self):
        with self.monkeypatch.context() as patch, pytest.raises(Stopped):
            signal_at(patch, "before_train_iter", 1)
            self.new_run()

    def resume(self):
        self._train(resume=True)

    def refused_resume(self):
        before = {file: file.read_bytes() for file in Path("run").glob("*.*")}
        with pytest.raises(InputError, match="resume with those"):
            self._train(resume=True, epochs=3)
        assert {file: file.read_bytes() for file in Path("run").glob("*.*")} == before

    def test_into_the_run(self):
        evaluate("run/best.pth", data=self.data, work_dir="run")

    def test_other_weights_into_the_run(self):
        evaluate(self.start, data=self.data, work_dir="run/test")

    def test_with_a_pickle(self):
        evaluate("run/last.pth", data=self.data, work_dir="elsewhere", out="found.pkl")


def results_on_disk():
    return {file.read_bytes() for name in RESULTS for file in Path().rglob(name)}


FIXED = "test_into_the_run stopped_run test_other_weights_into_the_run refused_resume resume resume"
ACTIONS = [name for name in vars(Commands) if not name.startswith("_")]


@pytest.mark.parametrize("seed", [None, *one_and_sweep(0, 1, 2, 3, 4)])
def test_sequences(seed, trained, shapes, monkeypatch):
    commands, kept = Commands(trained[0] / "best.pth", shapes, monkeypatch), set()
    actions = FIXED.split() if seed is None else Random(seed).sample(ACTIONS, len(ACTIONS))
    for action in ["new_run", *actions]:
        getattr(commands, action)()
        assert kept <= (kept := results_on_disk()), action
        best = load(Path("run"), "best.pth")["meta"]
        assert json.loads(Path("run/metrics.json").read_text()) == best["metrics"], action
        shown = None
        with suppress(InputError):
            (shown,) = compare(["run"])
        assert shown or action not in ("new_run", "resume", "test_into_the_run")
        if shown:
            assert shown["seeds"] == [best["seed"]], action
            assert round(shown["box_ap"], 3) == best["metrics"]["coco/bbox_mAP"], action


@pytest.mark.slow
def test_checkpoints_of_one_name_get_a_folder_each(shapes):
    for folder, release in dict(a="c379106", b="3d1479f").items():
        shutil.copytree(RELEASED / release / "lite", folder)
        assert main(["test", f"{folder}/best.pth", "--data", str(shapes)]) == 0
    first, second = sorted(Path("work_dirs/test").iterdir())
    assert first.name.startswith("a_best") and second.name.startswith("b_best")
    assert len(compare([first, second])) == 2 and not list(Path().rglob("before_*"))


def test_an_earlier_runs_test_from_version_0_1_is_not_shown():
    shutil.copytree(RELEASED / "3d1479f/finished", "run/test", copy_function=shutil.copy)
    Path("run/test/best.pth").rename("run/best.pth")
    assert compare(["run"])[0]["box_ap"] > 0
    Path("run/before_1").mkdir()
    os.utime("run/test/scores.json", (0, 0))
    with pytest.raises(InputError, match=r"no scores\.json of its best\.pth"):
        compare(["run"])


def test_results_appear_whole_or_not_at_all():
    folder = WorkFolder(Path("run"))
    with folder.new_results() as staging:
        (staging / "metrics.json").write_text("1")
    with pytest.raises(KeyboardInterrupt), folder.new_results() as staging:
        (staging / "metrics.json").write_text("2")
        raise KeyboardInterrupt
    assert [(file.name, file.read_text()) for file in folder.path.iterdir()] == [
        ("metrics.json", "1")
    ]


def test_two_writers_of_one_file():
    path = Path("model.onnx")
    with replacing(path) as one, replacing(path) as two:
        one.write(b"the first"), two.write(b"2nd")
    assert path.read_bytes() == b"the first"
    with new_file(path) as staged:
        staged.write_bytes(b"new")
        with pytest.raises(InputError, match="Another run is using"), new_file(path):
            pass
    contents = {file.name: file.read_bytes() for file in Path().iterdir()}
    assert contents == {"model.onnx": b"new", "model_before_1.onnx": b"the first"}


def test_runs_that_start_in_one_second_keep_their_own_logs(trained, shapes, monkeypatch):
    monkeypatch.setattr("mmengine.runner.runner.broadcast", lambda clock: clock.fill_(1e9))
    commands = Commands(trained[0] / "best.pth", shapes, monkeypatch)
    commands.stopped_run()
    commands.refused_resume()
    commands.resume()
    configs = [file.read_text() for file in sorted(Path("run").glob("2001*/demo.py"))]
    assert ["max_epochs=3" in text for text in configs] == [False, True, False]
    assert len(list(Path("run").glob("2001*/*.log"))) == 3
