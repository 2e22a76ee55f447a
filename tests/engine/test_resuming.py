"""A run that is stopped and resumed ends as an unbroken one does."""

import multiprocessing
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from mmengine import Config

from swin_det.cli.main import main
from swin_det.commands.evaluate import evaluate
from swin_det.data.shapes import write_shapes
from swin_det.engine.train import train
from swin_det.errors import InputError, Stopped
from swin_det.plugin import dataset
from tests.datasets import edited_copy, first, for_each
from tests.manual import ROOT
from tests.runs import ON_CPU, assert_same_run, load, signal_at

pytestmark = [pytest.mark.usefixtures("without_report"), pytest.mark.slow]
WORKERS = {"train_dataloader.num_workers": 2, "train_dataloader.persistent_workers": True}
BY_STEPS = {
    "train_cfg": dict(_delete_=True, type="IterBasedTrainLoop", max_iters=10, val_interval=6),
    "default_hooks.checkpoint": dict(by_epoch=False, interval=4),
    "log_processor.by_epoch": False,
}


@pytest.fixture(scope="module")
def unbroken(tiny, shapes, tmp_path_factory):
    """The folder of a run of three epochs with the seed 7."""
    with mock.patch("swin_det.reporting.results.write_report"):
        train(
            tiny, data=shapes, epochs=3, seed=7, work_dir=(folder := tmp_path_factory.mktemp("run"))
        )
    return folder


@ON_CPU
@pytest.mark.parametrize(
    ("options", "point", "step", "saved"),
    [
        (dict(cfg_options=WORKERS), "before_train_iter", 5, 6),
        ({}, "before_train_iter", 3, 4),
        ({}, "after_val_iter", 4, 4),
        (dict(accumulate=3), "before_train_iter", 4, 7),
        (dict(cfg_options=BY_STEPS), "before_train_iter", 4, 5),
    ],
    ids=["workers", "end of epoch", "in validation", "accumulating", "counted in steps"],
)
def test_exact(options, point, step, saved, unbroken, tiny, shapes, tmp_path, monkeypatch):
    is_usual = options in ({}, dict(cfg_options=WORKERS))  # workers change no result
    options = options | dict(data=shapes, epochs=3)
    if not is_usual:
        train(tiny, seed=7, work_dir=(unbroken := tmp_path / "unbroken"), **options)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        signal_at(patch, point, step)
        train(tiny, seed=7, work_dir=tmp_path / "run", **options)
    assert load(tmp_path / "run")["meta"]["iter"] == saved
    train(tiny, resume=True, work_dir=tmp_path / "run", **options)
    assert_same_run(tmp_path / "run", unbroken)


@pytest.fixture
def stopped(tiny, shapes, tmp_path, monkeypatch):
    """The options of a run that was stopped after three of its four steps."""
    options = dict(data=shapes, epochs=1, work_dir=tmp_path / "run")
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        signal_at(patch, "before_train_iter", 2, signal.SIGINT)
        train(tiny, **options)
    return options | dict(resume=True)


def test_skipped_images_are_not_loaded(stopped, tiny, monkeypatch):
    loaded, read_image = [], dataset.read_image
    monkeypatch.setattr(dataset, "read_image", lambda *a: loaded.append(a[0]) or read_image(*a))
    train(tiny, **stopped, cfg_options={"model.backbone.with_cp": True})
    assert sum(path.parent.name == "train" for path in loaded) == 2


def test_another_run_is_refused(stopped, tiny, shapes, tmp_path):
    renamed = for_each("categories", lambda record: record.update(name=record["name"] + "s"))
    for change, message in [
        (dict(data=edited_copy(shapes, tmp_path / "data", renamed)), "other classes"),
        (dict(cfg_options={"model.backbone.drop_path_rate": 0.1}), "another model.*0.2 and is 0.1"),
        (dict(epochs=3), "1 epochs"),
        (dict(batch_size=4), "4 steps an epoch"),
        (dict(accumulate=2), "another recipe"),
    ]:
        with pytest.raises(InputError, match=message):
            train(tiny, **stopped | change)


