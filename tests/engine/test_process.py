"""A run's folder, device, and effect on the process around it."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch
from mmengine import Config
from mmengine.device import get_device

from swin_det import InputError, evaluate, train
from swin_det.engine.console import ProgressHook
from swin_det.engine.process import running_on
from swin_det.inference.predict import predict
from tests.datasets import edited_copy, first

pytestmark = [pytest.mark.usefixtures("without_report"), pytest.mark.slow]


def test_a_second_run_in_one_folder_is_refused(tiny, shapes, tmp_path, monkeypatch):
    options, refused = dict(data=shapes, work_dir=tmp_path / "run"), []

    def intrude(hook, runner):
        for job in (
            lambda: train(tiny, **options),
            lambda: predict(tmp_path / "run/last.pth", [shapes / "val"], tmp_path / "run"),
        ):
            with pytest.raises(InputError, match="Another run is using"):
                job()
            refused.append(job)

    monkeypatch.setattr(ProgressHook, "after_run", intrude)
    train(tiny, epochs=1, **options)
    assert len(refused) == 2


def test_a_killed_runs_lock_is_free_though_its_worker_lives_on(tiny, shapes, tmp_path):
    program = """
import os, sys, time, pathlib
from swin_det.work_folder import WorkFolder
with WorkFolder(pathlib.Path(sys.argv[1])).locked():
    print("held" if os.fork() else "worker", flush=True)
    time.sleep(60)
"""
    job = subprocess.Popen(
        [sys.executable, "-c", program, tmp_path], stdout=subprocess.PIPE, start_new_session=True
    )
    try:
        assert job.stdout.readline() and job.stdout.readline()
        with pytest.raises(InputError, match="Another run"):
            train(tiny, data=shapes, work_dir=tmp_path)
        job.kill()
        job.wait()
        assert train(tiny, data=shapes, epochs=1, work_dir=tmp_path, resume=True)
    finally:
        os.killpg(job.pid, signal.SIGKILL)


def test_the_process_is_left_as_it_was(tiny, shapes, tmp_path, monkeypatch):
    def state():
        generators = (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )
        return generators, multiprocessing.get_start_method(allow_none=True), cv2.getNumThreads()

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    multiprocessing.set_start_method(None, force=True)
    cv2.setNumThreads(2)
    before, seeds = state(), set()
    for name in ("a", "b"):
        train(tiny, data=shapes, epochs=1, work_dir=f"~/{name}")
        seeds.add(torch.load(tmp_path / name / "last.pth")["meta"]["seed"])
    evaluate("~/a/last.pth", work_dir="~/test", show_dir="~/shown", out="~/found.pkl")
    assert state() == before and len(seeds) == 2
    assert {path.name for path in tmp_path.iterdir()} >= {"a", "test", "shown", "found.pkl"}
    assert not (tmp_path / "~").exists()


def test_apple_silicon_trains_on_the_cpu_and_says_so(tiny, shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("mmengine.device.utils.DEVICE", "mps")
    assert train(tiny, data=shapes, epochs=1, work_dir=tmp_path)
    assert "Device: cpu" in capsys.readouterr().out


def test_the_device_flag(tiny, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("mmengine.device.utils.DEVICE", "cuda")
    assert train(tiny, data=shapes, epochs=1, work_dir=tmp_path, device="cpu", amp=True)
    with pytest.raises(InputError, match="no device 'cuda:99'"):
        evaluate(tmp_path / "last.pth", device="cuda:99")


def test_a_class_name_is_no_template(tiny, shapes, tmp_path):
    name = "{{fileDirname}} {{{$HOME:x}}}"
    data = edited_copy(shapes, tmp_path / "data", first("categories", name=name))
    train(tiny, data=data, epochs=1, work_dir=tmp_path)
    text = torch.load(tmp_path / "last.pth")["meta"]["cfg"]
    for cfg in (Config.fromfile(tmp_path / "tiny.py"), Config.fromstring(text, ".py")):
        assert cfg.train_dataloader.dataset.metainfo.classes[0] == name


def test_under_a_launcher_no_process_touches_a_gpu_before_it_has_its_own(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("It opened a context."))
    with running_on("cuda", "pytorch"):
        assert get_device() == "cuda"
    with (
        pytest.raises(InputError, match="gives each process its GPU"),
        running_on("cuda:1", "pytorch"),
    ):
        pass