def test_as_many_steps_of_other_images_or_batches_are_refused(tiny, shapes, tmp_path, monkeypatch):
    options = dict(data=shapes, epochs=2, batch_size=4, work_dir=tmp_path / "run")
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        signal_at(patch, "before_train_iter", 0)
        train(tiny, **options)
    write_shapes(tmp_path / "namesakes", 8, 5, seed=1)
    for change, message in [
        (dict(data=tmp_path / "namesakes"), "other images"),
        (dict(batch_size=5), "batch size of 4, and this run 5"),
    ]:
        with pytest.raises(InputError, match=message):
            train(tiny, resume=True, **options | change)


def test_moved_data_with_a_mended_image_and_label_resumes(stopped, tiny, shapes, tmp_path, capsys):
    data = edited_copy(shapes, tmp_path / "data", first("annotations", bbox=[1, 1, 30, 30]))
    (data / "train/0002.png").write_bytes((data / "train/0002.png").read_bytes() + b" ")
    assert train(tiny, **stopped | dict(data=data))
    assert "have changed since the run began" in capsys.readouterr().out


def test_text_in_a_checkpoint_is_never_run(stopped, tiny, tmp_path):
    checkpoint, marker = load(tmp_path / "run"), tmp_path / "marker"
    program = f"open({str(marker)!r}, 'w').close()"
    checkpoint["meta"].update(config=program, cfg=program)
    torch.save(checkpoint, tmp_path / "run/last.pth")
    assert train(tiny, **stopped)
    assert not marker.exists()


def test_nothing_to_resume(tiny, shapes, tmp_path, capsys):
    train(tiny, data=shapes, epochs=1, work_dir=tmp_path, resume=True)
    assert "starting afresh" in capsys.readouterr().out
    assert load(tmp_path)["meta"]["iter"] == 4


def test_a_long_epoch_is_saved_on_the_way(tiny, shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("swin_det.engine.loops._SECONDS_BETWEEN_SAVES", 0)
    train(tiny, data=shapes, epochs=1, work_dir=tmp_path)
    training = capsys.readouterr().out.partition("Validation after")[0]
    assert training.count("last.pth\n") == 5


@ON_CPU
def test_a_signal_to_the_whole_job_prints_the_command_that_resumes(
    unbroken, tiny, shapes, tmp_path
):
    command = ["train", str(tiny), "--data", str(shapes), "--epochs=3", "--seed=7"]
    command += ["--cfg-options", *(f"{key}={value}" for key, value in WORKERS.items())]
    job = subprocess.Popen(
        [sys.executable, "-m", "tests.command", *command, "--work-dir", tmp_path / "my run"],
        cwd=ROOT,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    while not (tmp_path / "my run/best.pth").exists() and job.poll() is None:
        time.sleep(0.01)
    os.killpg(job.pid, signal.SIGTERM)
    message = job.communicate(timeout=120)[1]
    assert (job.returncode, "Traceback" in message) == (143, False), message

    program, *arguments = shlex.split(message.rpartition("To go on: ")[2].splitlines()[0])
    assert (program, main(arguments)) == ("swin-det", 0)
    assert_same_run(tmp_path / "my run", unbroken)


@pytest.mark.parametrize(
    "file", sorted(Path(__file__).parents[1].glob("released/*.pth")), ids=lambda f: f.stem
)
def test_each_released_format_resumes(file, shapes, tmp_path, monkeypatch):
    """Each file is the `last.pth` of a release, after the first of two epochs on ./data."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(shapes, "data")
    released = torch.load(file, weights_only=True)
    Config(released["meta"]["cfg_dict"]).dump("released.py")
    shutil.copy(file, "last.pth")
    scores = train("released.py", work_dir=".", resume=True)
    assert evaluate("last.pth", work_dir="test") == scores
    assert load(tmp_path)["optimizer"]["state"][0]["step"] == 2 * released["meta"]["iter"]


@pytest.mark.parametrize(
    "options",
    [WORKERS | {"train_cfg.max_epochs": 1}, BY_STEPS | {"train_dataloader.num_workers": 1}],
    ids=["persistent", "counted in steps"],
)
def test_a_run_leaves_no_data_workers(options, tiny, shapes, tmp_path):
    train(tiny, data=shapes, work_dir=tmp_path, cfg_options=options)
    assert not multiprocessing.active_children()
